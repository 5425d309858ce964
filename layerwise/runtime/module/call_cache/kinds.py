"""Calls of one kind differ only in numbers: sizes, arguments and attributes. Those that have varied are symbols."""

from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor, nn

from layerwise.graph.capture.fingerprint import digest
from layerwise.graph.capture.guards.places import Place
from layerwise.graph.ir import memory_order
from layerwise.graph.symbolic.calls import Numbers, Varying, can_vary, with_numbers
from layerwise.graph.trees import first_places

MOST_REMEMBERED = 16  # calls' numbers, and attributes
ALL_NUMBERS, ONLY_DIMS, NO_SYMBOLS = range(3)  # what a capture is tried with, in turn


def modes_of(module: nn.Module) -> int:
    return digest([part.training for part in module.modules()])


class Description(NamedTuple):
    kind: Hashable
    numbers: Numbers
    dims: int  # how many of those are sizes

    @staticmethod
    def of(skeleton: Hashable, tensors: list[Tensor], ambient: Hashable, apart: frozenset[str]) -> "Description":
        grad, numbers = torch.is_grad_enabled(), [size for tensor in tensors for size in tensor.shape]
        forms = tuple((type(t), memory_order(t), t.dtype, t.requires_grad and grad, *vars(t)) for t in tensors)
        dims, blank = len(numbers), with_numbers(skeleton, numbers.append)
        return Description((blank, first_places(tensors), forms, ambient, tuple(sorted(apart))), tuple(numbers), dims)


@dataclass(eq=False)
class CallKind:
    digest: int  # the same on every rank
    dims: int
    seen: list[Numbers] = field(default_factory=list)  # the first call's, and the latest others
    attributes: dict[tuple[str, str], Place] = field(default_factory=dict)  # that have held other numbers
    first_try: int = ALL_NUMBERS
    pinned: int = 0  # captures in which the model fixed every size that was a symbol
    latest: Numbers = ()  # sizes
    streak: int = 0  # calls in a row that have had them

    def note(self, numbers: Numbers) -> None:
        self.streak = self.streak + 1 if self.latest == numbers[: self.dims] else 1
        self.latest = numbers[: self.dims]
        if numbers not in self.seen:
            self.seen = [*self.seen[:1], *self.seen[1:][-MOST_REMEMBERED:], numbers]

    def note_changes(self, places: Iterable[Place]) -> None:
        for place in filter(holds_a_number, places):
            if len(self.attributes) < MOST_REMEMBERED or (place.name, place.module) in self.attributes:
                self.attributes[place.name, place.module] = place

    @property
    def sizes_seen(self) -> int:
        return len({numbers[: self.dims] for numbers in self.seen})

    def varying(self, numbers: Numbers, attempt: int, with_dims: bool) -> Varying:
        dims, others = self.dims, self.seen if attempt < NO_SYMBOLS else []
        others = [(own if with_dims else numbers)[:dims] + (numbers if attempt else own)[dims:] for own in others]
        attributes = [] if attempt else [place for place in self.attributes.values() if can_vary(place.get())]
        return Varying.among(numbers, others, attributes)


def holds_a_number(place: Place) -> bool:
    return place.put is not None and not (place.measured or place.views) and type(place.get()) in (int, float)
