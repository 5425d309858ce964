"""Schedules a tape on streams, and writes out the waits and frees that order and memory need."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from layerwise.runtime.cuda.critical_path import Activity, Schedule, schedule
from layerwise.runtime.cuda.tape import Buffer, Kernel, TapedPhase, View, dependencies

MAIN = "urgent 0"  # the stream that is captured
MEMORY_SLACK = 0.05  # several streams may raise the peak by this share


class Rates(NamedTuple):
    """What the scheduler knows of the GPU. The cost model gives it."""

    flops_per_second: float  # a kernel that reaches either rate has the GPU to itself
    bytes_per_second: float
    ramp_seconds: float  # of the GPU's time, what a kernel leaves unused while it starts and drains
    least_fill: float
    crossing_seconds: float  # by which an edge between streams delays its kernel

    def fill(self, seconds: float, busy_seconds: float = 0) -> float:
        """The share of the GPU that a kernel keeps busy, if its traffic or arithmetic alone takes `busy_seconds`."""
        shares = self.least_fill, busy_seconds / max(seconds, 1e-9), seconds / (seconds + self.ramp_seconds)
        return min(1.0, max(shares))


@dataclass
class ReadyPass:
    """A phase, ready to launch."""

    kernels: list[Kernel]
    after: list[set[int]]
    kept: set[Buffer]
    schedule: Schedule
    slack_bytes: float  # how much memory may wait for another stream before its own stream waits instead


def own_buffers(views: list[View]) -> list[Buffer]:
    return list(dict.fromkeys(view.buffer for view in views if view.buffer.storage is None))


def seconds_and_fill(kernel: Kernel, rates: Rates) -> tuple[float, float]:
    """The kernel's time alone, and the share of the GPU's bandwidth or arithmetic that it keeps busy."""
    moved = sum(min(math.prod(v.shape) * v.dtype.itemsize, v.buffer.size_bytes) for v in kernel.views)
    busy = max(moved / rates.bytes_per_second, kernel.flops / rates.flops_per_second)
    # A pause of the host can outlast the whole step, so an estimate serves where the timing may hold one.
    seconds = max(kernel.seconds - kernel.late_seconds, min(kernel.seconds, busy + rates.ramp_seconds))
    return seconds, rates.fill(seconds, busy)


class Timetable:
    """A tape's dependencies, from which a schedule for any stream count follows."""

    def __init__(self, tape: list[TapedPhase], rates: Rates) -> None:
        self.tape, self.crossing_seconds = tape, rates.crossing_seconds
        self.touched = [own_buffers([*(v for k in own.kernels for v in k.views), *own.gives.values()]) for own in tape]
        self.buffers = list(dict.fromkeys(buffer for own in self.touched for buffer in own))
        self.number = {buffer: index for index, buffer in enumerate(self.buffers)}
        self.jobs = [
            [self._job(kernel, after, rates) for kernel, after in zip(kernels, dependencies(kernels), strict=True)]
            for kernels, _, _ in tape
        ]
        self.serial_bytes = max(phase.schedule.peak_bytes for phase in self._schedule(1, math.inf))
        self._scheduled: dict[int, list[ReadyPass]] = {}

    def _job(self, kernel: Kernel, after: set[int], rates: Rates) -> Activity:
        buffers = [self.number[buffer] for buffer in own_buffers(kernel.views)]
        seconds, fill = seconds_and_fill(kernel, rates)
        return Activity(seconds, fill, after, buffers, kernel.lane, kernel.is_matmul, kernel.name == "fence")

    def phases(self, streams: int) -> list[ReadyPass]:
        if streams not in self._scheduled:
            self._scheduled[streams] = self._schedule(streams, self.serial_bytes * (1 + MEMORY_SLACK))
        return self._scheduled[streams]

    def _schedule(self, streams: int, limit_bytes: float) -> list[ReadyPass]:
        sizes, phases, held = [buffer.size_bytes for buffer in self.buffers], [], set[Buffer]()
        for index, (phase, jobs) in enumerate(zip(self.tape, self.jobs, strict=True)):
            saved = held.union(self.touched[index]).intersection(b for own in self.touched[index + 1 :] for b in own)
            kept = saved.union(own_buffers(list(phase.gives.values())))
            numbers = ({self.number[buffer] for buffer in buffers} for buffers in (held, kept))
            planned = schedule(jobs, streams, sizes, next(numbers), next(numbers), limit_bytes, self.crossing_seconds)
            slack_bytes = 0 if streams == 1 else MEMORY_SLACK * planned.peak_bytes / streams
            phases.append(ReadyPass(phase.kernels, [job.after for job in jobs], kept, planned, slack_bytes))
            held = saved
        return phases


class Wait(NamedTuple):
    stream: str
    kernel: Kernel


class Follow(NamedTuple):
    """`stream` waits for all that `other` has been given so far."""

    stream: str
    other: str


class Free(NamedTuple):
    buffer: Buffer


class Run(NamedTuple):
    stream: str
    kernel: Kernel
    fresh: list[Buffer]  # the buffers that start to exist
    owner: str  # the stream whose memory they take


Action = Wait | Follow | Free | Run


def launch_order(phase: ReadyPass) -> list[int]:
    """The schedule's, but no collective comes after its turn on the tape: it follows all that was launched before."""
    places, latest = {index: place for place, index in enumerate(phase.schedule.order)}, -1
    for index, kernel in enumerate(phase.kernels):
        if kernel.lane == "link":
            places[index] = min(places[index], latest)
        latest = max(latest, places[index])
    return sorted(places, key=lambda index: (places[index], index))


class Scriptwriter:
    """Each stream has memory of its own, which it may use again at once. So a buffer is freed only when its
    owner is known to be behind all of its users, and every other user goes behind whoever allocated it.
    """

    def __init__(self, phase: ReadyPass, owners: dict[Buffer, str]) -> None:
        """`owners` holds the buffers that exist, and is kept up to date."""
        self.phase, self.plan, self.owners = phase, phase.schedule, owners
        self.actions: list[Action] = []
        self.position = {index: place for place, index in enumerate(launch_order(phase))}
        self.names = list(dict.fromkeys((MAIN, *self.plan.streams.values())))
        # For each stream, the last position of every stream that it is known to be behind.
        self.clocks = {name: dict.fromkeys(self.names, -1) for name in self.names}
        self.stamps: dict[int, dict[str, int]] = {}
        self.dead: dict[str, list[Buffer]] = {}
        self.users: dict[Buffer, list[int]] = {}
        for index in self.position:
            for buffer in own_buffers(phase.kernels[index].views):
                self.users.setdefault(buffer, []).append(index)

    def write(self) -> list[Action]:
        phase, plan = self.phase, self.plan
        self._free([buffer for buffer in self.owners if buffer not in self.users and buffer not in phase.kept])
        self.actions += [Follow(name, MAIN) for name in self.names[1:]]
        allocators: dict[Buffer, int] = {}
        for index in self.position:
            kernel, name = phase.kernels[index], plan.streams[index]
            buffers = own_buffers(kernel.views)
            fresh = [buffer for buffer in buffers if buffer not in self.owners]
            # What is not urgent can wait for the main stream, and so share its memory. A library cannot.
            owner = MAIN if kernel.lane or (name.startswith("leisurely") and not any(kernel.made)) else name
            self._wait(name, [*phase.after[index], *(allocators[b] for b in buffers if b in allocators)])
            if fresh:
                is_on_time = owner == name or kernel.lane not in (None, "link")
                self._reclaim(owner, plan.starts[index] if is_on_time else -1)
            if fresh and owner != name:
                self.actions.append(Follow(name, owner))
                self._merge(name, self.clocks[owner])
            self.actions.append(Run(name, kernel, fresh, owner))
            self.stamps[index] = self.clocks[name] = {**self.clocks[name], name: self.position[index]}
            self.owners.update(dict.fromkeys(fresh, owner))
            allocators.update(dict.fromkeys(fresh, index))
            for buffer in buffers:
                if self.users[buffer][-1] == index and buffer not in phase.kept:
                    self.dead.setdefault(self.owners[buffer], []).append(buffer)
        self.actions += [Follow(MAIN, name) for name in self.names[1:]]
        self._free([buffer for buffer in self.owners if buffer not in phase.kept])
        return self.actions

    def _is_behind(self, name: str, indices: list[int]) -> bool:
        return all(self.clocks[name][self.plan.streams[index]] >= self.position[index] for index in indices)

    def _merge(self, name: str, clock: dict[str, int]) -> None:
        self.clocks[name] = {other: max(clock[other], own) for other, own in self.clocks[name].items()}

    def _wait(self, name: str, indices: list[int]) -> None:
        for index in sorted(indices, key=self.position.__getitem__, reverse=True):
            if not self._is_behind(name, [index]):
                self.actions.append(Wait(name, self.phase.kernels[index]))
                self._merge(name, self.stamps[index])

    def _reclaim(self, name: str, now: float) -> None:
        """Waits for users that should be done by `now`, if enough memory depends on it.

        A collective's time is up to other ranks, so the plan holds what it sends until its result is read.
        """
        dead, users, kernels = self.dead.get(name, []), self.users, self.phase.kernels
        done = [b for b in dead if all(self.plan.stops[u] <= now and kernels[u].lane != "link" for u in users[b])]
        if sum(b.size_bytes for b in done if not self._is_behind(name, users[b])) > self.phase.slack_bytes:
            self._wait(name, [user for buffer in done for user in users[buffer]])
        self._free([buffer for buffer in dead if self._is_behind(name, users[buffer])])
        self.dead[name] = [buffer for buffer in dead if buffer in self.owners]

    def _free(self, buffers: list[Buffer]) -> None:
        for buffer in buffers:
            self.actions.append(Free(buffer))
            del self.owners[buffer]


def scripts(phases: list[ReadyPass]) -> list[list[Action]]:
    owners: dict[Buffer, str] = {}
    return [Scriptwriter(phase, owners).write() for phase in phases]
