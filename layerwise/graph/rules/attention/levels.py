"""The few numbers that an element of a mask can be, each with the condition under which it is that number."""

import itertools
import math
from typing import Any

import torch

from layerwise.graph import operators
from layerwise.graph.factors import Operand
from layerwise.graph.ir import Layer
from layerwise.graph.rules.attention.elements import DEEPEST, argument, broadcast_from, moved_from
from layerwise.graph.rules.attention.terms import (
    ALWAYS,
    NEVER,
    UNKNOWN,
    Condition,
    Element,
    Equal,
    Holds,
    Linear,
    both,
    either,
    not_negative,
)
from layerwise.graph.rules.common import aten
from layerwise.graph.rules.elementwise import is_elementwise
from layerwise.graph.symbolic.sizes import formulas_in

Levels = list[tuple[Any, Condition]]
MOST_LEVELS = 6
# A comparison holds where `sign × (self - other) - margin` is not negative.
ORDERS = {aten.ge: (1, 0), aten.gt: (1, 1), aten.le: (-1, 0), aten.lt: (-1, 1)}


class Prover:
    def __init__(self, sample: Linear, key: Linear) -> None:
        self.sample, self.key = sample, key
        self.known: dict[Element, Levels | None] = {}

    def condition(self, element: Element, *numbers: Any) -> Condition:
        """Under which the element is one of `numbers`."""
        levels = self.levels(element)
        return UNKNOWN if levels is None else either(*(own for number, own in levels if number in numbers))

    def levels(self, element: Element, depth: int = DEEPEST) -> Levels | None:
        """None if it may be any number."""
        if element not in self.known:
            found = self._follow(element, depth) if depth else None
            if element.value.dtype == torch.bool:
                varies = found is not None and len(found) > 1
                if found is None or (varies and element.runs_over(self.sample, self.key)):  # however it was made
                    found = [(truth, frozenset([Holds(element, truth)])) for truth in (True, False)]
            self.known[element] = found
        return self.known[element]

    def _follow(self, element: Element, depth: int) -> Levels | None:
        layer, at = element.value.producer, element.at
        if (earlier := moved_from(element)) is not None:
            return self.levels(earlier, depth - 1)
        if layer is None:
            data = element.value.data if element.value.kind == "constant" else None
            return [(data.item(), ALWAYS)] if data is not None and data.numel() == 1 else None
        if layer.random or layer.writes or len(layer.results) > 1:
            return None
        if layer.op is operators.filled:
            number = layer.arguments["value"]
            return None if formulas_in(number) else [(torch.full((), number, dtype=element.value.dtype).item(), ALWAYS)]
        if (compared := comparison(layer, at)) is not None:
            return merged([(True, compared[0]), (False, compared[1])])
        if layer.op in (aten.tril.default, aten.triu.default):
            inside = (at[-2] - at[-1] + layer.arguments["diagonal"]) * (1 if layer.op is aten.tril.default else -1)
            given = self.levels(Element(layer.operands[0], at), depth - 1)
            kept = [(number, both(own, not_negative(inside))) for number, own in given or ()]
            return given and merged([*kept, (type(given[0][0])(0), not_negative(inside * -1 - 1))])
        if not (layer.op is operators.cast or is_elementwise(layer.op)) or formulas_in(layer.arguments):
            return None
        operands: list[Levels] = []
        for index, value in enumerate(layer.operands):
            given = self.levels(broadcast_from(layer, Operand(index, value.shape, value.dtype), at), depth - 1)
            if given is None:
                return None
            operands.append(given)
        cases = (zip(*case, strict=True) for case in itertools.product(*operands))
        return merged([(evaluated(layer, numbers), both(*conditions)) for numbers, conditions in cases])


def merged(cases: Levels) -> Levels | None:
    by_text: dict[str, Levels] = {}  # 0.0 equals -0.0, and NaN equals nothing
    for case in cases:
        if case[1] != NEVER:
            by_text.setdefault(repr(case[0]), []).append(case)
    if len(by_text) == 1:
        return [(own[0][0], ALWAYS) for own in by_text.values()]
    levels = [(own[0][0], either(*(condition for _, condition in own))) for own in by_text.values()]
    return levels if len(levels) <= MOST_LEVELS else None


def evaluated(layer: Layer, numbers: tuple[Any, ...]) -> Any:
    """By torch itself, so with its promotion and rounding. An operand with dims keeps one."""

    def tensor(operand: Operand) -> torch.Tensor:
        return torch.full((1,) * min(operand.ndim, 1), numbers[operand.index], dtype=operand.dtype, device="cpu")

    arguments = operators.substitute(layer.arguments, Operand, tensor)
    try:
        (result,) = operators.invoke(layer.op, arguments | ({"device": None} if "device" in arguments else {}))
    except RuntimeError:  # a division by zero, say, in a case that never comes about
        return math.nan
    return result.item()


def comparison(layer: Layer, at: tuple[Linear, ...]) -> tuple[Condition, Condition] | None:
    """Of integers: where it is true, and where it is false."""
    packet = getattr(layer.op, "overloadpacket", None)
    if packet not in (*ORDERS, aten.eq, aten.ne):
        return None
    left, right = (argument(layer, name, at) for name in ("self", "other"))
    if left is None or right is None:
        return None
    if packet in ORDERS:
        sign, margin = ORDERS[packet]
        slack = (left - right) * sign - margin
        return at_least_zero(slack), at_least_zero(slack * -1 - 1)
    difference, operands = left - right, [item for item in layer.arguments.values() if isinstance(item, Operand)]
    if difference.terms:
        sides = tuple(broadcast_from(layer, operand, at) for operand in operands)
        equal, unequal = both(frozenset([Equal(difference, sides)])), UNKNOWN
    else:
        equal, unequal = (NEVER, ALWAYS) if difference.constant else (ALWAYS, NEVER)
    return (equal, unequal) if packet is aten.eq else (unequal, equal)


def at_least_zero(number: Linear) -> Condition:
    """`w - |x|` is so where `w - x` and `w + x` both are."""
    for unknown in (x for x, times in number.terms if isinstance(x, Element) and times < 0):
        layer = unknown.value.producer
        if layer is not None and layer.op is aten.abs.default and (inner := argument(layer, "self", unknown.at)):
            return both(*(not_negative(number.replaced({unknown: inner * sign})) for sign in (1, -1)))
    return not_negative(number)
