"""Places kernels on streams by their critical path (TurboDL). It sees only numbers.

The GPU is modelled as capacity 1, shared by the kernels that run at once. A kernel that fills a share
f alone runs at min(1, what is left / f) of its speed, and urgent streams are served first. So with
work W = Σ f·t and critical path C, s streams take about max(W, C, Σ t / s).

So streams stop paying at s = Σ t / max(W, C), and only small kernels on parallel branches gain much. A kernel is never
sliced, which would only make smaller kernels and more launches.
"""

import heapq
from collections.abc import Sequence
from dataclasses import dataclass, field

LEISURE = 0.3  # a kernel is not urgent if the path from it is shorter than this share of what is left to do
LOOKAHEAD = 1000  # jobs; without a limit, a very deep model takes time quadratic in its depth


@dataclass
class Activity:
    seconds: float
    fill: float
    after: set[int]
    buffers: Sequence[int] = ()  # those that it touches, of the ones that the run allocates
    lane: str | None = None  # a stream of its own, such as the collectives'
    matmul: bool = False  # its library keeps a workspace for each stream, so it is held to two of them
    fence: bool = False


@dataclass
class Schedule:
    order: list[int] = field(default_factory=list)
    streams: dict[int, str] = field(default_factory=dict)
    starts: dict[int, float] = field(default_factory=dict)
    stops: dict[int, float] = field(default_factory=dict)
    seconds: float = 0
    peak_bytes: int = 0


def stream_names(count: int) -> tuple[list[str], list[str]]:
    """The urgent streams, and the others."""
    leisurely = min(count - 1, (count + 1) // 2)
    return [f"urgent {i}" for i in range(count - leisurely)], [f"leisurely {i}" for i in range(leisurely)]


def path_lengths(jobs: Sequence[Activity]) -> tuple[list[float], list[float]]:
    """The longest path that ends just before each job, and the longest that starts with it."""
    before, onward = [0.0] * len(jobs), [job.seconds for job in jobs]
    for index, job in enumerate(jobs):
        before[index] = max((before[other] + jobs[other].seconds for other in job.after), default=0)
    for index in reversed(range(len(jobs))):
        for other in jobs[index].after:
            onward[other] = max(onward[other], jobs[other].seconds + onward[index])
    return before, onward


def schedule(
    jobs: Sequence[Activity],
    count: int,
    sizes: Sequence[int],
    held: set[int],
    kept: set[int],
    limit_bytes: float,
    crossing_seconds: float = 0,
) -> Schedule:
    """Buffers in `held` exist at the start, and those in `kept` must at the end.

    A job runs ahead of its turn only while memory stays under `limit_bytes`. With one stream none does.
    """
    before, onward = path_lengths(jobs)
    critical = max(onward, default=0)
    urgent, leisurely = stream_names(count)
    followers: list[list[int]] = [[] for _ in jobs]
    users = [0] * len(sizes)
    for index, job in enumerate(jobs):
        for other in job.after:
            followers[other].append(index)
        for buffer in job.buffers:
            users[buffer] += 1
    waiting = [len(job.after) for job in jobs]
    distant = [index for index, number in enumerate(waiting) if number == 0]  # a heap: ready, but not yet looked at
    ready: set[int] = set()
    lookahead = LOOKAHEAD if count > 1 or any(job.lane for job in jobs) else 1
    unstarted = [index for index, job in enumerate(jobs) if job.lane is None or job.lane == "from host"]
    fences = [index for index, job in enumerate(jobs) if job.fence]
    live, result = set(held), Schedule()
    live_bytes = result.peak_bytes = sum(sizes[buffer] for buffer in live)
    running: dict[str, tuple[int, float]] = {}  # each busy stream's job, and its seconds left at full speed
    last: dict[str, int] = {}

    def free_stream(index: int) -> str | None:
        job = jobs[index]
        relaxed = leisurely and onward[index] < LEISURE * (critical - before[index])
        names = [job.lane] if job.lane else leisurely if relaxed else urgent
        idle = [name for name in names[: 1 if job.matmul else None] if name not in running]
        # Behind a job that it needs anyway, or else where it is least likely to be held up.
        return min(
            idle,
            key=lambda n: (
                last.get(n) not in job.after,
                result.stops.get(last.get(n, -1), 0) * (-1 if last.get(n) in job.after else 1),
            ),
            default=None,
        )

    while distant or ready or running:
        while distant and (not unstarted or distant[0] < unstarted[0] + lookahead):
            ready.add(heapq.heappop(distant))
        for index in sorted(ready, key=lambda i: (-onward[i], i)):
            job = jobs[index]
            new = [buffer for buffer in job.buffers if buffer not in live]
            new_bytes = sum(sizes[buffer] for buffer in new)
            if unstarted and index > unstarted[0]:
                strict = job.lane == "from host" or (count == 1 and job.lane is None) or job.fence
                if strict or (fences and index > fences[0]) or (new_bytes and live_bytes + new_bytes > limit_bytes):
                    continue
            elif not job.lane and live_bytes + new_bytes > limit_bytes and any(s in running for s in leisurely):
                continue  # what those hold is freed first
            if (stream := free_stream(index)) is None:
                continue
            crossing = any(result.streams[other] != stream for other in job.after)
            running[stream], last[stream] = (index, job.seconds + crossing_seconds * crossing), index
            ready.remove(index)
            result.order.append(index)
            result.streams[index], result.starts[index] = stream, result.seconds
            for line in (unstarted, fences):
                while line and line[0] in result.starts:
                    heapq.heappop(line)
            live.update(new)
            live_bytes += new_bytes
            result.peak_bytes = max(result.peak_bytes, live_bytes)
        speeds = share_capacity({stream: jobs[index] for stream, (index, _) in running.items()})
        step = min((left / speeds[stream] for stream, (_, left) in running.items()), default=0)
        result.seconds += step
        for stream, (index, left) in list(running.items()):
            running[stream] = index, left - step * speeds[stream]
            if running[stream][1] <= 1e-12:
                del running[stream]
                result.stops[index] = result.seconds
                for buffer in jobs[index].buffers:
                    users[buffer] -= 1
                    live_bytes -= sizes[buffer] if users[buffer] == 0 and buffer not in kept else 0
                for follower in followers[index]:
                    waiting[follower] -= 1
                    if waiting[follower] == 0:
                        heapq.heappush(distant, follower)
    return result


def share_capacity(running: dict[str, Activity]) -> dict[str, float]:
    """Priority only decides whose next blocks start, so a leisurely kernel is slowed and never stopped."""
    speeds = dict.fromkeys(running, 1.0)
    weights = {stream: 3.0 if stream.startswith("urgent") else 1.0 for stream, job in running.items() if not job.lane}
    left = 1.0
    for stream in sorted(weights, key=lambda name: running[name].fill / weights[name]):
        taken = min(running[stream].fill, left * weights[stream] / sum(weights.values()))
        speeds[stream], left = taken / running[stream].fill, left - taken
        del weights[stream]
    return speeds
