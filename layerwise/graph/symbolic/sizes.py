"""Numbers that differ from call to call. Each is the example's int or float, with its formula beside it.

Rules, layouts and costs compute with them as with any other number, and so get the example's. Only what runs a layer
asks for a call's own, with `at`.
"""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Self

from layerwise import _torch
from layerwise.bounded import bounded_cache

Sizes = Sequence[Any]  # the value of each symbol in one call, or a symbol of torch's while that is traced


class Formula:
    formula: str

    def __new__(cls, example: float, formula: str) -> Self:
        number: Self = super().__new__(cls, example)  # type: ignore[call-arg]
        number.formula = formula
        return number

    def __getnewargs__(self) -> tuple[Any, ...]:
        return self.real, self.formula  # type: ignore[attr-defined]

    def __repr__(self) -> str:
        """Without the example's value, so that what differs only in that reads the same."""
        return f"<{self.formula}>"

    def __str__(self) -> str:
        return str(self.real)  # type: ignore[attr-defined]


class Size(Formula, int):
    pass


class Amount(Formula, float):
    pass


@dataclass(frozen=True)
class Symbols:
    """What a graph has of them."""

    example: tuple[int | float, ...] = ()
    guards: tuple[str, ...] = ()  # the graph is right for the calls of which all of these hold
    numbers: tuple[str, ...] = ()  # the formulas of its last inputs, which are tensors of one number
    used: tuple[int, ...] = ()  # the symbols that shapes or layers depend on, and not only those inputs


@bounded_cache
def evaluator(formula: str) -> Callable[[Sizes], Any]:
    return eval(f"lambda n: {formula}", _torch.formula_names())  # type: ignore[no-any-return]


def evaluate(formula: str, *sizes: Any) -> Any:
    return evaluator(formula)(sizes)


def checker(guards: Iterable[str]) -> Callable[[Sizes], bool]:
    """In their order, since a later one may make sense only where an earlier one holds."""
    return evaluator(" and ".join(f"({guard})" for guard in guards) or "True")


def text_of(item: Any) -> str:
    """The formula of a number, or of nested tuples of them."""
    if isinstance(item, tuple | list):
        return f"({''.join(f'{text_of(each)}, ' for each in item)})"
    return item.formula if isinstance(item, Formula) else repr(item)


def symbols_in(text: str) -> set[int]:
    return set(map(int, re.findall(r"\bn\[(\d+)\]", text)))


def mapped(item: Any, kind: Any, change: Callable[[Any], Any]) -> Any:
    """With every `kind` changed, also inside plain tuples, lists and dicts."""
    if isinstance(item, kind):
        return change(item)
    if type(item) is dict:
        return {name: mapped(each, kind, change) for name, each in item.items()}
    return type(item)(mapped(each, kind, change) for each in item) if type(item) in (tuple, list) else item


def at(item: Any, sizes: Sizes) -> Any:
    """As it is in one call."""
    return mapped(item, Formula, lambda number: evaluator(number.formula)(sizes))


def formulas_in(item: Any) -> list[Formula]:
    found: list[Formula] = []
    mapped(item, Formula, found.append)
    return found


def with_formula(example: float, formula: str) -> Any:
    return Size(example, formula) if isinstance(example, int) else Amount(example, formula)


def settled(item: Any) -> Any:
    """With formulas in place of torch's symbols."""

    def settle(number: Any) -> Any:
        example, formula = _torch.hint_of(number), _torch.formula_of(number)
        return example if formula is None else with_formula(example, formula)

    return mapped(item, _torch.SYMBOLIC, settle)
