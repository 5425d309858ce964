"""Places that hold Python state: checking them before a call, and undoing what a capture did to them."""

import itertools
import operator
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from types import CodeType
from typing import Any

import numpy as np
import torch

from layerwise import _torch

ABSENT: Any = object()
ATOMS = frozenset({
    type(None), bool, int, float, complex, str, bytes, range, type(...), torch.dtype, torch.device, torch.layout,
    torch.memory_format, torch.Size,
})  # fmt: skip


@dataclass(eq=False)
class Place:
    """A variable, an attribute, the items of a container, or something measured, such as an array's bytes."""

    name: str
    module: str  # the path of the module that was running when it was first read
    get: Callable[[], Any]
    put: Callable[[Any], object] | None = None
    measured: bool = False  # `get` makes a new value each time, which `==` compares exactly
    views: Sequence[Any] = ()  # of a container: live, sized and iterable
    guarded: bool = True  # or else it matters only if the call changes it
    first: Any = None
    table: dict[Any, Any] | None = None  # a dict that must change for the place to
    code: CodeType | None = None  # that first read it

    def __str__(self) -> str:
        return f"'{self.name}'" + f" (in module '{self.module}')" * bool(self.module)

    @property
    def changed(self) -> bool:
        return self.differs_from(self.first)

    def differs_from(self, then: Any) -> bool:
        now = self.get()
        return bool(now != then) if self.measured else now is not then and summary(now) != summary(then)


def summary(item: Any) -> Hashable:
    """Equal for values that no code can tell apart. Objects count by identity, so someone must keep them alive."""
    kind: Any = type(item)
    if kind in (float, complex):
        return kind, repr(item)  # 0.0 equals -0.0, and NaN does not equal itself
    if kind in ATOMS:
        return kind, item
    if kind is tuple:
        return tuple(map(summary, item))
    return (kind, item.tobytes()) if issubclass(kind, np.number | np.bool_) else id(item)


def undo(places: Iterable[Place]) -> None:
    for place in places:
        if place.put is not None and place.changed:
            place.put(place.first)


class Guards:
    """Whether some places still hold what they held when this was made.

    Most lie in dicts, such as a module's attributes, and are looked at only once that dict's version has moved.
    """

    def __init__(self, places: Iterable[Place] = ()) -> None:
        by_table: dict[int, list[Place]] = {}
        others: list[Place] = []
        for place in (place for place in places if place.guarded):
            is_versioned = _torch.DICTS_HAVE_VERSIONS and place.table
            (by_table.setdefault(id(place.table), []) if is_versioned else others).append(place)
        self._tables: list[Any] = [group[0].table for group in by_table.values()]
        self._versions = list(map(_torch.dict_version, self._tables))
        self._by_table, self._others = list(map(Snapshot, by_table.values())), Snapshot(others)

    def hold(self) -> bool:
        return next(self.differences(), None) is None

    def differences(self) -> Iterator[tuple[Place, Hashable]]:
        """Each place that has changed, with a summary of what it holds now."""
        if (versions := list(map(_torch.dict_version, self._tables))) != self._versions:
            for index in itertools.compress(itertools.count(), map(operator.ne, versions, self._versions)):
                yield from (found := list(self._by_table[index].differences()))
                if not found and self._tables[index]:  # filling an empty dict from another may move no version
                    self._versions[index] = versions[index]
        yield from self._others.differences()


class Snapshot:
    """What some places hold. Comparing runs no Python for those that hold the same object."""

    def __init__(self, places: Sequence[Place]) -> None:
        plain = [place for place in places if not (place.measured or place.views)]
        self._getters = [place.get for place in plain]
        self._sized = [(place, view) for place in places for view in place.views[:1]]
        self._containers = [view for _, view in self._sized]
        self._lengths = list(map(len, self._containers))
        filled = [(place, view) for place in places for view in place.views if view]
        self._views = [view for _, view in filled]
        self._owners = [*plain, *(place for place, view in filled for _ in view)]
        self._items = list(self._now())
        self._measured = [(place, place.get()) for place in places if place.measured]

    def _now(self) -> Iterator[Any]:
        return itertools.chain(map(operator.call, self._getters), *self._views)

    def differences(self) -> Iterator[tuple[Place, Hashable]]:
        lengths = list(map(len, self._containers))
        if lengths != self._lengths:
            for (place, view), length, then in zip(self._sized, lengths, self._lengths, strict=True):
                if length != then:
                    yield place, tuple(map(summary, view))
            return
        if any(map(operator.is_not, self._now(), self._items)):
            now = list(self._now())
            for index in itertools.compress(itertools.count(), map(operator.is_not, now, self._items)):
                if (brief := summary(now[index])) != summary(self._items[index]):
                    yield self._owners[index], brief
                else:
                    self._items[index] = now[index]
        for place, then in self._measured:
            if (value := place.get()) != then:
                yield place, hash(value)
