"""Types for pydantic whose refusals say which field is wrong, and what it must be."""

import difflib
from collections.abc import Collection
from typing import Annotated, Any, TypeVar

from pydantic import FailFast, Field, GetPydanticSchema, TypeAdapter, ValidationError
from pydantic_core import SchemaValidator, core_schema

T = TypeVar("T")
Key = str | int


class Mismatch(ValueError):
    """Raised inside a validator, `path` starts at the value being validated."""

    def __init__(self, problem: str, *path: Key) -> None:
        super().__init__(problem)
        self.problem, self.path = problem, path

    @property
    def field(self) -> str:
        steps = (f".{key}" if isinstance(key, str) and key.isidentifier() else f"[{key!r:.80}]" for key in self.path)
        return "".join(step[:80] for step in steps).removeprefix(".")


def validated(kind: TypeAdapter[Any] | SchemaValidator, data: object) -> Any:
    """Raises `Mismatch` for the first fault."""
    try:
        return kind.validate_python(data)
    except ValidationError as errors:
        error = errors.errors()[0]
    path, context = [key for key in error["loc"] if key not in _MARKERS], error.get("ctx", {})
    if isinstance(own := context.get("error"), Mismatch):
        raise Mismatch(own.problem, *path, *own.path)
    if error["type"] == "missing":
        raise Mismatch("is missing", *path)
    if error["type"] == "too_long":
        raise Mismatch(f"has {len(error['input']):,} entries, over the limit of {context['max_length']:,}", *path)
    what = _CONTAINERS.get(error["type"]) or error["msg"].removeprefix("Input should be ")
    raise Mismatch(f"must be {what}, not {error['input']!r:.40}", *path)


def _expecting(what: str, schema: core_schema.CoreSchema) -> core_schema.CoreSchema:
    return core_schema.custom_error_schema(schema, "expected", custom_error_message=what)


def described(what: str, schema: core_schema.CoreSchema) -> GetPydanticSchema:
    """One message for all the ways in which a value can miss `schema`."""
    return GetPydanticSchema(lambda *_: _expecting(what, schema))


def number(low: float, high: float) -> GetPydanticSchema:
    return described(f"a number from {low:g} to {high:g}", core_schema.float_schema(ge=low, le=high, strict=True))


def whole(low: int, high: int) -> GetPydanticSchema:
    return described(f"a whole number from {low:g} to {high:g}", core_schema.int_schema(ge=low, le=high, strict=True))


def one_of(*choices: str) -> GetPydanticSchema:
    return described(f"one of {', '.join(choices)}", core_schema.literal_schema(list(choices)))


def checked_as(kind: Any) -> GetPydanticSchema:
    """For a field whose static type is looser than what a file may hold."""
    return GetPydanticSchema(lambda _, handler: handler.generate_schema(kind))


def at_most(entries: int) -> Any:
    return Field(max_length=entries, fail_fast=True)


def suggestion(key: str, known: Collection[str]) -> str | None:
    return next(iter(difflib.get_close_matches(key[:80], known, 1)), None)


def refuse_unknown(data: T, known: Collection[str]) -> T:
    for key in data if isinstance(data, dict) else ():
        if key not in known:
            close = suggestion(str(key), known)
            raise Mismatch(f"is not known ({f'perhaps {close}' if close else 'known are ' + ', '.join(known)})", key)
    return data


Text = Annotated[str, described("text", core_schema.str_schema(strict=True))]
Flag = Annotated[bool, described("true or false", core_schema.bool_schema(strict=True))]
ByName = Annotated[dict[str, T], FailFast()]  # listing every fault of a large file would take gigabytes
Shape = Annotated[list[Annotated[int, whole(0, 2**63 - 1)]], at_most(64)]

_CONTAINERS = {"dict_type": "an object", "list_type": "a list", "tuple_type": "a list"}
_TAGS = {dict: "[object]", list: "[list]", str: "[text]"} | dict.fromkeys((int, float, object), "[other]")
_MARKERS = ("[key]", *_TAGS.values())  # pydantic puts these into a fault's path


def _tag(value: object) -> str:
    return _TAGS.get(type(value)) or next(tag for kind, tag in _TAGS.items() if isinstance(value, kind))


def plain(levels: int) -> SchemaValidator:
    """What JSON holds and UTF-8 can write, nested at most `levels` deep."""
    text = _expecting("valid Unicode text", core_schema.str_schema(min_length=0, strict=True))
    finite = core_schema.chain_schema(
        [core_schema.is_instance_schema(float), core_schema.float_schema(allow_inf_nan=False)]
    )
    other = core_schema.union_schema([core_schema.is_instance_schema(int | None), finite])
    leaves = {_TAGS[str]: text, _TAGS[object]: _expecting("text or a finite number", other)}
    too_deep = _expecting(f"nested no deeper than the limit of {levels} levels", core_schema.none_schema())
    containers = dict.fromkeys((_TAGS[dict], _TAGS[list]), too_deep)
    definitions: list[core_schema.CoreSchema] = []
    for level in range(levels + 1):
        definitions.append(core_schema.tagged_union_schema(leaves | containers, _tag, ref=str(level)))
        inner = core_schema.definition_reference_schema(str(level))
        containers = {
            _TAGS[dict]: core_schema.dict_schema(text, inner, fail_fast=True),
            _TAGS[list]: core_schema.list_schema(inner, fail_fast=True),
        }
    return SchemaValidator(core_schema.definitions_schema(inner, definitions))
