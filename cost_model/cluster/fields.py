"""The types of a cluster's fields, whether a person typed them or `to_dict` wrote them."""

import contextlib
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Annotated, Any

from pydantic import BeforeValidator, GetPydanticSchema
from pydantic_core import core_schema
from typing_extensions import TypedDict

from layerwise.errors import LayerwiseError
from layerwise.schema import Key, Mismatch, checked_as, described, number, suggestion
from layerwise.units import parse_bytes, parse_flops, parse_rate, parse_seconds

Fields = dict[str, Any]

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

# A figure is a number under its field's name, which holds the unit, or text with a unit under a shorter name.
TYPED = {
    "memory_bytes": ("memory", BYTES),
    **{f"{dtype}_flops_per_second": (dtype, FLOPS) for dtype in ("fp64", "fp32", "tf32", "fp16", "bf16")},
    "memory_bytes_per_second": ("memory_bandwidth", RATE),
    "host_bytes_per_second": ("host_bandwidth", RATE),
    "kernel_seconds": ("kernel_time", TIME),
    "bytes_per_second": ("bandwidth", RATE),
    "hop_seconds": ("latency", TIME),
    "launch_seconds": ("launch", TIME),
    "host_latency_seconds": ("host_latency", TIME),
}


def _as_number(value: object) -> object:
    """A number may stand in quotes, and a whole one may end in `.0`."""
    if isinstance(value, str) and re.fullmatch(r"\s*\d+(\.\d+)?\s*", value):
        value = float(value)
    return int(value) if isinstance(value, float) and value.is_integer() and value < 2**53 else value


def _printable(value: object) -> object:
    return "".join(c if c.isprintable() else " " for c in value).strip() if isinstance(value, str) else value


LENIENT = BeforeValidator(_as_number)
MemoryBytes = Annotated[int, number(BYTES.low, BYTES.high), LENIENT]
Rate = Annotated[float, number(RATE.low, RATE.high), LENIENT]
Time = Annotated[float, number(TIME.low, TIME.high), LENIENT]
Flops = Annotated[float, number(FLOPS.low, FLOPS.high), LENIENT]
Switch = Annotated[bool, described("true or false, without quotes", core_schema.bool_schema(strict=True))]
_SHORT_TEXT = core_schema.str_schema(max_length=LIMIT_CHARACTERS, strict=True)
Words = Annotated[
    str, described(f"text of at most {LIMIT_CHARACTERS:,} characters", _SHORT_TEXT), BeforeValidator(_printable)
]


def fold(key: str) -> str:
    return re.sub(r"[\s-]+", "_", key.strip().lower())


def folded(data: object) -> Fields:
    """Keys match in any letter case. A null is the same as no entry."""
    if not isinstance(data, dict):
        raise Mismatch(f"must be a table of fields, not {data!r:.40}")
    table = {}
    for key, value in data.items():
        if len(str(key)) > LIMIT_CHARACTERS:
            raise Mismatch(f"has a key over the limit of {LIMIT_CHARACTERS:,} characters")
        if (name := fold(str(key))) in table:
            raise Mismatch("is given twice", name)
        table[name] = value
    return {name: value for name, value in table.items() if value is not None}


def table_of(kind: type, complete: bool = False, **changes: Any) -> GetPydanticSchema:
    """Reads some of the fields of the dataclass `kind` as people type them. `changes` adds types, or None removes."""
    types = {name: own for name, own in (kind.__annotations__ | changes).items() if own is not None}
    short = {TYPED[name][0]: name for name in types if name in TYPED}
    known = [*short, *types]

    def convert(data: object) -> Fields:
        table = folded(data)
        for key in list(table):
            if key not in known:
                close = suggestion(key, known)
                remedy = f"Perhaps you mean {close}" if close else f"The fields here are {', '.join(known)}"
                raise Mismatch(f"is not a field. {remedy}", key)
            if name := short.get(key):
                if name in table:
                    raise Mismatch(f"and {name} say the same thing. Keep one", key)
                table[name] = _figure(key, table.pop(key), TYPED[name][1])
        return table

    fields = TypedDict("fields", types, total=complete)  # type: ignore[misc]
    return checked_as(Annotated[fields, BeforeValidator(convert)])


def _figure(key: str, value: object, unit: Unit) -> float:
    if value != 0 and not (isinstance(value, str) and value.strip()[-1:].isalpha()):
        raise Mismatch(f'needs a unit, as in "{unit.example}", but is {value!r:.40}', key)
    try:
        figure = unit.parse(value, "")
    except LayerwiseError as error:
        raise Mismatch(str(error).strip(": ."), key) from None
    if not unit.low <= figure <= unit.high:
        raise Mismatch(f'is {value!r}, which is out of range. A usual figure is "{unit.example}"', key)
    return figure


def require(fields: Mapping[str, Any], names: tuple[str, ...], *path: str) -> None:
    """For what a file need not give if its preset does."""
    for name in names:
        if name not in fields:
            raise Mismatch("is missing", *path, TYPED[name][0] if name in TYPED else name)


@contextlib.contextmanager
def explained(place: Callable[[tuple[Key, ...]], str]) -> Iterator[None]:
    """Turns a `Mismatch` into a refusal that starts with the field's `place`."""
    try:
        yield
    except Mismatch as error:
        field = ".".join(map(str, error.path)) or "the cluster"
        raise LayerwiseError(f"{place(error.path)}: {field} {error.problem}.") from None
