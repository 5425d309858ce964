"""Split parameters in a model's eager code. Each operator gets the whole tensor, and nothing keeps it.

Autograd saves the split tensor, or a view of it that holds no data, so backward gathers it again by the same path.
"""

import weakref
from collections.abc import Iterable
from typing import Any, Protocol

from torch import Tensor

from layerwise._torch import OpOverload


class Lender(Protocol):
    """A model whose eager code may be running."""

    def is_running(self) -> bool: ...

    def lends(self, tensor: Tensor) -> Tensor | None:
        """The parameter whose shard `tensor` has, if it is one of this model's."""

    def run(self, op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any: ...

    def whole(self, tensor: Tensor) -> Tensor: ...

    def before_write(self) -> None:
        """Collective."""

    def forget(self) -> None:
        """Drops what it has gathered."""


lenders: "weakref.WeakSet[Lender]" = weakref.WeakSet()


def lender_of(tensors: Iterable[Tensor]) -> Lender | None:
    """`tensors` are split, and no views. They are not looked at unless eager code is running."""
    if running := [lender for lender in lenders if lender.is_running()] if lenders else None:
        return next((lender for t in tensors for lender in running if lender.lends(t) is not None), None)
    return None
