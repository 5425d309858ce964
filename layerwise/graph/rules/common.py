"""What several rules share."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from layerwise.graph.factors import Arguments, Dims, Operand, Range, Shard, Span
from layerwise.graph.operators import silenced

aten = torch.ops.aten
Shapes = Sequence[tuple[int, ...]]
SPATIAL = {1: ("width",), 2: ("height", "width"), 3: ("depth", "height", "width")}


def each(ndim: int) -> list[str | None]:
    """A factor for every dim, to be labelled by what the dim holds."""
    return [f"dim{dim}" for dim in range(ndim)]


def leading(count: int) -> list[str | None]:
    return ["sample", "sequence", *each(count)[2:]][:count]


def broadcast(operand: Operand, shape: Sequence[int], dims: Dims) -> Dims:
    """The dims of an operand that is broadcast to `shape`."""
    extra = len(shape) - operand.ndim
    return [dims[extra + dim] if size == shape[extra + dim] else None for dim, size in enumerate(operand.shape)]


def present(*pairs: tuple[Operand | None, Dims]) -> Mapping[Operand, Dims]:
    return {operand: dims for operand, dims in pairs if operand is not None}


def operands_of(a: Arguments) -> list[Operand]:
    values = (item for value in vars(a).values() for item in (value if isinstance(value, list) else [value]))
    return [value for value in values if isinstance(value, Operand)]


def once(shard: Shard, bias: Tensor | None) -> Tensor | None:
    """A term that partial sums must hold only once. The other ranks still give it a gradient, of zero."""
    return bias if bias is None or shard.first else silenced(bias)


def on_other_shards(indices: Tensor, own: Range, size: int) -> Tensor:
    """An index outside all of `size` is on none, so that it still fails."""
    return ((indices >= 0) & (indices < own[0])) | ((indices >= own[1]) & (indices < size))


def call_with(shard: Shard, a: Arguments, **changes: Any) -> Any:
    return shard.call(Arguments(**{**vars(a), **changes}))


def per_dim(value: int | Sequence[int], count: int) -> list[int]:
    values = [value] if isinstance(value, int) else list(value)
    return values * count if len(values) == 1 else values


def wide(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


def named(dims: Iterable[str | None]) -> frozenset[str]:
    return frozenset(dim for dim in dims if dim is not None)


def dim_set(dims: int | Sequence[int] | None, ndim: int) -> set[int]:
    """As a reduction reads its `dim`: none means all."""
    listed = [dims] if isinstance(dims, int) else dims or range(ndim)
    return {dim % ndim for dim in listed} if ndim else set()


def each_but(ndim: int, whole: int | Sequence[int] | None) -> list[str | None]:
    excluded = dim_set(whole, ndim)
    return [None if dim in excluded else factor for dim, factor in enumerate(each(ndim))]


def image_dims(ndim: int, spatial: int) -> list[str | None]:
    """The dims before the `spatial` last ones."""
    return ["sample", "channel"] if ndim - spatial == 2 else each(ndim - spatial)


def holds_at_least(needs: Mapping[str, tuple[Span, int, int]]) -> Callable[[Mapping[str, Sequence[Range]]], bool]:
    """A rule's `legal`. `needs` has, by factor, a span, the size of its dim, and the fewest elements a shard needs."""

    def legal(ranges: Mapping[str, Sequence[Range]]) -> bool:
        for factor, (span, size, fewest) in needs.items():
            boxes = (span.within(*own, size) for own in ranges.get(factor, ()))
            if any(high - low < fewest for low, high in boxes):
                return False
        return True

    return legal


def crop(tensor: Tensor, starts: Sequence[int], shape: Sequence[int]) -> Tensor:
    """Narrows the last dims, which begin at `starts`, to those of `shape`."""
    for dim, start in enumerate(starts, -len(starts)):
        if tensor.shape[dim] != shape[dim]:
            tensor = tensor.narrow(dim, start, shape[dim])
    return tensor
