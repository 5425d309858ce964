"""Checks that all ranks have done the same to a model's split tensors.

Each rank holds only its part of such a tensor. If one alone changes it, or each writes other values to it, the parts
no longer belong together, and no rank has what it would have under DDP. So the ranks keep a record of their operators,
and compare it whenever they meet anyway. That costs the operators no communication and no wait for the GPU.
"""

import math
import weakref
import zlib
from array import array
from collections import deque
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from layerwise.errors import LayerwiseError
from layerwise.runtime.ranks.groups import Ranks

SAMPLES = 4096  # of a tensor's elements, beside its norm
MOST_SKETCHES = 2**16  # between two meetings
TOLERANCE = 1e-4  # kernels that add in no fixed order leave equal values different in their last bits

Sketch = Sequence[float]  # a signed sum, a norm, and the share of the norm by which equal values may differ

_histories: "weakref.WeakKeyDictionary[Ranks, History]" = weakref.WeakKeyDictionary()


class History:
    def __init__(self) -> None:
        self.operators = 0  # a checksum of their names and targets
        self.sketches: deque[Sketch | Tensor] = deque(maxlen=MOST_SKETCHES)  # of their other operands
        self._fetching: tuple[Tensor, torch.cuda.Event] | None = None

    def record(self, name: str, target: int, operands: Iterable[Any]) -> None:
        """`operands` are numbers, plain tensors, and lists of either."""
        self.operators = zlib.crc32(f"{name} {target}".encode(), self.operators)
        for operand in operands:
            items = operand if isinstance(operand, list | tuple) else [operand]
            if items and isinstance(items[0], Tensor):
                alike = len(items) > 1 and len({(t.shape, t.device) for t in items}) == 1 and not items[0].ndim
                self.sketches.extend(map(sketch, [torch.stack(items)] if alike else items))
            elif items and isinstance(items[0], int | float | complex):
                self.sketches.append((sum(items).real, sum(map(abs, items)), TOLERANCE))

    def take(self, wait: bool) -> tuple[int, list[Sketch]]:
        """Empties the record. Without `wait`, what a GPU computes is left for the next time."""
        on_gpu = [each for each in self.sketches if isinstance(each, Tensor)]
        found = [each for each in self.sketches if not isinstance(each, Tensor)]
        operators, fetching = self.operators, self._fetching
        self.operators, self._fetching = 0, None
        self.sketches.clear()
        if fetching is not None:
            fetching[1].synchronize()
            found += fetching[0].tolist()
        if on_gpu and wait:
            found += torch.stack(on_gpu).tolist()
        elif on_gpu:
            self._fetching = torch.stack(on_gpu).to("cpu", non_blocking=True), torch.cuda.Event()
            self._fetching[1].record()
        return operators, found


def history_of(ranks: Ranks) -> History:
    if (history := _histories.get(ranks)) is None:
        history = _histories[ranks] = History()
    return history


def sketch(tensor: Tensor) -> Sketch | Tensor:
    """On a GPU it stays there."""
    if tensor.is_meta or (tensor.is_cuda and torch.cuda.is_current_stream_capturing()):
        return 0, 0, 0
    tolerance = max(TOLERANCE, 4 * torch.finfo(tensor.dtype).eps) if tensor.is_floating_point() else TOLERANCE
    tensor = tensor.detach().to_dense()
    flat = tensor[tuple(slice(None if step else 1) for step in tensor.stride())].flatten()
    flat = flat.abs() if flat.is_complex() else flat if flat.is_floating_point() else flat.float()
    some = flat[:: len(flat) // SAMPLES + 1].double()
    signed = (some * torch.arange(len(some), dtype=some.dtype, device=some.device).cos()).sum()
    found = torch.stack([signed, torch.linalg.vector_norm(flat).double(), signed.new_full((), tolerance)])
    return found if found.is_cuda else found.tolist()


def checksum_of(sketches: Sequence[Sketch]) -> int:
    return zlib.crc32(array("d", (number for each in sketches for number in each)))


def are_close(these: Sequence[Sketch], those: Sequence[Sketch]) -> bool:
    def close(one: Sketch, other: Sketch) -> bool:
        if not (math.isfinite(one[1]) or math.isfinite(other[1])):
            return True
        return all(abs(one[index] - other[index]) <= one[2] * min(one[1], other[1]) for index in (0, 1))

    return len(these) == len(those) and all(map(close, these, those))


def agree(ranks: Ranks, what: str, values: tuple[int, ...] = (), wait: bool = True) -> list[tuple[int, ...]]:
    """`World.agree`, which also refuses if the ranks have done different things to their split tensors."""
    operators, sketches = history_of(ranks).take(wait)
    rows = ranks.world.agree(what, (*values, operators << 30 ^ checksum_of(sketches)))
    if len({row[-1] for row in rows}) > 1:
        (first, theirs), *others = ranks.world.exchange(what, (operators, sketches))
        for rank, (own, numbers) in enumerate(others, 1):
            if own != first or not are_close(theirs, numbers):
                deed = "ran different operators on" if own != first else "put different values into"
                raise LayerwiseError(
                    f"Ranks 0 and {rank} {deed} split parameters, or their gradients or copies. Each rank holds only "
                    "a part of those, so the parts no longer fit. Do the same on every rank, also to a moving average. "
                    "To keep rank 0's change, make it inside `with layerwise.gathered(model):`. For weights that "
                    'differ by rank, as after a step under `no_sync`, plan with strategy="data".'
                )
    return [row[:-1] for row in rows]
