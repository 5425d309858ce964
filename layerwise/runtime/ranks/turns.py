"""Keeps the ranks' collectives in one order while eager code, which may branch on each rank's own data, drives them.

Before each piece of collective work a rank asks for its turn, on the host. If the ranks want different things, the
lowest request goes first, and a rank that did not ask for it serves it. So does one that waits in `World.agree`, as at
the end of its pass. A rank serves only within a pass, since outside one its weights may be a step ahead.

    rank 0   gather 3 ── gather 4 ───────────── part 7 ── end
    rank 1   gather 3 ── (wants part 7; serves) part 7 ── end
"""

import contextlib
import enum
import weakref
from collections.abc import Hashable, Iterator
from typing import Any, Protocol

from layerwise._torch import patches
from layerwise.runtime.ranks.agreement import ASKING, World


class Want(enum.IntEnum):
    """In the order in which they are served. A backward comes last, since a rank may be on its way to the same one."""

    GATHER = 0
    REDUCE = 1
    CALL = 2
    REPEAT = 3  # of a call, by `checkpoint`
    BACKWARD = 4


class Attendant(Protocol):
    @property
    def may_be_open(self) -> bool:
        """False once an error has cut its backward short, which leaves no chance to close it."""

    def serve(self, want: Want, order: int) -> None:
        """Takes part in what other ranks have asked for."""


class Turns:
    def __init__(self, world: World) -> None:
        self._world = weakref.ref(world)
        self.servers: weakref.WeakValueDictionary[int, Attendant] = weakref.WeakValueDictionary()  # one for each model
        self._passes: set[Hashable] = set()
        self.in_step = 0  # all ranks are in one piece of work

    @property
    def world(self) -> World:
        world = self._world()
        assert world is not None
        return world

    def open(self, key: Hashable) -> None:
        patches.before_collectives(before_collective)
        self._passes.add(key)
        self.world.serve = self._serve

    def close(self, key: Hashable) -> None:
        self._passes.discard(key)
        self.world.serve = self._serve if self._passes else None

    def ask(self, want: Want, order: int, owner: int, values: tuple[int, ...] = ()) -> list[tuple[int, ...]] | None:
        """Serves others until it is this request's turn. Gives every rank's `values`, if all have asked for it."""
        request = int(want), order, owner
        rows = self.world.agree(ASKING, (*request, *values))
        return [row[3:] for row in rows] if all(row[:3] == request for row in rows) else None

    def meet(self, what: str) -> None:
        """Before collectives that every rank comes to without asking."""
        if not self.in_step and any(own.may_be_open for key, own in self.servers.items() if key in self._passes):
            self.world.agree(what)

    @contextlib.contextmanager
    def together(self) -> Iterator[None]:
        self.in_step += 1
        try:
            yield
        finally:
            self.in_step -= 1

    def _serve(self, request: tuple[int, ...]) -> None:
        want, order, owner = request
        self.servers[owner].serve(Want(want), order)


_turns: "weakref.WeakKeyDictionary[World, Turns]" = weakref.WeakKeyDictionary()


def turns_of(world: World) -> Turns:
    return _turns.get(world) or _turns.setdefault(world, Turns(world))


def before_collective(group: Any) -> None:
    """A rank that waited in the model's own collective could not serve one that is still on a longer branch."""
    for world, turns in list(_turns.items()):
        if world.serve is not None and group.size() == world.size:
            turns.meet("a collective of the model's own")
