"""The numbers of a call, in one order: its tensors' dims, the numbers among its arguments, then some attributes."""

import math
import operator
from collections.abc import Callable, Hashable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from layerwise.graph.symbolic.sizes import Sizes

if TYPE_CHECKING:  # capture imports this
    from layerwise.graph.capture.guards.places import Place

Numbers = tuple[Any, ...]


class Varying(NamedTuple):
    """Which numbers of a call are symbols."""

    example: Numbers
    symbols: tuple[int | None, ...]  # for each number
    attributes: Sequence["Place"] = ()  # that hold one number each

    @staticmethod
    def among(numbers: Numbers, others: Sequence[Numbers], attributes: Sequence["Place"] = ()) -> "Varying":
        """The attributes, and the numbers that are different in `others`. Ints that stay equal are one symbol."""
        known: dict[Hashable, int] = {}
        symbols = [
            known.setdefault(values if type(values[0]) is int else place, len(known))
            if can_vary(values[0]) and len(set(values)) > 1
            else None
            for place, values in enumerate(zip(numbers, *others, strict=True))
        ]
        symbols += range(len(known), len(known) + len(attributes))
        return Varying((*numbers, *(attribute.get() for attribute in attributes)), tuple(symbols), attributes)

    @property
    def places(self) -> list[int]:
        """Where each symbol first comes."""
        return [self.symbols.index(symbol) for symbol in range(len(set(self.symbols) - {None}))]

    @property
    def sizes(self) -> Numbers:
        return tuple(self.example[place] for place in self.places)

    def reader(self) -> Callable[[Numbers], Sizes | None]:
        """From a call's numbers, without the attributes: the symbols' values, if all else is as in the example."""
        example, places, getters = self.example, self.places, [attribute.get for attribute in self.attributes]
        kinds = list(map(type, self.sizes))
        if not places:
            return lambda numbers: () if numbers == example else None

        def read(numbers: Numbers) -> Sizes | None:
            numbers += tuple(map(operator.call, getters))
            sizes = tuple(map(numbers.__getitem__, places))
            if list(map(type, sizes)) != kinds or not all(map(can_vary, sizes)):
                return None
            wanted = [
                own if symbol is None else sizes[symbol] for own, symbol in zip(example, self.symbols, strict=True)
            ]
            return sizes if numbers == tuple(wanted) else None

        return read


def can_vary(number: object) -> bool:
    """torch takes a symbolic size to be neither 0 nor 1, since those broadcast."""
    return (type(number) is int and 2 <= number < 2**53) or (type(number) is float and 0 < abs(number) < math.inf)


def with_numbers(skeleton: Any, change: Callable[[Any], Any]) -> Any:
    """A skeleton of `trees.flatten`, with each int and float changed."""
    if type(skeleton) is not tuple:
        return skeleton
    if len(skeleton) == 3 and skeleton[0] == "plain":
        return ("plain", skeleton[1], change(skeleton[2])) if skeleton[1] in (int, float) else skeleton
    return tuple([with_numbers(item, change) for item in skeleton])
