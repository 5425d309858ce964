"""Lets a convolution's interior compute while its halo travels.

    without:   [ halo ] [ convolution        ]
    with:      [e] [ interior       ] [ borders ]
                   [ halo ]

`e` takes a few rows from both ends of a rank's shard, and only those are exchanged. In backward the
borders come first, so their gradient travels beside the interior's too. The interior saves the shard
itself, where the plain layer saves a copy with the halo attached.
"""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from types import SimpleNamespace

import torch
from torch import Tensor

from layerwise.graph import operators
from layerwise.graph.factors import Operand, Range, Rule, Span
from layerwise.graph.ir import Autograd, Layer, Value
from layerwise.graph.layout import Layout, intern
from layerwise.graph.local import Function, Placed, operand_spans

LEAST_INTERIOR = 2  # times the rows of the two borders


@dataclass(frozen=True, eq=False)
class Piece(Placed):
    """A part of a layer, with layouts that no rule gives."""

    taken: list[Layout]  # of the operands' gradients
    given: list[Layout]
    run: Callable[[int, Sequence[Tensor]], Tensor]  # from the rank and its operands

    @cached_property
    def operand_gradients(self) -> list[Layout]:
        return self.taken

    @cached_property
    def results(self) -> list[Layout]:
        return self.given

    def function(self, rank: int, device: torch.device, compact: bool = False, replay: bool = False) -> Function:
        return lambda tensors: [self.run(rank, tensors)]


def overlap_halos(steps: list[Placed]) -> list[Placed]:
    layouts: dict[Value, Layout] = {}
    found: list[Placed] = []
    for step in steps:
        source = layouts.get(step.layer.operands[0]) if "slides" in step.layer.traits else None
        halo = source and Halo.of(step, source)
        found += halo.pieces() if halo else [step]
        layouts.update(zip(step.layer.results, step.results, strict=True))
    return found


def edges(x: Tensor, dim: int, rows: int) -> Tensor:
    low, _, high = x.split_with_sizes([rows, x.shape[dim] - 2 * rows, rows], dim)
    return torch.cat([low, high], dim)


@dataclass(frozen=True)
class Halo:
    """A convolution whose input lacks nothing but its neighbours' rows along one dim."""

    step: Placed
    source: Layout
    dim: int
    window: Span
    borders: tuple[int, int]  # output rows at the low and the high end of every shard
    edge: int  # input rows at each end, and of each neighbour, that the borders need

    @staticmethod
    def of(step: Placed, source: Layout) -> "Halo | None":
        wanted = step.operand_gradients[0]
        differing = [dim for dim, (a, b) in enumerate(zip(source.cuts, wanted.cuts, strict=True)) if a is not b]
        if len(differing) != 1 or differing[0] < 3 or source.partial or wanted.partial or step.results[0].partial:
            return None
        (dim,) = differing
        held, window = source.cuts[dim], operand_spans(step.layer, 0)[dim]
        if window is None or held.axes != wanted.cuts[dim].axes or step.held > 1 or step.layer.autocast:
            return None
        if any(before[1] != after[0] for before, after in itertools.pairwise(held.ranges)):
            return None
        pairs = list(zip(held.ranges, step.ranges(window.factor), strict=True))
        # The rows whose windows start before the shard, and those whose windows end after it.
        low = max(0, *(-((window.first - own[0]) // window.step) - rows[0] for own, rows in pairs[1:]))
        high = max(0, *(rows[1] - 1 - (own[1] - 1 - window.last) // window.step for own, rows in pairs[:-1]))
        size, edge = held.ranges[-1][1], 0
        for (first, last), (start, stop) in pairs:
            for seam, rows in ((first, (start, start + low)), (last, (stop - high, stop))):
                if rows[1] > rows[0]:
                    reach = window.within(*rows, size)
                    edge = max(edge, seam - reach[0], reach[1] - seam, 1)
        roomy = all(b - a >= 2 * edge and d - c >= (1 + LEAST_INTERIOR) * (low + high) for (a, b), (c, d) in pairs)
        return Halo(step, source, dim - 1, window, (low, high), edge) if edge and roomy else None

    def with_ranges(self, layout: Layout, ranges: Sequence[Range]) -> Layout:
        cuts = list(layout.cuts)
        cuts[self.dim + 1] = intern(cuts[self.dim + 1].axes, tuple(ranges))
        return Layout(tuple(cuts), layout.partial)

    def pieces(self) -> list[Placed]:
        step, layer, edge, (low, high) = self.step, self.step.layer, self.edge, self.borders
        x, rows = layer.operands[0], step.ranges(self.window.factor)
        length, trains = 2 * edge * len(rows), 0 in layer.autograd.trained
        shape = (*x.shape[: self.dim], length, *x.shape[self.dim + 1 :])
        ends = replace(x, name=f"{layer.name} edges", shape=shape, differentiable=trains)
        inner = replace(layer.results[0], name=f"{layer.name} interior")
        starts = range(0, length, 2 * edge)
        own_ends = self.with_ranges(self.source, [(start, start + 2 * edge) for start in starts])
        near = [(max(start - edge * bool(low), 0), min(start + (2 + bool(high)) * edge, length)) for start in starts]
        inner_layout = self.with_ranges(step.results[0], [(start + low, stop - high) for start, stop in rows])

        dims = operand_spans(layer, 0)[1:]
        taking = Layer(ends.name, edges, {}, [x], [ends], layer.module, checkpoint=layer.checkpoint, has_rule=True)
        taking.rule = Rule({Operand(0, x.shape, x.dtype): dims}, [dims], cheap=True, sizes=layer.rule.sizes)
        taking.autograd = Autograd((0,), (0,)) if trains else Autograd()
        interior = replace(layer, name=inner.name, results=[inner])
        extra = Operand(len(layer.operands), inner.shape, inner.dtype)
        operands = {**layer.rule.operands, extra: layer.rule.results[0]}
        rule = replace(layer.rule, operands=operands, flops=layer.rule.flops * (low + high) / rows[0][1])
        autograd = replace(layer.autograd, trained=(*layer.autograd.trained, *[extra.index] * inner.differentiable))
        borders = replace(layer, operands=[ends, *layer.operands[1:], inner], rule=rule, autograd=autograd)

        weights, place = step.operand_gradients[1:], (step.split, step.mesh, step.replicas)
        border_layouts = [self.with_ranges(self.source, near), *weights, Layout(inner_layout.cuts)]
        return [
            Piece(taking, *place, [self.source], [own_ends], lambda _, tensors: edges(tensors[0], self.dim, edge)),
            Piece(interior, *place, [self.source, *weights], [inner_layout], self.interior),
            Piece(borders, *place, border_layouts, step.results, self.join),
        ]

    def own(self, rank: int) -> tuple[Range, Range]:
        """The rank's input rows and output rows."""
        source, result = (layout.box(self.step.mesh, rank) for layout in (self.source, self.step.results[0]))
        return source[self.dim + 1], result[self.dim + 1]

    def convolve(self, rank: int, others: Sequence[Tensor], x: Tensor, held: Range, rows: Range) -> Tensor:
        """The output `rows`, from an `x` that holds the input rows `held`."""
        layer, shard, tensors = self.step.layer, self.step.shard(rank), [x, *others]
        box, shape = list(shard.boxes[0]), list(shard.shapes[0])
        box[self.dim], shape[self.dim] = held, rows[1] - rows[0]
        ranges = {**shard.ranges, self.window.factor: rows}
        arguments = operators.substitute(layer.arguments, Operand, lambda operand: tensors[operand.index])
        assert layer.rule.local is not None
        part = replace(shard, ranges=ranges, boxes=[box, *shard.boxes[1:]], shapes=[tuple(shape)])
        output: Tensor = layer.rule.local(part, SimpleNamespace(**arguments))
        return output

    def interior(self, rank: int, tensors: Sequence[Tensor]) -> Tensor:
        held, (start, stop) = self.own(rank)
        return self.convolve(rank, tensors[1:], tensors[0], held, (start + self.borders[0], stop - self.borders[1]))

    def join(self, rank: int, tensors: Sequence[Tensor]) -> Tensor:
        near, *others, inner = tensors
        (first, last), (start, stop) = self.own(rank)
        (low, high), size, parts = self.borders, self.step.layer.operands[0].shape[self.dim], [inner]
        convolve = partial(self.convolve, rank, others)
        if low:
            held = max(first - self.edge, 0), first + self.edge
            parts.insert(0, convolve(near.narrow(self.dim, 0, held[1] - held[0]), held, (start, start + low)))
        if high:
            held = last - self.edge, min(last + self.edge, size)
            parts.append(
                convolve(near.narrow(self.dim, held[0] - held[1], held[1] - held[0]), held, (stop - high, stop))
            )
        return torch.cat(parts, self.dim)
