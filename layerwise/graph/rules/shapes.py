"""Operators that rearrange elements."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

from layerwise.graph import operators
from layerwise.graph.factors import Arguments, Dims, Operand, Rule, Shard, Span, rule
from layerwise.graph.rules.common import Shapes, aten, call_with, dim_set, each, each_but


@rule(aten.reshape.default, traits=["passes_gradient"])
def reshape(a: Arguments, shapes: Shapes) -> Rule:
    """Where a dim of each side starts at the same stride in the flat order, their common divisor is a factor."""

    def local(shard: Shard, a: Arguments) -> Any:
        return a.self.reshape(shard.shapes[0])

    def starts(shape: tuple[int, ...]) -> dict[int, int]:
        return {math.prod(shape[:dim]): dim for dim, size in enumerate(shape) if size > 1}

    before, after = a.self.shape, shapes[0]
    source: list[Span | None] = [None] * len(before)
    result: list[Span | None] = [None] * len(after)
    pairs = [(dim, starts(after)[start]) for start, dim in starts(before).items() if start in starts(after)]
    if before[:1] == after[:1] == (1,):  # a batch of one, into which other replicas can still be folded
        pairs.append((0, 0))
    sizes = {}
    for old, new in pairs:
        size = math.gcd(before[old], after[new])
        if size > 1 or before[old] == 1:
            factor = f"dim{old}"
            sizes[factor] = size
            source[old], result[new] = Span.blocks(factor, before[old] // size), Span.blocks(factor, after[new] // size)
    return Rule({a.self: source}, [result], local, cheap=True, sizes=sizes)


@rule(aten.cat.default, traits=["joins", "passes_gradient", "free_backward"])
@rule(aten.concat.default, aten.concatenate.default)
def cat(a: Arguments, shapes: Shapes) -> Rule:
    dims = each(len(shapes[0]))
    along = a.dim % len(dims)
    offsets = itertools.accumulate((operand.shape[along] for operand in a.tensors), initial=0)
    operands: dict[Operand, Dims] = {
        operand: [*dims[:along], Span(f"dim{along}", 1, -offset, -offset), *dims[along + 1 :]]
        for operand, offset in zip(a.tensors, offsets, strict=False)
    }
    return Rule(operands, [dims], cheap=True, sizes={f"dim{along}": shapes[0][along]})


@rule(aten.stack.default)
def stack(a: Arguments, shapes: Shapes) -> Rule:
    result = each_but(len(shapes[0]), a.dim)
    return Rule(dict.fromkeys(a.tensors, tuple(dim for dim in result if dim)), [result], cheap=True)


def permuted(operand: Operand, order: Sequence[int]) -> Rule:
    dims = each(operand.ndim)
    return Rule({operand: dims}, [[dims[dim] for dim in order]], cheap=True)


@rule(aten.permute.default, traits=["passes_gradient"])
def permute(a: Arguments, shapes: Shapes) -> Rule:
    return permuted(a.self, a.dims)


@rule(aten.transpose.int, traits=["passes_gradient"])
@rule(aten.swapaxes.default, aten.swapdims.default, aten.mT.default)
def transpose(a: Arguments, shapes: Shapes) -> Rule:
    order = list(range(a.self.ndim))
    if order:
        first, second = list(vars(a).values())[1:] or (-2, -1)
        order[first], order[second] = order[second], order[first]
    return permuted(a.self, order)


@rule(aten.t.default, traits=["passes_gradient"])
@rule(aten.numpy_T.default)
def reverse_dims(a: Arguments, shapes: Shapes) -> Rule:
    return permuted(a.self, range(a.self.ndim)[::-1])


@rule(aten.movedim, aten.moveaxis)
def move_dims(a: Arguments, shapes: Shapes) -> Rule:
    ndim = a.self.ndim
    sources, targets = ([dims] if isinstance(dims, int) else dims for dims in (a.source, a.destination))
    moved = {target % ndim: source % ndim for source, target in zip(sources, targets, strict=True) if ndim}
    others = (dim for dim in range(ndim) if dim not in moved.values())
    return permuted(a.self, [moved[dim] if dim in moved else next(others) for dim in range(ndim)])


@rule(aten.slice.Tensor, aten.narrow.default)
def take_slice(a: Arguments, shapes: Shapes) -> Rule:
    def local(shard: Shard, a: Arguments) -> Any:
        if factor not in shard.split:
            return shard.call(a)
        return aten.slice.Tensor(a.self, along, None, None, step)

    along, step, dims = a.dim % a.self.ndim, getattr(a, "step", 1), each(a.self.ndim)
    factor, start = f"dim{along}", slice(a.start, None).indices(a.self.shape[along])[0]
    source = [*dims[:along], Span(factor, step, start, start), *dims[along + 1 :]]
    sizes = {factor: shapes[0][along]}
    return Rule({a.self: source}, [dims], local, cheap=True, sizes=sizes, positional=frozenset([factor]))


@rule(aten.select.int, aten.unbind.int)
def select(a: Arguments, shapes: Shapes) -> Rule:
    dims = each_but(a.self.ndim, a.dim)
    return Rule({a.self: dims}, [[dim for dim in dims if dim]] * len(shapes), cheap=True)


@rule(
    aten.split.Tensor, aten.split.sizes, aten.split_with_sizes.default, aten.chunk.default, aten.unsafe_chunk.default,
    aten.unsafe_split.Tensor, aten.tensor_split.sections,
)  # fmt: skip
def split(a: Arguments, shapes: Shapes) -> Rule:
    """The reverse of `cat`: a shard gives what it has of each piece. So a fused projection needs no gather."""

    def local(shard: Shard, a: Arguments) -> Any:
        if factor not in shard.split:
            return shard.call(a)
        return a.self.split_with_sizes([shape[along] for shape in shard.shapes], along)

    dims, along = each(a.self.ndim), a.dim % a.self.ndim
    factor, offsets = f"dim{along}", itertools.accumulate((shape[along] for shape in shapes[:-1]), initial=0)
    results = [[*dims[:along], Span(factor, 1, -offset, -offset), *dims[along + 1 :]] for offset in offsets]
    sizes = {factor: a.self.shape[along]}
    return Rule({a.self: dims}, results, local, cheap=True, sizes=sizes, positional=frozenset([factor]))


@rule(aten.tensor_split.indices)
def split_at(a: Arguments, shapes: Shapes) -> Rule:
    """Indices out of order give pieces that overlap."""
    is_partition = sum(shape[a.dim] for shape in shapes) == a.self.shape[a.dim]
    return (split if is_partition else whole_along)(a, shapes)


@rule(aten.glu.default, aten.flip.default, aten.roll.default)
def whole_along(a: Arguments, shapes: Shapes) -> Rule:
    dims = each_but(a.self.ndim, a.dims if hasattr(a, "dims") else a.dim)
    return Rule({a.self: dims}, [dims] * len(shapes), cheap=True)


@rule(operators.write_box)
def write_box(a: Arguments, shapes: Shapes) -> Rule:
    sizes = zip(each(a.base.ndim), a.base.shape, a.new.shape, strict=True)
    dims = [factor if whole == written else None for factor, whole, written in sizes]
    return Rule({a.base: dims, a.new: dims}, [dims])


@rule(aten.tril.default, aten.triu.default)
def triangle(a: Arguments, shapes: Shapes) -> Rule:
    def local(shard: Shard, a: Arguments) -> Any:
        (row, _), (column, _) = shard.boxes[0][-2:]
        return call_with(shard, a, diagonal=a.diagonal + row - column)

    dims = each(a.self.ndim)
    return Rule({a.self: dims}, [dims], local, cheap=True, positional=frozenset(f for f in dims[-2:] if f))


@rule(aten.repeat.default, aten.tile.default)
def repeat(a: Arguments, shapes: Shapes) -> Rule:
    new = len(shapes[0]) - a.self.ndim
    sizes = zip(each(a.self.ndim), a.self.shape, shapes[0][new:], strict=True)
    dims = [factor if before == after else None for factor, before, after in sizes]
    return Rule({a.self: dims}, [[*[None] * new, *dims]], cheap=True)


@rule(aten.repeat_interleave.self_int)
def repeat_interleave(a: Arguments, shapes: Shapes) -> Rule | None:
    if a.dim is None and a.self.ndim != 1:
        return None
    dims, along = each(a.self.ndim), dim_set(a.dim, a.self.ndim)
    result = [Span.blocks(f"dim{dim}", a.repeats if dim in along else 1) for dim in range(a.self.ndim)]
    return Rule({a.self: dims}, [result], lambda shard, a: call_with(shard, a, output_size=None), cheap=True)


@rule(aten.pixel_shuffle.default, aten.pixel_unshuffle.default)
def pixel_shuffle(a: Arguments, shapes: Shapes) -> Rule:
    lead, factors = each(a.self.ndim - 3), ("channel", "height", "width")
    sizes = dict(zip(factors, map(min, a.self.shape[-3:], shapes[0][-3:]), strict=True))
    source, result = (
        [*lead, *(Span.blocks(f, size // sizes[f]) for f, size in zip(factors, shape[-3:], strict=True))]
        for shape in (a.self.shape, shapes[0])
    )
    return Rule({a.self: source}, [result], sizes=sizes)


@rule(aten.channel_shuffle.default)
def channel_shuffle(a: Arguments, shapes: Shapes) -> Rule:
    dims = each_but(a.self.ndim, 1)
    return Rule({a.self: dims}, [dims])


@rule(aten.view.dtype, aten.view_copy.dtype, aten.view_as_complex_copy.default, traits=["reinterprets"])
def other_dtype(a: Arguments, shapes: Shapes) -> None:
    """These stay whole."""


@rule(aten.view_as_complex.default, traits=["reinterprets"])
@rule(aten.view_as_real.default, aten.real.default, aten.imag.default)
def complex_parts(a: Arguments, shapes: Shapes) -> Rule:
    dims = [*each(min(a.self.ndim, len(shapes[0]))), None]
    return Rule({a.self: dims[: a.self.ndim]}, [dims[: len(shapes[0])]])


@rule(aten.unfold.default)
def unfold(a: Arguments, shapes: Shapes) -> Rule | None:
    dims = each_but(a.self.ndim, a.dimension)
    return Rule({a.self: dims}, [[*dims, None]]) if dims else None


@rule(aten.im2col.default, aten.col2im.default)
def patches(a: Arguments, shapes: Shapes) -> Rule | None:
    source, result = (["sample", *[None] * (len(shape) - 1)] for shape in (a.self.shape, shapes[0]))
    return Rule({a.self: source}, [result]) if len(source) + len(result) == 7 else None
