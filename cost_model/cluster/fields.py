"""Checked reading of a cluster's tables, whether a person typed them or `to_dict` wrote them."""

import difflib
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NoReturn, TypeVar

from layerwise.errors import LayerwiseError
from layerwise.units import parse_bytes, parse_flops, parse_rate, parse_seconds

T = TypeVar("T")
Keys = tuple[str, ...]

LIMIT_CHARACTERS = 1000  # of a key or a value


@dataclass(frozen=True)
class Unit:
    """A kind of quantity, and the range outside which a figure is a slip."""

    parse: Callable[[Any, str], float]
    low: float
    high: float
    example: str


BYTES = Unit(parse_bytes, 2**20, 2**50, "80 GiB")
RATE = Unit(parse_rate, 1e3, 1e16, "25 Gbit/s")
TIME = Unit(parse_seconds, 0, 10, "5 us")
FLOPS = Unit(parse_flops, 1e5, 1e19, "67 TFLOP/s")


def fold(key: str) -> str:
    return re.sub(r"[\s-]+", "_", key.strip().lower())


class Table:
    """One table of fields. Keys match in any letter case, and `finish` refuses those that nobody read."""

    def __init__(self, data: object, place: Callable[[Keys], str], keys: Keys = ()) -> None:
        self._place, self._keys = place, keys
        self._known: list[str] = []
        if not isinstance(data, dict):
            self.refuse("", f"must be a table of fields, not {data!r:.40}")
        self._data: dict[str, Any] = {}
        for key, value in data.items():
            if len(str(key)) > LIMIT_CHARACTERS:
                self.refuse("", f"has a key over the limit of {LIMIT_CHARACTERS:,} characters")
            if fold(str(key)) in self._data:
                self.refuse(fold(str(key)), "is given twice")
            self._data[fold(str(key))] = value

    def has(self, *keys: str) -> bool:
        return any(self._data.get(key) is not None for key in keys)

    def label(self, key: str) -> str:
        keys = (*self._keys, key) if key else self._keys
        return f"{self._place(keys)}: {'.'.join(keys) or 'the cluster'}"

    def refuse(self, key: str, problem: str) -> NoReturn:
        raise LayerwiseError(f"{self.label(key)} {problem}.")

    def raw(self, key: str, default: object = None) -> Any:
        self._known.append(key)
        if self.has(key):
            return self._data[key]
        if default is None:
            for typed in difflib.get_close_matches(key, self._data.keys() - self._known, 1, 0.85):
                self.refuse(typed, f"is not a field. Perhaps you mean {key}")
            self.refuse(key, "is missing")
        return default

    def text(self, key: str, default: str | None = None) -> str:
        value = self.raw(key, default)
        if not isinstance(value, str) or len(value) > LIMIT_CHARACTERS:
            self.refuse(key, f"must be text of at most {LIMIT_CHARACTERS:,} characters, not {value!r:.40}")
        return "".join(letter if letter.isprintable() else " " for letter in value).strip()

    def flag(self, key: str, default: bool) -> bool:
        value = self.raw(key, default)
        if not isinstance(value, bool):
            self.refuse(key, f"must be true or false, without quotes, not {value!r:.40}")
        return value

    def number(self, key: str, low: float, high: float, default: float | None = None) -> float:
        value = self.raw(key, default)
        if isinstance(value, str) and re.fullmatch(r"\s*\d+(\.\d+)?\s*", value):
            value = float(value)
        if not _within(value, low, high):
            self.refuse(key, f"must be a number from {low:g} to {high:g}, not {value!r:.40}")
        return float(value)

    def count(self, key: str, low: int, high: int, default: int | None = None) -> int:
        value = self.number(key, low, high, default)
        if not value.is_integer():
            self.refuse(key, f"must be a whole number, not {value}")
        return int(value)

    def numbers(self, key: str, low: float, high: float) -> tuple[float, ...]:
        values = self.raw(key)
        if not isinstance(values, list | tuple) or not values or not all(_within(x, low, high) for x in values):
            self.refuse(key, f"must be a list of numbers from {low:g} to {high:g}")
        return tuple(map(float, values))

    def quantity(self, typed: str, plain: str, unit: Unit, default: float | None = None) -> float:
        """A figure given as `typed = "80 GiB"`, or as a number under `plain`, whose name holds the unit."""
        if not self.has(typed):
            self._known.append(typed)
            if default is None and not self.has(plain):
                self.raw(typed)
            return self.number(plain, unit.low, unit.high, default)
        if self.has(plain):
            self.refuse(typed, f"and {plain} say the same thing. Keep one")
        value = self.raw(typed)
        if value != 0 and not (isinstance(value, str) and value.strip()[-1:].isalpha()):
            self.refuse(typed, f'needs a unit, as in "{unit.example}", but is {value!r:.40}')
        try:
            number = unit.parse(value, "")
        except LayerwiseError as error:  # a label takes a search of the file
            raise LayerwiseError(f"{self.label(typed)}{error}") from None
        if not unit.low <= number <= unit.high:
            self.refuse(typed, f'is {value!r}, which is out of range. A usual figure is "{unit.example}"')
        return number

    def table(self, key: str) -> "Table":
        return Table(self.raw(key, {}), self._place, (*self._keys, key))

    def each(self, key: str, read: Callable[["Table"], T]) -> tuple[T, ...]:
        rows = self.raw(key, [])
        if not isinstance(rows, list | tuple):
            self.refuse(key, "must be a list of tables")
        return tuple(read(Table(row, self._place, (*self._keys, key, str(i)))) for i, row in enumerate(rows))

    def finish(self) -> None:
        for key in self._data:
            if key not in self._known:
                close = difflib.get_close_matches(key, self._known, 1)
                remedy = f"Perhaps you mean {close[0]}" if close else f"The fields here are {', '.join(self._known)}"
                self.refuse(key, f"is not a field. {remedy}")


def _within(value: object, low: float, high: float) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and low <= value <= high
