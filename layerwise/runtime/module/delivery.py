"""Makes what one backward stores in the model's buckets the parameters' `.grad`.

A `.grad` that is None becomes a view of the bucket, and one that is such a view is added to in place. Any other goes
through autograd, as all do when a hook or `autograd.grad` must see this backward's term alone.
"""

from collections import Counter
from collections.abc import Callable, Collection, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from layerwise import _torch
from layerwise.graph.ir import Value
from layerwise.mesh import Axes
from layerwise.program.tasks import Mean, Program, Store
from layerwise.runtime.execute.gradients import Bucket, Destinations
from layerwise.runtime.split.tensor import local, wrap_like


class Member(NamedTuple):
    value: Value
    parameter: Tensor
    bucket: Bucket
    place: int
    axes: Axes  # of the mean that the program takes of it, if any


class Members:
    """The parameters that a program trains, with their places."""

    def __init__(self, program: Program, parameters: Mapping[Value, Tensor], destinations: Destinations) -> None:
        axes = {task.reads[0]: task.axes for task in program.backward if isinstance(task, Mean)}
        self.all = [
            Member(value, parameters[value], *place, axes.get(task.writes[0], ()))
            for task in program.backward
            if isinstance(task, Store)
            for value, place in zip(task.parameters, destinations[task.writes[0]].places, strict=True)
        ]
        self.parameters = [member.parameter for member in self.all]
        self.counts = Counter(member.bucket for member in self.all)


class Delivery:
    def __init__(self, members: Members, direct: bool) -> None:
        """Before the backward runs. Unless `direct`, everything goes through autograd."""
        self.members, self.direct = members, direct
        candidates = members.all if direct else []
        self.kept = [m for m in candidates if (g := m.parameter.grad) is not None and m.bucket.holds(m.place, g)]
        kept_in = Counter(member.bucket for member in self.kept)
        for bucket, count in members.counts.items():
            in_the_way = kept_in[bucket] < count and bucket.lent > kept_in[bucket]
            # Another program's parameters may have their gradients in it too.
            if in_the_way and not (direct and bucket.lent == bucket.lent_as_gradients()):
                bucket.vacate()
                self.kept = [member for member in self.kept if member.bucket is not bucket]
        self.filled = {member.value for member in self.kept}

    @torch.no_grad()
    def take_in(self, travels: Callable[[Member], bool]) -> None:
        """Moves into the buckets the `.grad`s that are to be averaged with them."""
        for member in filter(travels, self.members.all):
            if member.value not in self.filled and member.parameter.grad is not None:
                member.bucket.targets[member.place].copy_(local(member.parameter.grad).to_dense())
                member.parameter.grad = None
                self.filled.add(member.value)

    def clear_the_rest(self) -> None:
        """For a backward that adds."""
        if len(self.filled) < len(self.members.all):
            _torch.zero_all([m.bucket.targets[m.place] for m in self.members.all if m.value not in self.filled])

    def finish(self, reached: Collection[Value]) -> dict[Value, Tensor]:
        """After the backward. Returns what is left for autograd."""
        left, kept = {}, {member.value for member in self.kept}
        for value, parameter, bucket, place, _ in self.members.all if len(kept) < len(self.members.all) else ():
            if value in reached and value not in kept:
                gradient = wrap_like(parameter, bucket.lend(place))
                if self.direct and parameter.grad is None:
                    parameter.grad = gradient
                else:
                    left[value] = gradient
        return left
