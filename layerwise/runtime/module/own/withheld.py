"""A gradient after `no_sync`, under a plan in which ranks compute for each other.

DDP would show the rank's own gradient. Here no rank has that, so until the next synced backward the tensor can be
described, scaled and cleared, but not read.
"""

import functools
from collections.abc import Iterable
from typing import Any

from torch import Tensor

from layerwise import _torch
from layerwise.errors import LayerwiseError

ALIASES = {"data", "detach"}
CLEARING = {"zero_", "_foreach_zero_"}
SCALING = {"mul_", "div_", "__imul__", "__itruediv__", "_foreach_mul_", "_foreach_div_"}
HARMLESS = {
    "shape", "dtype", "device", "layout", "ndim", "grad_fn", "requires_grad", "is_leaf", "is_sparse", "is_cuda",
    "is_cpu", "size", "dim", "numel", "stride", "element_size", "is_floating_point", "is_complex", "is_contiguous",
    "detach_", "requires_grad_", "__len__", "__hash__",
}  # fmt: skip


class Withheld:
    __slots__ = ()


@functools.cache
def withheld_kind(kind: type) -> type:
    stock = {name: getattr(Tensor, name) for name in ("requires_grad_", "tolist", "numpy")}  # they ask `intercept`
    members = {**stock, "__slots__": (), "__torch_function__": classmethod(intercept)}
    return type("WithheldGradient", (kind, Withheld), members)


def withhold(tensors: Iterable[Tensor | None]) -> None:
    for tensor in tensors:
        if tensor is not None and not isinstance(tensor, Withheld):
            tensor.__class__ = withheld_kind(type(tensor))


def release(tensors: Iterable[Tensor | None]) -> None:
    for tensor in tensors:
        if isinstance(tensor, Withheld):
            tensor.__class__ = type(tensor).__bases__[0]


def intercept(_: type, function: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
    name = function.__name__
    name = getattr(function.__self__, "__name__", "data") if name == "__get__" else name  # `data` may be a property
    scales = name in SCALING and isinstance(args[1], int | float)
    if not (scales or name in ALIASES | CLEARING | HARMLESS):
        raise LayerwiseError(
            f"A gradient was read (by `{name}`) after a backward under `no_sync`. Under this plan the ranks compute "
            "for each other, so none has its own gradient. Read it, and step, after a backward outside `no_sync`. For "
            'local SGD or SAM, plan with strategy="data".'
        )
    held: list[Any] = [leaf for leaf in _torch.pytree.tree_leaves((args, kwargs)) if isinstance(leaf, Withheld)]
    release(held)
    result = function(*args, **(kwargs or {}))
    withhold([] if name in CLEARING else [*held, result] if name in ALIASES else held)
    return result
