"""Plays tasks on their lanes. It sees only numbers."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

SETTLING_ROUNDS = 4


class Timed(NamedTuple):
    position: int
    lane: str
    seconds: float
    after: Sequence[int]  # the tasks on other lanes than the compute's that it waits for
    lost_seconds: float = 0  # what it costs the compute to start it


class Timeline:
    def __init__(self, tasks: Sequence[Timed], start_seconds: float) -> None:
        self.tasks, self.waiting_seconds = tasks, 0.0
        self.free = defaultdict(float, compute=start_seconds)  # when each lane is
        self.starts, self.stops = [0.0] * len(tasks), [0.0] * len(tasks)

    def play(self, tasks: Iterable[Timed]) -> None:
        free, starts, stops = self.free, self.starts, self.stops
        for position, lane, seconds, after, lost_seconds in tasks:
            now = free["compute"]
            start = max(now, free[lane], *[stops[other] for other in after])
            if lane == "compute":
                self.waiting_seconds += start - now
            starts[position] = start
            stops[position] = free[lane] = start + seconds
            free["compute"] += lost_seconds

    def repeat(self, start: int, stop: int, count: int, link_seconds: float) -> None:
        """Plays a stretch again. What it waited for in the stretch before, it now waits for in its own last round.

        The link takes `link_seconds` more in each round.
        """
        if not count:
            return
        length, tasks = stop - start, self.tasks

        def shifted(other: int) -> int:
            twins = start - length <= other < start and tasks[other + length].lane == tasks[other].lane
            return other + length * twins

        stretch = [t._replace(after=[*map(shifted, t.after)]) for t in tasks[start:stop] if t.seconds or t.after]
        played = min(count, SETTLING_ROUNDS)
        for _ in range(played):
            free, stops, waiting = dict(self.free), self.stops[start:stop], self.waiting_seconds
            self.play(stretch)
            if link_seconds:
                self.free["link"] = max(self.free["link"], free["compute"]) + link_seconds
        if left := count - played:  # each further round moves everything on by as much as the last
            self.free.update({lane: now + left * (now - free.get(lane, 0)) for lane, now in self.free.items()})
            self.stops[start:stop] = [b + left * (b - a) for a, b in zip(stops, self.stops[start:stop], strict=True)]
            self.waiting_seconds += left * (self.waiting_seconds - waiting)

    def pause(self, until: Iterable[float], seconds: float) -> tuple[float, float]:
        """The compute waits, and then works for the caller. Returns the start and stop of that work."""
        start = max([self.free["compute"], *until])
        self.waiting_seconds += start - self.free["compute"]
        self.free["compute"] = start + seconds
        return start, start + seconds
