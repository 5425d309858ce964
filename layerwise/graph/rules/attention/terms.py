"""Sums of unknown integers, and what can be stated of them. A proof about these holds at every position."""

import math
from collections import Counter
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from layerwise.graph.ir import Value


def is_fixed(*numbers: object) -> bool:
    """Whether they are ints that are the same in every call, unlike a formula's."""
    return all(type(number) is int for number in numbers)


def same_size(one: int, other: int) -> bool:
    """In every call."""
    return repr(one) == repr(other)


@dataclass(frozen=True)
class Position:
    """Any position along a dim, from `least` on."""

    name: str
    size: int = field(compare=False)
    least: int = 0


class Element(NamedTuple):
    value: Value
    at: tuple["Linear", ...]

    @property
    def positions(self) -> set[str]:
        return {name for place in self.at for name in place.positions}

    def runs_over(self, *wanted: "Linear") -> bool:
        """Whether its tensor is a table by `wanted`, with dims of size 1 added, and perhaps without the first."""
        long = [(at, size) for at, size in zip(self.at, self.value.shape, strict=True) if not same_size(size, 1)]
        return [at for at, _ in long] in ([*wanted], [*wanted[1:]]) and all(at.spans(size) for at, size in long)


@dataclass(frozen=True)
class Linear:
    """`constant`, plus whole multiples of positions, of tensors' elements and of formulas."""

    terms: frozenset[tuple[Hashable, int]] = frozenset()
    constant: int = 0

    @staticmethod
    def of(unknown: Hashable) -> "Linear":
        return Linear(frozenset([(unknown, 1)]))

    @staticmethod
    def number(number: int) -> "Linear":
        return Linear(constant=number) if is_fixed(number) else Linear.of(repr(number))

    @staticmethod
    def along(name: str, size: int) -> "Linear":
        return Linear() if same_size(size, 1) else Linear.of(Position(name, size))

    def __add__(self, other: "Linear | int") -> "Linear":
        other = Linear.number(other) if isinstance(other, int) else other
        times = Counter(dict(self.terms))
        times.update(dict(other.terms))
        return Linear(frozenset(term for term in times.items() if term[1]), self.constant + other.constant)

    def __mul__(self, factor: int) -> "Linear":
        return Linear(frozenset((x, n * factor) for x, n in self.terms if factor), self.constant * factor)

    def __sub__(self, other: "Linear | int") -> "Linear":
        return self + (Linear.number(other) if isinstance(other, int) else other) * -1

    def replaced(self, unknowns: Mapping[Hashable, "Linear"]) -> "Linear":
        return sum((unknowns.get(x, Linear.of(x)) * n for x, n in self.terms), Linear(constant=self.constant))

    @property
    def positions(self) -> set[str]:
        inner = (x.positions for x, _ in self.terms if isinstance(x, Element))
        return {x.name for x, _ in self.terms if isinstance(x, Position)}.union(*inner)

    @property
    def least(self) -> float:
        """At any size."""
        return self.constant + sum(
            n * x.least if isinstance(x, Position) and n > 0 else -math.inf for x, n in self.terms
        )

    def spans(self, size: int) -> bool:
        """Whether it is a position along a dim of that size."""
        return any(isinstance(x, Position) and self == Linear.of(x) and same_size(x.size, size) for x, _ in self.terms)

    def lies_within(self, size: int) -> bool:
        if self.least < 0:
            return False
        if self == Linear() or (self.constant <= 0 and Linear(self.terms).spans(size)):
            return True
        ends = [(x.size, n) for x, n in self.terms if isinstance(x, Position)]
        most = self.constant + sum((end - 1) * n for end, n in ends)
        return is_fixed(size, *(end for end, _ in ends)) and most < size

    def divided(self, size: int) -> tuple["Linear", "Linear"] | None:
        """The quotient and the remainder, if they are linear too."""
        if not is_fixed(size):
            return None
        quotient = Linear(frozenset((x, n // size) for x, n in self.terms if n % size == 0), self.constant // size)
        remainder = self - quotient * size
        return (quotient, remainder) if remainder.lies_within(size) else None


@dataclass(frozen=True)
class NotNegative:
    number: Linear


@dataclass(frozen=True)
class Equal:
    difference: Linear
    sides: tuple[Element, ...]  # the tensors that were compared


@dataclass(frozen=True)
class Holds:
    element: Element
    truth: bool


# A condition is met exactly where all of its facts are.
Condition = frozenset[NotNegative | Equal | Holds | str]
ALWAYS: Condition = frozenset()
NEVER: Condition = frozenset(["never"])
UNKNOWN: Condition = frozenset(["something that cannot be stated"])


def both(*conditions: Condition) -> Condition:
    return NEVER if NEVER in conditions else ALWAYS.union(*conditions)


def either(*conditions: Condition) -> Condition:
    possible = set(conditions) - {NEVER} or {NEVER}
    return ALWAYS if ALWAYS in possible else possible.pop() if len(possible) == 1 else UNKNOWN


def not_negative(number: Linear) -> Condition:
    if number.least >= 0:
        return ALWAYS
    return NEVER if (number * -1).least > 0 else frozenset([NotNegative(number)])
