"""Plays a rank's program through: compute in order, with collectives and host copies beside it.

A task starts when its lane is free and its inputs have arrived, so a transfer costs time only where the compute waits
for it. That holds for the baselines too. One rank, with the largest shard of each layer, stands for all.
"""

import itertools
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from layerwise._torch import OWN_SEGMENT_BYTES, SHARED_SEGMENT_BYTES
from layerwise.cost_model.cluster import Cluster
from layerwise.cost_model.simulate import constants
from layerwise.cost_model.simulate.compute import ComputeModel
from layerwise.cost_model.simulate.heads import head_bytes
from layerwise.cost_model.simulate.lifetimes import Lifetimes, workspace_bytes
from layerwise.cost_model.simulate.links import LinkModel, mask_of
from layerwise.cost_model.simulate.repeats import Repeats
from layerwise.cost_model.simulate.stragglers import slowest_pace
from layerwise.cost_model.simulate.timeline import Timed, Timeline
from layerwise.cost_model.simulate.timing import Timing, is_view
from layerwise.graph.ir import Value
from layerwise.graph.outputs import behind_a_loss
from layerwise.mesh import Mesh
from layerwise.program.handing import handed_stores
from layerwise.program.memory.on_host import CHUNK_BYTES, STAGED_CHUNKS, chosen_for_host
from layerwise.program.tasks import (
    Backward,
    Collective,
    Compute,
    Mean,
    Offload,
    Prefetch,
    Program,
    Slot,
    Store,
    Task,
)
from layerwise.runtime.cuda.arenas import PAGE_BYTES
from layerwise.runtime.cuda.critical_path import Activity, schedule
from layerwise.runtime.cuda.streams import Rates
from layerwise.runtime.execute.gradients import padded_bytes


class Optimizer(NamedTuple):
    """In copies of the parameters."""

    state: int
    scratch: int  # during the step
    fused_traffic: int  # under `train_step`, and as assumed on any GPU. AdamW's has 3 more, for clipping.
    plain_traffic: int


class OptimizerBytes(NamedTuple):
    on_device: int  # throughout the step
    on_host: int = 0
    spare: int = 0  # the part on the device that a fused optimizer does not take


OPTIMIZERS = {"sgd": Optimizer(0, 0, 3, 3), "momentum": Optimizer(1, 0, 5, 8), "adamw": Optimizer(2, 1, 10, 20)}
LOSS_COPIES = 4  # of the outputs: the user's, two that a softmax loss makes, and the gradient
UNREAD_COPIES = 2  # of one that the model has made a loss of itself: the user's, and that of the step before
WINDOW = 300  # jobs
LANES = {Collective: "link", Mean: "link", Offload: "to host", Prefetch: "from host"}


class Event(NamedTuple):
    task: Task | str  # or the name of the caller's own work: the loss or the optimizer
    lane: str
    start: float
    stop: float

    @property
    def name(self) -> str:
        return self.task if isinstance(self.task, str) else self.task.name


@dataclass
class Forecast:
    step_seconds: float
    peak_bytes: int
    bytes_sent: int  # by all ranks
    network_bytes: int = 0  # the part that crosses between nodes
    host_bytes: int = 0
    waiting_seconds: float = 0  # in which the compute waits for a link
    fixed_bytes: int = 0  # alive throughout the step
    python_seconds: float = 0  # what the host needs to launch a step; a GPU that is faster waits for it
    events: list[Event] = field(default_factory=list)
    memory: NDArray[np.int64] = field(default_factory=lambda: np.zeros(0, np.int64))  # during each task
    spare_bytes: int = 0  # of the fixed bytes: what only some loops take. A budget allows for it.

    def as_expected(self) -> "Forecast":
        """Without the spare bytes."""
        return replace(self.holding(-self.spare_bytes), spare_bytes=0)

    def holding(self, size_bytes: int) -> "Forecast":
        """With so many bytes more throughout the step."""
        more = {name: getattr(self, name) + size_bytes for name in ("peak_bytes", "fixed_bytes", "memory")}
        return replace(self, **more)


def lane_of(task: Task) -> str:
    return LANES.get(type(task), "compute")


class Simulator:
    def __init__(self, timing: Timing, optimizer: str, accumulate: int | None = None) -> None:
        """With `accumulate`, the step is `train_step`'s."""
        self.accumulate = accumulate or 1
        self.timing, self.optimizer, self.cluster = timing, OPTIMIZERS[optimizer], timing.links.cluster
        self.moments = self.optimizer.state
        self.fuses_update = bool(accumulate) or self.cluster.device.kind == "cuda"
        if self.cluster.device.kind == "cuda":  # the graphs keep their memory while the optimizer steps
            self.optimizer = self.optimizer._replace(state=self.optimizer.state + self.optimizer.scratch, scratch=0)
        self.streams_share = 0.0  # of the peak, what those streams add
        self.stream_gain = 1.0  # the compute's time on several streams, over that on one
        self.straggling = slowest_pace(self.cluster)

    @cached_property
    def rates(self) -> Rates:
        device, reached = self.cluster.device, constants.ROOFLINE_REACHED
        full = reached * device.flops_per_second(torch.bfloat16), reached * device.memory_bytes_per_second
        return Rates(*full, constants.RAMP_SECONDS, constants.LEAST_FILL, constants.CROSSING_SECONDS)

    def trained_bytes(self, program: Program) -> int:
        return sum(sizes_of(program, (value for value in program.gradients if value.kind == "parameter")))

    def resident_gradient_bytes(self, program: Program) -> int:
        return self.trained_bytes(program) - sum(task.writes[0].size_bytes for task in handed_stores(program))

    def optimizer_bytes(self, program: Program) -> OptimizerBytes:
        trained = (value for value in program.gradients if value.kind == "parameter")
        sizes = sizes_of(program, trained)
        if program.source.hands_over and not program.state_on_host:  # its update needs no scratch
            return OptimizerBytes(self.moments * sum(sizes))
        return self.state_of(sizes, program.state_on_host)

    def lasting_host_bytes(self, program: Program) -> int:
        return self.optimizer_bytes(program).on_host + hosted_bytes(program, program.graph.parameters)

    def state_of(self, sizes: list[int], share_on_host: float) -> OptimizerBytes:
        """With any state on the host, the optimizer steps a chunk at a time, and its scratch is a chunk's."""
        spare = self.optimizer.state - self.moments
        if not share_on_host:
            return OptimizerBytes(self.optimizer.state * sum(sizes), 0, spare * sum(sizes))
        on_host = self.moments * sum(sizes[place] for place in chosen_for_host(sizes, share_on_host))
        staged = min(STAGED_CHUNKS * self.moments * CHUNK_BYTES, on_host)
        scratch = spare * min(CHUNK_BYTES, sum(sizes))
        return OptimizerBytes(self.moments * sum(sizes) - on_host + staged + scratch, on_host, scratch)

    def update_seconds(self, trained_bytes: int, on_host_bytes: int) -> float:
        """What is on the host comes and goes back beside the update, both ways at once."""
        rate = constants.DUPLEX_SHARE * self.cluster.device.host_bytes_per_second
        return max(self.optimizer_seconds(trained_bytes), on_host_bytes / rate)

    def optimizer_seconds(self, size_bytes: float) -> float:
        traffic = self.optimizer.fused_traffic if self.fuses_update else self.optimizer.plain_traffic
        rate = constants.UPDATE_SHARE[self.cluster.device.kind] * self.timing.compute.bytes_per_second
        return traffic * size_bytes / rate

    def run(self, program: Program) -> Forecast:
        """Of a step with several batches, the events are those of the last."""
        priced, repeats = self.timing.of(program), Repeats(program)
        seconds, held = priced.seconds, self.memory(program, priced.lifetimes, repeats)
        if self.accumulate > 1 and self.cluster.device.kind == "cuda":  # a store that adds reads its bucket too
            each = (1 - 1 / self.accumulate) / self.timing.compute.bytes_per_second
            stores = (task for task in program.backward if isinstance(task, Store))
            seconds = seconds | {task: seconds[task] + each * task.writes[0].size_bytes for task in stores}
        step = self._run_batch(program, repeats, seconds, held, is_last=True)
        if self.accumulate > 1:
            earlier = self._run_batch(program, repeats, seconds, held, is_last=False)
            for name in ("step_seconds", "bytes_sent", "network_bytes", "waiting_seconds"):
                setattr(step, name, getattr(step, name) + (self.accumulate - 1) * getattr(earlier, name))
        return step

    def _run_batch(
        self,
        program: Program,
        repeats: Repeats,
        seconds: dict[Task, float],
        held: tuple[int, NDArray[np.int64]],
        is_last: bool,
    ) -> Forecast:
        """Only the last takes the gradients' means, and is followed by the optimizer."""
        cluster, tasks = self.cluster, repeats.tasks
        skipped = {task for task in tasks if isinstance(task, Mean)} if not is_last else set()
        seconds = seconds | dict.fromkeys(skipped, 0.0) if skipped else seconds
        on_gpu = cluster.device.kind == "cuda"
        # A GPU's host runs ahead of it, which hides the ranks' agreement unless that outlasts the step.
        agreement = cluster.host_latency_seconds * (cluster.ranks > 1)
        timed, arrives = self._timed(tasks, seconds)
        line = Timeline(timed, 2 * constants.GRAPH_LAUNCH_SECONDS if on_gpu else agreement)
        gradients, trained = len(program.source.with_copies(program.gradients)), self.trained_bytes(program)
        traffic = 2 * output_bytes(program, 1) + 2 * input_bytes(program) * on_gpu
        loss = constants.LOSS_KERNELS * cluster.device.kernel_seconds + traffic / self.timing.compute.bytes_per_second
        launches = cluster.device.kernel_seconds * gradients * constants.OPTIMIZER_KERNELS[cluster.device.kind]
        travels = self.optimizer_bytes(program).on_host + hosted_bytes(program, program.gradients)
        halves = sum(
            sizes_of(program, (v for v in program.gradients if v.kind == "parameter" and v.dtype.itemsize == 2))
        )
        slowdown = 1 + on_gpu * (constants.HALF_UPDATE_SLOWDOWN - 1) * halves / max(trained, 1)
        update = (self.update_seconds(int(trained * slowdown), travels) + launches) * is_last
        callers = {"forward": ("loss", loss), "backward": ("optimizer", update)}
        events: list[Event] = []
        for phase, (start, stop) in zip(program.phases, places_of_phases(program), strict=True):
            owed = repeats.owed(start, stop, seconds.__getitem__)
            for first, last, copies in repeats.stretches(start, stop):
                line.play(timed[first:last])
                line.repeat(first, last, copies - 1, owed.get(first, 0))
            events += [Event(tasks[i], timed[i].lane, line.starts[i], line.stops[i]) for i in range(start, stop)]
            # A transfer may run on into a later phase, unless the phase is a CUDA graph, whose streams all end with it.
            given = (line.stops[arrives[slot]] for slot in phase.gives.values() if slot in arrives)
            name, caller_seconds = callers.get(phase.name, (phase.name, 0.0))
            events.append(Event(name, "compute", *line.pause(line.free.values() if on_gpu else given, caller_seconds)))

        fixed, memory = held
        peak = max(int(memory.max(initial=fixed)), fixed + trained * self.optimizer.scratch)
        copies_of = {slot: repeats.copies(position) for position in repeats.at for slot in tasks[position].writes}
        host = sum(t.writes[0].size_bytes * copies_of.get(t.reads[0], 1) for t in tasks if isinstance(t, Offload))
        sent, network = (
            cluster.ranks * repeats.total(lambda task, own=own: 0 if task in skipped else own(task))  # type: ignore[misc]
            for own in (self.timing.bytes_sent, self._network_bytes)
        )
        totals = int(sent), int(network), host + self.lasting_host_bytes(program), line.waiting_seconds, fixed
        python = on_gpu * (constants.PYTHON_SECONDS + constants.PYTHON_PARAMETER_SECONDS * gradients)
        spare = self.optimizer_bytes(program).spare + on_gpu * kept_output_bytes(program)
        return Forecast(max(*line.free.values(), agreement), peak, *totals, python, events, memory, spare)

    def _network_bytes(self, task: Collective) -> float:
        return self.timing.bytes_sent(task) * self.timing.links.network_share(task.kind, mask_of(task.axes))

    def _timed(self, tasks: list[Task], seconds: dict[Task, float]) -> tuple[list[Timed], dict[Slot, int]]:
        """With the position of the transfer or copy that writes each tensor, where one does."""
        timed, arrives, awaited = list[Timed](), dict[Slot, int](), dict[int, float]()
        computed, shared = 0.0, list[tuple[int, float, float]]()  # a transfer, the compute before it, and its delay
        for position, task in enumerate(tasks):
            after = [] if arrives.keys().isdisjoint(task.reads) else [arrives[s] for s in task.reads if s in arrives]
            if (lane := lane_of(task)) == "compute":
                timed.append(Timed(position, lane, seconds[task] * self.stream_gain * self.straggling, after))
                for other in after:
                    awaited.setdefault(other, computed)
                computed += seconds[task]
                continue
            lost = 0.0
            if isinstance(task, Collective) and seconds[task]:
                lost, delay = self.timing.contention(task)
                shared.append((position, computed, delay))
            timed.append(Timed(position, lane, seconds[task], after, lost))
            arrives.update(dict.fromkeys(task.writes, position))
        for position, before, delay in shared:  # it is slowed only for as long as the compute runs beside it
            own = timed[position]
            beside = min((awaited.get(position, computed) - before) / own.seconds, 1)
            timed[position] = own._replace(seconds=own.seconds + beside * delay)
        return timed, arrives

    def state_bytes(self, program: Program) -> int:
        """The parameters and the optimizer's state."""
        parameters = sum(sizes_of(program, program.graph.parameters))
        return parameters + self.optimizer.state * self.trained_bytes(program)

    def fixed_bytes(self, program: Program) -> int:
        on_gpu = self.cluster.device.kind == "cuda"
        given = sum(sizes_of(program, program.given)) - hosted_bytes(program, program.given)
        trained, stores = self.resident_gradient_bytes(program), (t for t in program.backward if isinstance(t, Store))
        buckets = [task.writes[0].size_bytes for task in {*stores} - handed_stores(program)]
        padding = sum(padded_bytes(size) - size + -padded_bytes(size) % PAGE_BYTES for size in buckets)
        given += on_gpu * padding * trained // max(sum(buckets), 1)  # each bucket has a segment of its own
        sizes = sizes_of(program, program.graph.parameters)
        copies = 1 + self.moments * (1 - program.state_on_host)
        packed = copies * sum(size for size in sizes if size < OWN_SEGMENT_BYTES)
        given += on_gpu * int(SHARED_SEGMENT_BYTES + constants.PACKING_WASTE * packed)
        return (
            given
            + output_bytes(program, UNREAD_COPIES)
            + trained
            + self.optimizer_bytes(program).on_device
            + program.source.outside_bytes
            + constants.LIBRARY_BYTES[self.cluster.device.kind]
        )

    def steady_bytes(self, program: Program) -> int:
        """Those of the fixed bytes that a call's sizes have no part in."""
        own = sum(sizes_of(program, program.graph.inputs)) + output_bytes(program, UNREAD_COPIES)
        return self.fixed_bytes(program) - own - program.source.outside_bytes

    def memory(self, program: Program, spans: Lifetimes, repeats: Repeats) -> tuple[int, NDArray[np.int64]]:
        """The bytes that are always there, and the total during each task."""
        tasks = program.tasks
        change = [0] * (len(tasks) + 1)
        stays = ((first, last + 1, slot.size_bytes) for slot, (first, last) in spans.items())
        for start, stop, size_bytes in (*stays, *repeats.piles(spans).values()):
            change[start] += size_bytes
            change[stop] -= size_bytes
        fixed = self.fixed_bytes(program)
        on_gpu = self.cluster.device.kind == "cuda"
        for size_bytes, stop in copied_inputs(program) if on_gpu and tasks else ():
            change[0] += size_bytes
            change[stop] -= size_bytes
        scratch = [
            self._scratch_bytes(task) if isinstance(task, Compute) and task.placed.layer.rule.flops else 0
            for task in tasks
        ]
        call = np.cumsum(change[:-1], dtype=np.int64) + np.array(scratch, np.int64)
        return fixed, fixed + program.source.in_flight * call  # each has a slot that is as large as its peak

    def _scratch_bytes(self, task: Compute) -> int:
        kind = self.cluster.device.kind
        if "chunks" in task.placed.layer.traits:
            return head_bytes(task, kind)
        return (kind == "cuda") * workspace_bytes(task) + self.timing.padding_bytes(task)

    def stream_seconds(self, program: Program, counts: tuple[int, ...]) -> dict[int, float]:
        """The compute's time under each stream count, from the scheduler that the runtime uses on kernels."""
        seconds = self.timing.of(program).seconds
        totals, crossing = dict.fromkeys(counts, 0.0), self.rates.crossing_seconds
        tasks, repeats = program.tasks, Repeats(program)
        ends = places_of_phases(program)
        for first, last, copies in (stretch for start, stop in ends for stretch in repeats.stretches(start, stop)):
            jobs: list[Activity] = []
            makers: dict[Slot, set[int]] = {}
            for task in tasks[first:last]:
                after = set().union(*(makers.get(slot, ()) for slot in task.reads))
                own = seconds[task] * (lane_of(task) == "compute" and not is_view(task))
                apart = isinstance(task, Backward) and bool(task.placed.layer.rule.flops)
                groups = [task.writes[:1], task.writes[1:]] if apart and len(task.writes) > 1 else [task.writes]
                for writes in groups:
                    makers.update(dict.fromkeys(writes, {len(jobs)} if own else after))
                    if own:
                        part = own / len(groups)
                        jobs.append(Activity(part, self.rates.fill(part), after))
            for window in windows(jobs):
                alone = sum(job.seconds for job in window)
                for count in counts:
                    planned = schedule(window, count, [], set(), set(), 0, crossing) if count > 1 else None
                    totals[count] += copies * (planned.seconds if planned else alone)
        return totals


def simulator_for(
    cluster: Cluster, mesh: Mesh, fused: bool, optimizer: str, accumulate: int | None = None
) -> Simulator:
    return Simulator(Timing(ComputeModel(cluster.device, fused), LinkModel(cluster, mesh)), optimizer, accumulate)


def windows(jobs: list[Activity]) -> list[list[Activity]]:
    """Scheduling takes time quadratic in the jobs that are ready, so a long run is scheduled a stretch at a time."""
    return [
        [Activity(j.seconds, j.fill, {i - start for i in j.after if i >= start}) for j in jobs[start : start + WINDOW]]
        for start in range(0, len(jobs), WINDOW)
    ]


def places_of_phases(program: Program) -> Iterable[tuple[int, int]]:
    return itertools.pairwise(itertools.accumulate((len(phase.tasks) for phase in program.phases), initial=0))


def sizes_of(program: Program, values: Iterable[Value]) -> list[int]:
    given = program.given
    return [given[value].size_bytes for value in program.source.with_copies(values)]


def hosted_bytes(program: Program, values: Iterable[Value]) -> int:
    return sum(sizes_of(program, (value for value in values if program.given[value].on_host)))


def copied_inputs(program: Program) -> list[tuple[int, int]]:
    """A CUDA graph has a copy of each until its last reader: their bytes, and the position after that."""
    stops = {program.given[value]: 1 for value in program.graph.inputs}
    with_views = set(stops)
    for position, task in enumerate(program.tasks, 1):
        if not with_views.isdisjoint(task.reads):
            stops.update((slot.base, position) for slot in with_views.intersection(task.reads))
            with_views.update(slot for slot in task.writes if slot.base in stops)
    return [(slot.size_bytes, stop) for slot, stop in stops.items()]


def input_bytes(program: Program) -> int:
    return sum(program.given[value].size_bytes for value in program.graph.inputs)


def kept_output_bytes(program: Program) -> int:
    """What a loop holds of the step before, if it binds the outputs to a name."""
    return sum(program.outputs[index].size_bytes for index in behind_a_loss(program.source))


def output_bytes(program: Program, unread_copies: int) -> int:
    unread = behind_a_loss(program.source)
    return sum(s.size_bytes * (unread_copies if i in unread else LOSS_COPIES) for i, s in enumerate(program.outputs))
