"""The forward and backward passes of one model's eager code, within which its ranks serve each other."""

import contextlib
import functools
import weakref
import zlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from layerwise import _torch
from layerwise.runtime.eager.gathers import Gathers
from layerwise.runtime.eager.operators import run_eagerly
from layerwise.runtime.eager.reduction import Reduction
from layerwise.runtime.ranks.groups import Ranks
from layerwise.runtime.ranks.turns import Want, turns_of
from layerwise.runtime.split import lending
from layerwise.runtime.split.tensor import SplitTensor, local, split_parameters

STOCK_APPLY = vars(torch.autograd.Function)["apply"]


class Passes:
    def __init__(self, module: nn.Module, ranks: Ranks, name: str, talks: bool) -> None:
        """Unless it `talks`, eager code needs nothing of the other ranks before its gradients' mean."""
        self.module, self.ranks, self.name, self.talks = module, ranks, name, talks
        self.turns, self.owner = turns_of(ranks.world), zlib.crc32(name.encode())
        self.turns.servers[self.owner] = self
        self.parameters = {p.sharding.number: p for p in split_parameters(module).values()}
        self.expected = False  # eager code has run, so any backward may be its
        self.reduced: dict[int, Tensor] = {}  # the parameters whose gradients it has reduced
        self.understudy: weakref.WeakMethod[Callable[[], None]] | None = None  # helps with a part that it skips
        self.turns_taken = 0  # by any rank, so all count alike
        self._forwards, self._backward = 0, False
        self._closer: Callable[[], object] = lambda: None

    @functools.cached_property
    def gathers(self) -> Gathers:
        return Gathers(self.module, self.ranks)

    @functools.cached_property
    def reduction(self) -> Reduction:
        return Reduction(list(self.parameters.values()), self.ranks)

    @property
    def may_be_open(self) -> bool:
        return bool(self._forwards) or (_torch.in_backward() and self._closer() is not None)

    @contextlib.contextmanager
    def forward(self) -> Iterator[None]:
        """Collective. In a backward it is a recomputation, which belongs to that pass."""
        repeats = _torch.in_backward()
        if repeats:
            self.open_backward()
        elif self._backward and not self._forwards:  # an error has cut it short
            self.reduction.abandon()
            self._backward = False
        if not self.talks:
            yield
            return
        self._open()
        self._forwards += 1
        try:
            with _torch.patched(torch.autograd.Function, "apply", WHOLE_APPLY) if self.parameters else NOTHING:
                yield
            if self._forwards == 1 and not repeats:
                self.turns.meet("the end of an eager forward")
        finally:
            self._forwards -= 1
            self._close_if_done()

    def open_backward(self) -> None:
        """Until the backward that is running ends. One that a forward makes for its own use is part of that."""
        if self.talks and not self._backward and (not self._forwards or _torch.backward_accumulates()):
            self._backward = True
            self._open()
            closer = self.close_backward  # only the backward holds this bound method, and drops it at an error
            self._closer = weakref.ref(closer)
            _torch.after_backward(closer)

    def close_backward(self) -> None:
        """Collective."""
        if self._backward:
            try:
                self.turns.meet("the end of an eager backward")
                with self.turns.together():
                    if self.parameters:
                        self._reduce()
                        self.reduction.finish()
            finally:
                self._backward = False
                self._close_if_done()

    def _open(self) -> None:
        self.expected = True
        self.turns.open(self.owner)
        if self.parameters:
            lending.lenders.add(self)

    def _close_if_done(self) -> None:
        if not self._forwards and not self._backward:
            self.turns.close(self.owner)
            self.forget()

    def ask(self, want: Want, order: int, values: tuple[int, ...] = ()) -> list[tuple[int, ...]] | None:
        """Every rank's `values`, if all want the same."""
        rows = self.turns.ask(want, order, self.owner, values) if self.talks else [values]
        self.turns_taken += 1
        return rows

    def serve(self, want: Want, order: int) -> None:
        self.turns_taken += 1
        with self.turns.together():
            if want is Want.GATHER:
                self.gathers.gather(order, wanted=False)
            elif want is Want.REDUCE:
                self._reduce()
            elif self.understudy is not None and (stand_by := self.understudy()) is not None:
                stand_by()

    def take(self, parameter: SplitTensor, gradient: Tensor) -> None:
        """A whole gradient of this rank's own, to be averaged into the parameter's `.grad`."""
        self.reduction.add(parameter.sharding.number, gradient)
        if self.reduction.is_full:
            self.ask(Want.REDUCE, 0)
            with self.turns.together():
                self._reduce()

    def _reduce(self) -> None:
        self.reduced |= {id(parameter): parameter for parameter in self.reduction.send()}

    def is_running(self) -> bool:
        return not self.turns.in_step and (self._forwards > 0 or _torch.in_backward())

    def lends(self, tensor: Any) -> Tensor | None:
        parameter = self.parameters.get(tensor.sharding.number)
        return parameter if parameter is not None and local(parameter) is local(tensor) else None

    run = run_eagerly

    def whole(self, tensor: Any) -> Tensor:
        number = tensor.sharding.number
        if number not in self.gathers.held:
            self._join_in()
            self.ask(Want.GATHER, self.gathers.unit_of[number])
            with self.turns.together():
                self.gathers.gather(self.gathers.unit_of[number], wanted=True)
        return self.gathers.held[number]

    def before_write(self) -> None:
        """No rank may still want the old values."""
        self._join_in()
        self.turns.meet("a write to a split parameter")
        self.forget()

    def forget(self) -> None:
        if self.parameters:
            self.gathers.forget()

    def _join_in(self) -> None:
        if _torch.in_backward():
            self.open_backward()


def apply_to_wholes(function: type, *args: Any, **kwargs: Any) -> Any:
    """An `autograd.Function` may hand its tensors to kernels of its own, which need their memory."""
    if not function.__module__.startswith(("layerwise.", "torch.")):
        args = tuple(each.full_tensor() if type(each) is SplitTensor else each for each in args)
    return STOCK_APPLY.__get__(None, function)(*args, **kwargs)


WHOLE_APPLY: Any = classmethod(apply_to_wholes)  # always the same, since guards may look at it
NOTHING = contextlib.nullcontext()
