"""The numbers of a call, in one order: its tensors' dims, the numbers among its arguments, then some attributes."""

import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, Protocol

from layerwise.graph.symbolic.sizes import Sizes, evaluator

Numbers = tuple[Any, ...]


class Attribute(Protocol):
    """A place of Python state that holds one number."""

    name: str
    get: Callable[[], Any]
    put: Callable[[Any], object] | None


class Varying(NamedTuple):
    """Which numbers of a call are symbols."""

    example: Numbers
    symbols: tuple[int | None, ...]  # for each number
    attributes: Sequence[Attribute] = ()

    @staticmethod
    def among(numbers: Numbers, others: Sequence[Numbers], attributes: Sequence[Attribute] = ()) -> "Varying":
        """Those that have been different in `others`. Ints that have always been equal are one symbol."""
        known: dict[Hashable, int] = {}
        symbols = [
            known.setdefault(values if type(values[0]) is int else place, len(known))
            if can_vary(values[0]) and len(set(values)) > 1
            else None
            for place, values in enumerate(zip(numbers, *others, strict=True))
        ]
        return Varying(numbers, tuple(symbols), attributes)

    @property
    def places(self) -> list[int]:
        """Where each symbol first comes."""
        return [self.symbols.index(symbol) for symbol in range(len(set(self.symbols) - {None}))]

    def reader(self) -> Callable[[Numbers], Sizes | None]:
        """Gives the symbols' values, if all else is as in the example."""
        places = self.places
        wanted = [
            f"n[{places[symbol]}]" if symbol is not None else f"e[{place}]" for place, symbol in enumerate(self.symbols)
        ]
        sizes = "".join(f"n[{place}], " for place in places)
        read = evaluator(f"lambda e: ({sizes}) if n == ({''.join(f'{each}, ' for each in wanted)}) else None")
        return lambda numbers: read(numbers)(self.example)


def can_vary(number: object) -> bool:
    """torch takes a symbolic size to be neither 0 nor 1, since those broadcast."""
    return (type(number) is int and 2 <= number < 2**53) or (type(number) is float and math.isfinite(number))


def with_numbers(skeleton: Any, change: Callable[[Any], Any]) -> Any:
    """A skeleton of `trees.flatten`, with each int and float changed."""
    if type(skeleton) is not tuple:
        return skeleton
    if len(skeleton) == 3 and skeleton[0] == "plain":
        return ("plain", skeleton[1], change(skeleton[2])) if skeleton[1] in (int, float) else skeleton
    return tuple([with_numbers(item, change) for item in skeleton])
