"""What `forward` does to the lists, dicts and dataclasses among its arguments, repeated on the caller's own."""

import dataclasses
from collections import UserDict
from dataclasses import dataclass
from typing import Any

from layerwise.errors import CaptureError

Entries = list[tuple[Any, Any]]


@dataclass
class Kept:
    """What stood at this place of this container before the call."""

    container: int
    index: int


@dataclass
class Edited:
    """A call's output, and the new entries of each container that it changed."""

    output: Any
    entries: dict[int, Entries]


def entries_of(item: Any) -> Entries:
    if isinstance(item, dict | UserDict):
        return list(item.items())
    if isinstance(item, list | tuple):
        return list(enumerate(item))
    if dataclasses.is_dataclass(item) and not isinstance(item, type):
        fields = {field.name: getattr(item, field.name) for field in dataclasses.fields(item)}
        return list(getattr(item, "__dict__", fields).items())
    return []


def snapshot(item: Any) -> list[tuple[Any, Entries]]:
    """Every container in `item`, outermost first, with its entries."""
    entries = entries_of(item)
    inner = [found for _, value in entries for found in snapshot(value)]
    return [(item, entries), *inner] if entries or isinstance(item, dict | UserDict | list) else []


def with_edits(output: Any, before: list[tuple[Any, Entries]]) -> Any:
    """`output` itself, unless a container has changed since the snapshot `before`."""
    kept = {id(v): Kept(number, i) for number, (_, entries) in enumerate(before) for i, (_, v) in enumerate(entries)}
    edits = {}
    for number, (container, old) in enumerate(before):
        new = entries_of(container)
        if [(key, id(value)) for key, value in new] != [(key, id(value)) for key, value in old]:
            if isinstance(container, dict) and dataclasses.is_dataclass(container):
                raise CaptureError(f"it changes a {type(container).__name__} among its arguments")
            edits[number] = [(key, kept.get(id(value), value) if is_object(value) else value) for key, value in new]
    return Edited(output, edits) if edits else output


def is_object(value: Any) -> bool:
    return not (value is None or isinstance(value, int | float | str))


def apply_edits(edited: Edited, arguments: Any) -> Any:
    """Changes the containers in `arguments`, and returns the call's output."""
    before = snapshot(arguments)
    for number, entries in edited.entries.items():
        container, old = before[number]
        new = [(key, before[v.container][1][v.index][1] if isinstance(v, Kept) else v) for key, v in entries]
        if isinstance(container, list):
            container[:] = [value for _, value in new]
        elif isinstance(container, dict | UserDict):
            container.clear()
            container.update(new)
        else:
            for name in dict(old).keys() - dict(new).keys():
                object.__delattr__(container, name)
            for name, value in new:
                object.__setattr__(container, name, value)
    return edited.output
