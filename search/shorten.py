"""Shortens a graph's long runs of equal blocks, so that a candidate costs the same to simulate at any depth.

graph       embed  1  2  3  4  ...  31  32  head
shortened   embed  1  2 (stands for 30)     32  head

The blocks on both sides give the deputy its steady state: what is fetched ahead, and what is still being sent.
"""

import itertools
import math
from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace

from layerwise.graph.ir import BlockRun, Deputy, Graph, Layer, Value
from layerwise.program.build import Choices
from layerwise.program.cuts import FEWEST_LAYERS
from layerwise.program.transfers import BUCKET_BYTES

LEAST_REPEATS = 6
LEAST_BUCKETS = 2  # of parameters in a deputy. With fewer, the same transfers would not fall into each block.


class Shortener:
    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self._reads = Counter(value.stored for value, _, _ in graph.uses())
        self._reads.update(value.stored for value in graph.outputs)
        self._graphs: dict[tuple[BlockRun, ...], Graph] = {}

    def __call__(self, choices: Choices) -> Graph:
        """Only blocks with equal choices stand for one another."""
        runs = tuple(part for run in self.graph.runs for part in self._chosen_alike(run, choices))
        if runs not in self._graphs:
            graph = self.graph
            for run in reversed(runs):  # so that the positions of the others hold
                graph = self._without_middle(graph, run)
            self._graphs[runs] = graph
        return self._graphs[runs]

    def _chosen_alike(self, run: BlockRun, choices: Choices) -> Iterator[BlockRun]:
        """The long runs within `run`. Their blocks are groups of its blocks, where those have few parameters."""

        def chosen(block: Sequence[Layer]) -> Hashable:
            stored = (choices.storage.get(v.name) for layer in block for v in layer.operands if v.kind == "parameter")
            return *[choices.splits.get(layer.name) for layer in block], *stored

        blocks, start = run.blocks(self.graph.layers), run.start
        block_bytes = sum(value.size_bytes for value in self._own_parameters(blocks[0]))
        group = math.ceil(LEAST_BUCKETS * BUCKET_BYTES / max(block_bytes, 1)) if choices.mesh.ranks > 1 else 1
        together = math.ceil(FEWEST_LAYERS / run.length)  # short blocks share a region and its buckets
        group = math.ceil(group / together) * together
        for _, alike in itertools.groupby(blocks, chosen) if run.repeats >= LEAST_REPEATS * group else ():
            count = len(list(alike))
            if count >= LEAST_REPEATS * group:
                yield BlockRun(start + count % group * run.length, group * run.length, count // group)
            start += count * run.length

    def _own_parameters(self, layers: Sequence[Layer]) -> frozenset[Value]:
        reads = Counter(value.stored for layer in layers for value in layer.operands if value.kind == "parameter")
        return frozenset(value for value, count in reads.items() if count == self._reads[value])

    def _without_middle(self, graph: Graph, run: BlockRun) -> Graph:
        """The graph as it is if the blocks in the middle give or take anything that the deputy does not."""
        first, deputy, *middle, last = run.blocks(graph.layers)
        dropped = [layer for block in middle for layer in block]
        made = {value for layer in dropped for value in layer.results}
        twins = {
            a: b for x, y in zip(middle[-1], deputy, strict=True) for a, b in zip(x.results, y.results, strict=True)
        }
        last = [
            replace(layer, operands=[twins.get(value, value) for value in layer.operands])
            if not made.isdisjoint(layer.operands)
            else layer
            for layer in last
        ]
        layers = [*graph.layers[: run.start + 2 * run.length], *last, *graph.layers[run.stop :]]
        read = {value for layer in layers for value in layer.operands}.union(graph.outputs)
        taken = {value for layer in dropped for value in layer.operands if value.kind == "result" and not value.shared}
        own, gone = self._own_parameters(deputy), self._own_parameters(dropped)
        if not made.isdisjoint(read) or not taken - made <= read or len(gone) != len(middle) * len(own):
            return graph
        names = (frozenset(layer.name for layer in block) for block in (first, deputy, last))
        return replace(
            graph,
            layers=layers,
            parameters=[value for value in graph.parameters if value not in gone],
            updates=[(buffer, final) for buffer, final in graph.updates if final not in made],
            runs=[_shifted(each, run.start, len(dropped)) for each in graph.runs],
            deputies=[Deputy(tuple(names), own, run.repeats - 2), *graph.deputies],
        )


def _shifted(run: BlockRun, start: int, dropped: int) -> BlockRun:
    """Once so many layers have gone from the blocks that begin at `start`."""
    if run.start > start:
        return run._replace(start=run.start - dropped)
    return run._replace(repeats=run.repeats - dropped // run.length) if run.stop > start else run
