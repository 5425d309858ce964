"""Tensors in files, and tensors that are joined from those, of which any box can be read alone."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from layerwise.runtime.split.shards import Slices


@dataclass(frozen=True)
class Stored:
    shape: tuple[int, ...]
    read: Callable[[Slices], Tensor]  # on the CPU

    def whole(self) -> Tensor:
        return self.read(tuple(slice(0, size) for size in self.shape))

    def unsqueezed(self, dim: int) -> "Stored":
        def read(box: Slices) -> Tensor:
            return self.read(box[:dim] + box[dim + 1 :]).unsqueeze(dim)

        return Stored((*self.shape[:dim], 1, *self.shape[dim:]), read)


def joined(pieces: Sequence[Stored], dim: int, shape: tuple[int, ...]) -> Stored:
    def read(box: Slices) -> Tensor:
        parts, offset = [], 0
        for piece in pieces:
            start, stop = max(box[dim].start - offset, 0), min(box[dim].stop - offset, piece.shape[dim])
            if start < stop:
                parts.append(piece.read((*box[:dim], slice(start, stop), *box[dim + 1 :])))
            offset += piece.shape[dim]
        return torch.cat(parts, dim) if parts else torch.empty([cut.stop - cut.start for cut in box], device="cpu")

    return Stored(shape, read)


class Joins(TorchFunctionMode):
    """Follows meta tensors that stand for stored ones through `cat` and `stack`."""

    def __init__(self) -> None:
        self.known: dict[Tensor, Stored] = {}

    def outline(self, stored: Stored) -> Tensor:
        tensor = torch.empty(stored.shape, device="meta")
        self.known[tensor] = stored
        return tensor

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func in (torch.cat, torch.stack) and args and all(tensor in self.known for tensor in args[0]):
            dim = (args[1] if len(args) > 1 else (kwargs or {}).get("dim", 0)) % result.ndim
            pieces = [self.known[t].unsqueezed(dim) if func is torch.stack else self.known[t] for t in args[0]]
            self.known[result] = joined(pieces, dim, tuple(result.shape))
        elif func is Tensor.__setitem__ or (func.__name__.endswith("_") and not func.__name__.endswith("__")):
            self.known.clear()  # a write may reach any of them through a view
        return result
