"""Places that hold Python state: checking them before a call, and undoing what a capture did to them."""

import itertools
import operator
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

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
    entry: tuple[dict[Any, Any], Hashable] | None = None  # if that is what `get` reads, which is quicker without it

    def __str__(self) -> str:
        return f"'{self.name}'" + f" (in module '{self.module}')" * bool(self.module)

    @property
    def changed(self) -> bool:
        now = self.get()
        return (
            bool(now != self.first) if self.measured else now is not self.first and summary(now) != summary(self.first)
        )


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
    """Whether some places still hold what they held when this was made. It runs no Python for most of them."""

    def __init__(self, places: Iterable[Place] = ()) -> None:
        guarded = [place for place in places if place.guarded]
        plain = [place for place in guarded if not (place.measured or place.views)]
        plain.sort(key=lambda place: place.entry is None)
        self._tables, self._keys = ([place.entry[part] for place in plain if place.entry] for part in range(2))
        self._getters = [place.get for place in plain if place.entry is None]
        self._sized = [(place, view) for place in guarded for view in place.views[:1]]
        self._containers = [view for _, view in self._sized]
        self._lengths = list(map(len, self._containers))
        filled = [(place, view) for place in guarded for view in place.views if view]
        self._views = [view for _, view in filled]
        self._owners = [*plain, *(place for place, view in filled for _ in view)]
        self._items = list(self._now())
        self._measured = [(place, place.get()) for place in guarded if place.measured]

    def _now(self) -> Iterator[Any]:
        entries = map(dict.get, self._tables, self._keys, itertools.repeat(ABSENT))  # type: ignore[arg-type]
        return itertools.chain(entries, map(operator.call, self._getters), *self._views)

    def hold(self) -> bool:
        return next(self.differences(), None) is None

    def differences(self) -> Iterator[tuple[Place, Hashable]]:
        """Each place that has changed, with a summary of what it holds now."""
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
