"""Which tensors of a model lie in the same memory."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor, nn

from layerwise import _torch
from layerwise.errors import CaptureError
from layerwise.graph.ir import Value


def extent(offset: int, shape: Sequence[int], strides: Sequence[int], itemsize: int) -> tuple[int, int]:
    """The bytes of its storage from a strided tensor's first element to its last."""
    reach = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    return offset * itemsize, (offset + reach * (0 not in shape)) * itemsize


def shares_memory(parameters: Sequence[Tensor], buffers: Sequence[Tensor]) -> bool:
    reals = {Value("parameter", "", (), real.dtype, ()): real for real in (*parameters, *buffers) if not real.is_meta}
    own = set(map(id, parameters))
    try:
        refuse_shared_memory(reals, {value for value, real in reals.items() if id(real) in own})
    except CaptureError:
        return True
    return False


def refuse_shared_memory(reals: Mapping[Value, Any], changing: set[Value]) -> None:
    """A graph takes its tensors to be separate, and a plan may store them so."""
    extents = [
        (_torch.storage_key(real), *extent(int(real.storage_offset()), real.shape, real.stride(), real.itemsize), value)
        for value, real in reals.items()
        if type(real) in (Tensor, nn.Parameter) and real.numel()
    ]
    open_ones: list[tuple[int, int, Value]] = []
    for storage, start, stop, value in sorted(extents, key=lambda item: item[:2]):
        open_ones = [(key, end, other) for key, end, other in open_ones if key == storage and end > start]
        for *_, other in open_ones:
            if value in changing or other in changing:
                raise CaptureError(
                    f"'{other.name}' and '{value.name}' share memory (to tie weights, use one Parameter)"
                )
        open_ones.append((storage, stop, value))
