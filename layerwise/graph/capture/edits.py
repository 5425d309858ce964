"""What `forward` does to the containers and objects among its arguments, repeated on the caller's own."""

import dataclasses
from collections import UserDict
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from layerwise import _torch
from layerwise.errors import CaptureError
from layerwise.graph import trees
from layerwise.graph.capture.guards.reach import Reach
from layerwise.graph.capture.returned import Dismantler

Entries = list[tuple[Any, Any]]
Contents = list[tuple[Any, Entries]]


@dataclass
class Kept:
    """What stood at this place of this container before the call."""

    container: int
    index: int


@dataclass
class Edited:
    """A call's output and the new entries of each container that it changed, to be built with the caller's objects."""

    skeleton: Hashable
    tensors: list[Tensor]


def entries_of(item: Any) -> Entries:
    if isinstance(item, dict | UserDict):
        return list(item.items())
    if isinstance(item, list | tuple):
        return list(enumerate(item))
    if dataclasses.is_dataclass(item) and not isinstance(item, type):
        fields = {field.name: getattr(item, field.name) for field in dataclasses.fields(item)}
        return list(getattr(item, "__dict__", fields).items())
    return list(vars(item).items()) if trees.is_simple(type(item)) else []


def snapshot(item: Any) -> Contents:
    """Every container in `item`, outermost first, with its entries."""
    entries = entries_of(item)
    inner = [found for _, value in entries for found in snapshot(value)]
    can_fill = isinstance(item, dict | UserDict | list) or trees.is_simple(type(item))
    return [(item, entries), *inner] if entries or can_fill else []


def objects_in(contents: Contents) -> list[Any]:
    return [item for item, _ in contents if trees.is_simple(type(item))]


def dismantle(output: Any, before: Contents, reach: Reach) -> tuple[Hashable, list[Tensor]]:
    """The skeleton and tensors of a call's output, and of all that it changed since the snapshot `before`."""
    objects, changes = objects_in(before), changes_since(before)
    kinds = set(map(type, objects))
    for item, name in reach.lasting.values() if kinds else ():
        if type(item) in kinds:  # it got a copy, so it could not tell whether the two are one
            raise CaptureError(f"it takes a {type(item).__name__}, which may be the one that it has as '{name}'")
    dismantler = Dismantler(reach.lasting, objects)
    skeleton = ("deferred", Edited, dismantler((output, changes))) if objects or changes else dismantler(output)
    return skeleton, dismantler.tensors


def changes_since(before: Contents) -> dict[int, Entries]:
    kept = {id(v): Kept(number, i) for number, (_, entries) in enumerate(before) for i, (_, v) in enumerate(entries)}
    edits = {}
    for number, (container, old) in enumerate(before):
        new = entries_of(container)
        if [(key, id(value)) for key, value in new] != [(key, id(value)) for key, value in old]:
            if isinstance(container, dict) and dataclasses.is_dataclass(container):
                raise CaptureError(f"it changes a {type(container).__name__} among its arguments")
            edits[number] = [(key, kept.get(id(value), value) if is_object(value) else value) for key, value in new]
    return edits


def is_object(value: Any) -> bool:
    return not (value is None or isinstance(value, (int, float, str, *_torch.SYMBOLIC)))


def apply_edits(edited: Edited, arguments: Any) -> Any:
    """Changes the containers in `arguments`, and returns the call's output."""
    before = snapshot(arguments)
    output, changes = trees.unflatten(edited.skeleton, iter(edited.tensors), objects_in(before))
    for number, entries in changes.items():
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
    return output
