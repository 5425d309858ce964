"""Makes `.grad` the mean over the ranks where a program's own collectives have not.

A program reduces the gradients that it computes. Two kinds of term are left for the end of the next synced backward:

partial   what a program left unreduced under `no_sync`, or for a parameter's hook to see. It is alike on all ranks.
own       what a rank got by itself: from eager code, or from a use of the parameter in the loss.

Most of the latter never wait so long: eager/ averages them in buckets, as backward goes.
Averaging a `.grad` does no harm to the part of it that is a mean already.
"""

import functools
import operator
import weakref
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from layerwise import _torch
from layerwise.mesh import Axes
from layerwise.runtime.eager.early import EarlyMeans
from layerwise.runtime.eager.passes import Passes
from layerwise.runtime.module.delivery import Members
from layerwise.runtime.module.own.means import average_own, average_partial
from layerwise.runtime.module.own.withheld import release, withhold
from layerwise.runtime.split.tensor import GradientSplitter, SplitTensor, whole

GRAD = operator.attrgetter("grad")


@dataclass
class BackwardPass:
    """What has happened so far in the backward whose end is awaited."""

    number: int | None = None
    syncs: bool = False
    eager: bool = False
    averages_early: bool = False
    whole: set[int] = field(default_factory=set)  # the split parameters whose `.grad` is whole, and the rank's own
    unreduced: list[tuple[Tensor, Axes]] = field(default_factory=list)
    # By parameter: the reduced gradient that autograd was given, then those of further calls, held back.
    reduced: dict[int, list[Tensor]] = field(default_factory=dict)


class Gradients:
    def __init__(self, passes: Passes, splits: bool, mixes: bool) -> None:
        self.module, self.ranks, self.passes, self.splits = passes.module, passes.ranks, passes, splits
        self.early = EarlyMeans(passes.ranks.world, passes.name)
        self.mixes = mixes  # a program's unsynced gradient is not the rank's own
        self.partial: dict[int, tuple[Tensor, Axes]] = {}
        self.own: set[int] = set()
        self.irregular = False  # some rank may have terms of its own, so all must compare. Alike on all ranks.
        self.hooked = False  # some rank's parameters had hooks at the latest forward
        self._eager = False  # since the last mean, eager code has run with gradients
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

    def expect_eager(self, parameters: Iterable[Tensor], sync: bool) -> None:
        self.watch(parameters)
        self.expect(sync)
        self._eager = True
        self.irregular |= not self.splits and self.ranks.world.size > 1

    @property
    def syncs(self) -> bool:
        """Whether the backward that is running ends with the mean."""
        return self._pass.syncs or self._armed

    def enter(self, sync: bool) -> None:
        """Somewhere in a backward that accumulates."""
        self._pass.syncs |= sync or self._armed
        if self._pass.number is None:
            self._pass.number = _torch.backward_id()
            _torch.after_backward(self._finish)
            self._release()
            self._pass.averages_early = self._armed and self._eager and not self.passes.talks
            self.early.begin() if self._pass.averages_early else self.early.reset()

    def enter_program(self, sync: bool) -> None:
        """Collective. A program gives split gradients, which cannot be added to whole ones of a rank's own."""
        self.enter(sync)
        if self.splits and self.irregular and not self._pass.eager:
            self._average_own()
        self.early.before_adding(list(self.early.sent))

    def enter_eager(self, sync: bool) -> None:
        """Collective. In a backward that accumulates, and in which gradients may be whole and the rank's own."""
        if self.ranks.world.size == 1:
            return
        self.passes.open_backward()
        self.enter(sync)
        if not self._pass.eager:
            self._pass.eager = True
            if self.splits:
                self._keep_watched_gradients_whole()
            self.irregular |= bool(self._pass.whole) or not self.splits

    def _keep_watched_gradients_whole(self) -> None:
        """A hook that runs after accumulation must find the rank's own gradient in `.grad`."""
        parameters = self.passes.parameters
        mine = [number for number, parameter in parameters.items() if _torch.has_accumulation_hook(parameter)]
        watched = sorted(set().union(*self.ranks.world.exchange("an eager backward", mine)))
        self._pass.whole = {id(parameters[number]) for number in watched}
        with self.passes.turns.together():
            if self.irregular:
                self._average_own(spared=self._pass.whole)
            if watched:
                self._average_partial()
            for parameter in map(parameters.__getitem__, watched):
                if type(parameter.grad) is SplitTensor:
                    parameter.grad = whole(parameter.grad)
                    self.own.add(id(parameter))

    def count_as_own(self, members: Members) -> None:
        """Before a program of this rank's alone adds to their gradients."""
        if self.ranks.world.size > 1:
            self.own.update(map(id, members.parameters))
            self.early.before_adding(map(id, members.parameters))
            if any(count < len(bucket.owners) for bucket, count in members.counts.items()):
                self.early.wait()  # another part's gradients, which may have to move out of the bucket

    def can_be_set(self, parameters: Sequence[Tensor]) -> bool:
        """Whether autograd would do nothing with their gradients but add them to `.grad`, on any rank."""
        return not (self.hooked or self._pass.whole) and self.accumulate_plainly(parameters)

    def accumulate_plainly(self, parameters: Sequence[Tensor]) -> bool:
        """The same, on this rank."""
        return _torch.accumulate_plainly(parameters, hooks=int(self.splits or self.ranks.world.size > 1))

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

    def arrive(self, key: int, gradient: Tensor | None) -> Tensor | None:
        """A plain parameter's gradient in this backward is complete. It is None if a program has set `.grad`."""
        if self._pass.averages_early and _torch.backward_accumulates():
            self.early.comes(key)
        if gradient is None:
            return None
        first, *held_back = self._pass.reduced.pop(key, [None])
        if gradient is not first and not _torch.is_returned(_torch.current_node()):
            self.early.before_adding([key])
            self.own.add(key)
            self.enter(False)
        return sum((other for other in held_back if other is not None), gradient) if held_back else None

    def keeps_whole(self, is_split: bool) -> bool:
        """Whether the gradient that a split parameter gets now is to be whole for its hooks, and averaged here."""
        node = _torch.current_node()
        parameter, hooked = node.variable, self.hooked or has_hooks([node.variable])
        if not (hooked or id(parameter) in self._pass.whole or (self.passes.expected and not is_split)):
            if self._withheld:
                self.enter(False)
            return False
        self.enter_eager(False)
        if id(parameter) in self._pass.whole:
            self.own.add(id(parameter))
        else:
            _torch.divert_once(node, functools.partial(self.passes.take, parameter))
        return True

    def _finish(self) -> None:
        self.passes.close_backward()
        ended, self._pass = self._pass, BackwardPass()
        ended.unreduced += ((parameter, ()) for parameter in self.passes.reduced.values())
        self.passes.reduced = {}
        for parameter, axes in ended.unreduced:
            if axes:
                before = self.partial.get(id(parameter), (None, ()))[1]
                self.partial[id(parameter)] = parameter, tuple(sorted({*before, *axes}))
        if ended.syncs:
            self._armed, self._eager, self._withheld = False, False, []
            if self.irregular or self.own:
                self._average_own()
            self._average_partial()
        elif self.mixes:
            self._withheld = [*{id(p): p for p in (*self._withheld, *(p for p, _ in ended.unreduced))}.values()]
            withhold(map(GRAD, self._withheld))

    def _release(self) -> None:
        release(map(GRAD, self._withheld))

    def _average_own(self, spared: Collection[int] = ()) -> None:
        own, self.own, self.irregular = self.own.difference(spared), self.own.intersection(spared), False
        for parameter in average_own(list(self.module.parameters()), own, self.ranks, self.early):
            self.partial.pop(id(parameter), None)

    def _average_partial(self) -> None:
        average_partial(self.partial.values(), self.ranks)
        self.partial.clear()


class Arrival:
    """The hook on a plain parameter."""

    def __init__(self, gradients: Gradients, key: int) -> None:
        self.gradients, self.key = weakref.ref(gradients), key

    def __call__(self, gradient: Tensor | None) -> Tensor | None:
        gradients = self.gradients()
        return None if gradients is None else gradients.arrive(self.key, gradient)


def keeps_whole(reference: "weakref.ref[Gradients]", is_split: bool) -> bool:
    gradients = reference()
    return gradients is not None and gradients.keeps_whole(is_split)


def has_hooks(parameters: Sequence[Tensor]) -> bool:
    """Whether the user has put a hook on any. Each has one of ours."""
    others: Any = _torch.with_several_hooks(parameters)
    own = (Arrival, GradientSplitter)
    return any(p.requires_grad and not all(isinstance(h, own) for h in _torch.gradient_hooks(p)) for p in others)
