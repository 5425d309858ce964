"""Makes `.grad` the mean over the ranks where a program's own collectives have not.

A program reduces the gradients that it computes. Two kinds of term are left for the end of the next synced backward:

partial   what a program left unreduced under `no_sync`, or for a parameter's hook to see. It is alike on all ranks.
own       what a rank got by itself: from the plain model, or from a use of the parameter in the loss.

Averaging a `.grad` does no harm to the part of it that is a mean already.
"""

import functools
import operator
import weakref
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from layerwise import _torch
from layerwise.mesh import Axes
from layerwise.program.transfers import BUCKET_BYTES
from layerwise.runtime.module.own.withheld import release, withhold
from layerwise.runtime.ranks.groups import Ranks
from layerwise.runtime.split.tensor import GradientSplitter, SplitTensor, local, shard_of, whole, wrap_like

SPARSE, DENSE = 1, 2  # a gradient that is dense on any rank becomes so on all
GRAD = operator.attrgetter("grad")


@dataclass
class BackwardPass:
    """What has happened so far in the backward whose end is awaited."""

    number: int | None = None
    syncs: bool = False
    keeps_whole: bool = False  # split parameters' gradients are whole, and the rank's own
    nested: bool = False  # a term of a rank's own came from a backward inside it
    unreduced: list[tuple[Tensor, Axes]] = field(default_factory=list)
    # By parameter: the reduced gradient that autograd was given, then those of further calls, held back.
    reduced: dict[int, list[Tensor]] = field(default_factory=dict)


class Gradients:
    def __init__(self, module: nn.Module, ranks: Ranks, splits: bool, mixes: bool) -> None:
        self.module, self.ranks, self.splits = module, ranks, splits
        self.mixes = mixes  # a program's unsynced gradient is not the rank's own
        self.partial: dict[int, tuple[Tensor, Axes]] = {}
        self.own: set[int] = set()
        self.irregular = False  # some rank may have terms of its own, so all must compare. Alike on all ranks.
        self.hooked = False  # some rank's parameters had hooks at the latest forward
        self.reached: set[int] | None = None  # the parameters behind the outputs, while `suits_ddp` is undecided
        self.suits_ddp: bool | None = None
        self._armed = False  # from a forward outside `no_sync` to the end of its backward, as DDP's hooks are
        self._watched: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()
        self._withheld: list[Tensor] = []  # parameters
        self._pass = BackwardPass()

    def watch(self, parameters: Iterable[Tensor]) -> None:
        for parameter in parameters if self.ranks.world.size > 1 else ():
            if type(parameter) is SplitTensor:
                for hook in _torch.gradient_hooks(parameter):
                    if isinstance(hook, GradientSplitter):
                        hook.keeps_whole = functools.partial(keeps_whole, weakref.ref(self))
            elif parameter.requires_grad and id(parameter) not in self._watched:
                self._watched[id(parameter)] = parameter
                parameter.register_hook(torch.utils.hooks.unserializable_hook(Arrival(self, id(parameter))))

    def expect(self, sync: bool) -> None:
        """At a forward that will have a backward."""
        self._armed |= sync
        if not _torch.in_backward():
            self._pass = BackwardPass()  # which an error may have cut short

    def enter(self, sync: bool) -> None:
        """Somewhere in a backward that accumulates."""
        self._pass.syncs |= sync or self._armed
        if self._pass.number is None:
            self._pass.number = _torch.backward_id()
            _torch.after_backward(self._finish)
            self._release()

    def enter_program(self, sync: bool) -> None:
        """Collective. A program gives split gradients, which cannot be added to whole ones of a rank's own."""
        self.enter(sync)
        if self.splits and self.irregular and not self._pass.keeps_whole:
            self._average_own()

    def enter_own(self, sync: bool) -> None:
        """Collective. Until this backward's gradients are averaged, they are whole and the rank's own."""
        self.enter(sync)
        self.irregular = True
        if self.splits and not self._pass.keeps_whole:
            self._pass.keeps_whole = True
            self._average_partial()
            for parameter in self.module.parameters():
                if type(parameter.grad) is SplitTensor:
                    parameter.grad = whole(parameter.grad)
                    self.own.add(id(parameter))

    def can_be_set(self, parameters: Sequence[Tensor]) -> bool:
        """Whether autograd would do nothing with their gradients but add them to `.grad`, on any rank."""
        own_hooks = int(self.splits or self.ranks.world.size > 1)
        return not (self.hooked or self._pass.keeps_whole) and _torch.accumulate_plainly(parameters, own_hooks)

    def note(self, unreduced: Iterable[tuple[Tensor, Axes]]) -> None:
        """For a program's backward that skipped its means. Some gradients reach `.grad` only when the pass ends."""
        self._pass.unreduced += unreduced

    def settles(self, parameter: Tensor, axes: Axes) -> bool:
        """Whether the parameter has a partial gradient that a mean along `axes` completes. It then counts as done."""
        done = id(parameter) in self.partial and set(self.partial[id(parameter)][1]) <= set(axes)
        if done:
            del self.partial[id(parameter)]
        return done

    def hand_over(self, parameters: Iterable[Tensor | None], gradients: Iterable[Tensor | None]) -> list[Tensor | None]:
        """What a program returns to autograd, so that `Arrival` can tell if anything else is added to it."""
        if not self._watched or self.hooked:
            return list(gradients)
        returned: list[Tensor | None] = []
        for parameter, gradient in zip(parameters, gradients, strict=True):
            if gradient is not None and id(parameter) in self._watched:
                self._pass.reduced.setdefault(id(parameter), []).append(gradient)
                gradient = gradient if len(self._pass.reduced[id(parameter)]) == 1 else None
            returned.append(gradient)
        return returned

    def arrive(self, key: int, gradient: Tensor) -> Tensor | None:
        """A plain parameter's gradient in this backward is complete."""
        first, *held_back = self._pass.reduced.pop(key, [None])
        if gradient is not first and not _torch.is_returned(_torch.current_node()):
            self._pass.nested |= self._pass.number not in (None, _torch.backward_id())
            self.own.add(key)
            self.enter(False)
        return sum((other for other in held_back if other is not None), gradient) if held_back else None

    def keeps_whole(self) -> bool:
        """Whether the gradient that a split parameter gets now is to stay whole."""
        if self.hooked:
            self.enter_own(False)
        if self._pass.keeps_whole:
            self.own.add(id(_torch.current_node().variable))
        elif self._withheld:
            self.enter(False)
        return self._pass.keeps_whole

    def _finish(self) -> None:
        ended, self._pass = self._pass, BackwardPass()
        for parameter, axes in ended.unreduced:
            if axes:
                before = self.partial.get(id(parameter), (None, ()))[1]
                self.partial[id(parameter)] = parameter, tuple(sorted({*before, *axes}))
        if ended.syncs:
            self._armed, self._withheld = False, []
            if self.irregular or self.own:
                self._average_own(ended.nested)
            self._average_partial()
        elif self.mixes:
            self._withheld = [*{id(p): p for p in (*self._withheld, *(p for p, _ in ended.unreduced))}.values()]
            withhold(map(GRAD, self._withheld))
        self.irregular |= ended.keeps_whole and not ended.syncs

    def _release(self) -> None:
        release(map(GRAD, self._withheld))

    @torch.no_grad()
    def _average_own(self, nested: bool = False) -> None:
        world, parameters = self.ranks.world, list(self.module.parameters())
        fresh = (p.grad if id(p) in self.own else None for p in parameters)
        mine = bytes(0 if gradient is None else SPARSE if gradient.is_sparse else DENSE for gradient in fresh)
        suits = self.reached is not None and self.own <= self.reached and SPARSE not in mine and not nested
        rows = world.exchange("a backward pass", (mine, suits))
        if self.reached is not None:
            self.suits_ddp, self.reached = all(suits for _, suits in rows), None
        self.irregular, self.own = False, set()
        dense = []
        for parameter, kind in zip(parameters, map(max, *(kinds for kinds, _ in rows)), strict=True):
            if not kind:
                continue
            self.partial.pop(id(parameter), None)
            gradient = local(parameter).new_zeros(parameter.shape) if parameter.grad is None else whole(parameter.grad)
            if kind == SPARSE and not self.splits:
                parameter.grad = (gradient if gradient.is_sparse else gradient.to_sparse(1)) / world.size
                dist.all_reduce(parameter.grad)
            else:
                parameter.grad = gradient.to_dense().div_(world.size)
                dense.append(parameter)
        for flat in in_buckets(list(map(GRAD, dense))):
            dist.all_reduce(flat)
        for parameter in dense if self.splits else ():
            parameter.grad = wrap_like(parameter, shard_of(parameter, GRAD(parameter)).clone())

    def _average_partial(self) -> None:
        by_axes: dict[Axes, list[Tensor]] = {}
        for parameter, axes in self.partial.values():
            if parameter.grad is not None:
                by_axes.setdefault(axes, []).append(local(parameter.grad))
        self.partial.clear()
        for axes, gradients in by_axes.items():
            for flat in in_buckets(gradients):
                dist.all_reduce(flat.div_(self.ranks.mesh.degree(axes)), group=self.ranks.group(axes))


class Arrival:
    """The hook on a plain parameter."""

    def __init__(self, gradients: Gradients, key: int) -> None:
        self.gradients, self.key = weakref.ref(gradients), key

    def __call__(self, gradient: Tensor | None) -> Tensor | None:
        gradients = self.gradients()
        return None if gradients is None or gradient is None else gradients.arrive(self.key, gradient)


def keeps_whole(reference: "weakref.ref[Gradients]") -> bool:
    gradients = reference()
    return gradients is not None and gradients.keeps_whole()


def has_hooks(parameters: Sequence[Tensor]) -> bool:
    """Whether the user has put a hook on any. Each has one of ours."""
    others: Any = _torch.with_several_hooks(parameters)
    own = (Arrival, GradientSplitter)
    return any(p.requires_grad and not all(isinstance(h, own) for h in _torch.gradient_hooks(p)) for p in others)


def in_buckets(tensors: Sequence[Tensor]) -> Iterator[Tensor]:
    """Yields flat copies, and writes each back once the caller has changed it."""
    buckets: list[list[Tensor]] = []
    size_bytes = 0
    for tensor in sorted(tensors, key=lambda tensor: str(tensor.dtype)):
        if not buckets or buckets[-1][0].dtype != tensor.dtype or size_bytes + tensor.nbytes > BUCKET_BYTES:
            buckets.append([])
            size_bytes = 0
        buckets[-1].append(tensor)
        size_bytes += tensor.nbytes
    for bucket in buckets:
        flat = torch.cat([tensor.flatten() for tensor in bucket])
        yield flat
        for tensor, piece in zip(bucket, flat.split([tensor.numel() for tensor in bucket]), strict=True):
            tensor.copy_(piece.view(tensor.shape))
