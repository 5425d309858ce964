"""Finds the runs of equal blocks in a graph: by the layers and their wiring, never by a name.

layers    embed  norm attend add norm mlp add  norm attend add norm mlp add  norm head
periodic        |-------------------------------------------------------------------|
blocks          |-----------------------------|-----------------------------|
"""

import itertools
from collections.abc import Hashable, Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from layerwise.graph.ir import BlockRun, Layer, Value


def find_runs(layers: Sequence[Layer]) -> list[BlockRun]:
    """Disjoint runs, in order. Where two overlap, the one that repeats more layers wins."""
    numbers: dict[Hashable, int] = {}
    keys = ((x.signature, x.op, x.grad_enabled, x.autocast, x.random, bool(x.checkpoint)) for x in layers)
    kinds = np.array([numbers.setdefault(key, len(numbers)) for key in keys], np.int64)
    stretches = [
        (start, stop + period, period)
        for period in _periods(kinds)
        for start, stop in _true_spans(kinds[:-period] == kinds[period:], period)
    ]
    free, runs = np.ones(len(layers), bool), list[BlockRun]()
    for start, stop, period in sorted(stretches, key=lambda own: (own[0] + own[2] - own[1], own)):
        for low, high in _true_spans(free[start:stop], 2 * period):
            first = start + low + _best_cut(layers[start + low : start + high], period)
            for run in _wired_alike(layers, BlockRun(first, period, (start + high - first) // period)):
                free[run.start : run.stop] = False
                runs.append(run)
    return sorted(runs)


def _periods(kinds: NDArray[np.int64]) -> list[int]:
    """How far apart equal windows lie, for widths that double. Some long window comes just once in a block."""
    found: set[int] = set()
    width, windows = 1, kinds
    while 2 * width <= len(kinds):
        order = np.argsort(windows, kind="stable")
        distances = np.diff(order)[np.diff(windows[order]) == 0]
        found.update(distances[(width <= distances) & (distances < 2 * width)].tolist())
        windows = np.unique(windows[:-width] * len(kinds) + windows[width:], return_inverse=True)[1]
        width *= 2
    return sorted(found)


def _true_spans(flags: NDArray[np.bool_], least: int) -> list[list[int]]:
    """The start and stop of each unbroken stretch of at least `least`."""
    spans = np.flatnonzero(np.diff(flags, prepend=False, append=False)).reshape(-1, 2)
    return list(spans[spans[:, 1] - spans[:, 0] >= least].tolist())


def _best_cut(layers: Sequence[Layer], period: int) -> int:
    """Where the fewest bytes cross, then where no fusion is lost, then where the most blocks come out."""
    made = {value: at for at, layer in enumerate(layers[:period]) for value in layer.results}
    reads = ((value, at) for at, layer in enumerate(layers[: 2 * period]) for value in layer.operands)
    last = {value: at for value, at in reads if value in made and at <= made[value] + period}
    steps = np.zeros(2 * period + 1, np.int64)
    for value, at in last.items():
        steps[made[value] + 1] += value.size_bytes
        steps[at + 1] -= value.size_bytes
    crossing = np.cumsum(steps)[:-1].reshape(2, period).sum(0)

    def loses_fusion(cut: int) -> bool:
        layer = next((x for x in layers[cut : cut + period] if "casts" not in x.traits), layers[cut])
        return layer.fusible and layer.rule.two_pass is None

    narrowest = np.flatnonzero(crossing == crossing.min()).tolist()
    return int(min(narrowest, key=lambda cut: (loses_fusion(cut), cut)))


def _wired_alike(layers: Sequence[Layer], run: BlockRun) -> Iterator[BlockRun]:
    """The parts of `run` whose blocks are wired alike, feed one another, and are more than one fused kernel."""
    blocks, start = run.blocks(layers), run.start
    for _, alike in itertools.groupby(blocks, _wiring):
        own = list(alike)
        chained = all(_feeds(before, after) for before, after in itertools.pairwise(own))
        if len(own) > 1 and chained and not all(layer.fusible for layer in own[0]):
            yield BlockRun(start, run.length, len(own))
        start += len(own) * run.length


def _wiring(block: Sequence[Layer]) -> list[int]:
    """Numbers each operand: the block's results in order, and then what comes from outside, by first use."""
    numbers: dict[Value, int] = {v: n for n, v in enumerate(v for layer in block for v in layer.results)}
    return [numbers.setdefault(value.stored, len(numbers)) for layer in block for value in layer.operands]


def _feeds(before: Sequence[Layer], after: Sequence[Layer]) -> bool:
    return not set(before).isdisjoint(value.producer for layer in after for value in layer.operands)
