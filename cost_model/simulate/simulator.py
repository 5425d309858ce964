"""Plays a rank's program through: compute in order, with collectives and host copies beside it.

A task starts when its lane is free and its inputs have arrived, so a transfer costs time only where the compute waits
for it. That holds for the baselines too. One rank, with the largest shard of each layer, stands for all.
"""

from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from layerwise.cost_model.cluster import Cluster
from layerwise.cost_model.simulate import constants
from layerwise.cost_model.simulate.compute import ComputeModel
from layerwise.cost_model.simulate.links import LinkModel, mask_of
from layerwise.cost_model.simulate.timing import Timing, is_view
from layerwise.graph.outputs import behind_a_loss
from layerwise.mesh import Mesh
from layerwise.program.tasks import (
    Backward,
    Collective,
    Compute,
    Mean,
    Offload,
    Phase,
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
    fused_traffic: int  # read and written by the fused kernel, which a GPU is assumed to use
    plain_traffic: int


OPTIMIZERS = {"sgd": Optimizer(0, 0, 3, 3), "momentum": Optimizer(1, 0, 5, 8), "adamw": Optimizer(2, 1, 7, 20)}
LOSS_COPIES = 4  # of the outputs: the user's, two that a softmax loss makes, and the gradient
UNREAD_COPIES = 2  # of one that the model has made a loss of itself: the user's, and that of the step before
# torch's allocator packs smaller tensors into segments, and the last of each is partly empty.
PACKED_BYTES, SEGMENT_BYTES = 10 * 2**20, 20 * 2**20
WINDOW = 300  # jobs


class Event(NamedTuple):
    task: Task | None  # None for the loss and the optimizer
    name: str
    lane: str
    start: float
    stop: float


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


def lane_of(task: Task) -> str:
    return {Collective: "link", Mean: "link", Offload: "to host", Prefetch: "from host"}.get(type(task), "compute")


class Simulator:
    def __init__(self, timing: Timing, optimizer: str) -> None:
        self.timing, self.optimizer, self.cluster = timing, OPTIMIZERS[optimizer], timing.links.cluster
        if self.cluster.device.kind == "cuda":  # the graphs keep their memory while the optimizer steps
            self.optimizer = self.optimizer._replace(state=self.optimizer.state + self.optimizer.scratch, scratch=0)
        self.stream_gain = 1.0  # the compute's time on several streams, over that on one

    @cached_property
    def rates(self) -> Rates:
        device, reached = self.cluster.device, constants.ROOFLINE_REACHED
        full = reached * device.flops_per_second(torch.bfloat16), reached * device.memory_bytes_per_second
        return Rates(*full, constants.RAMP_SECONDS, constants.LEAST_FILL, constants.CROSSING_SECONDS)

    def trained_bytes(self, program: Program) -> int:
        return sum(program.given[value].size_bytes for value in program.gradients if value.kind == "parameter")

    def optimizer_seconds(self, size_bytes: float) -> float:
        on_gpu = self.cluster.device.kind == "cuda"
        traffic = self.optimizer.fused_traffic if on_gpu else self.optimizer.plain_traffic
        return traffic * size_bytes / self.timing.compute.bytes_per_second

    def run(self, program: Program) -> Forecast:
        cluster, links = self.cluster, self.timing.links
        seconds, absent = self.timing.of(program)
        on_gpu = cluster.device.kind == "cuda"
        # A GPU's host runs ahead of it, which hides the ranks' agreement unless that outlasts the step.
        agreement = cluster.host_latency_seconds * (cluster.ranks > 1)
        free = {"compute": 2 * constants.GRAPH_LAUNCH_SECONDS if on_gpu else agreement}
        ready: dict[Slot, float] = {}
        events: list[Event] = []
        sent = network = waiting = 0.0

        def play(phase: Phase, name: str, after_seconds: float) -> None:
            """The phase, and then the caller's own work."""
            nonlocal sent, network, waiting
            for task in phase.tasks:
                lane = lane_of(task)
                arrival = max([ready.get(slot, 0) for slot in task.reads], default=0)
                start = max(free["compute"], free.get(lane, 0), arrival)
                waiting += (start - free["compute"]) * (lane == "compute")
                free[lane] = start + seconds[task] * (self.stream_gain if lane == "compute" else 1)
                events.append(Event(task, task.name, lane, start, free[lane]))
                if lane != "compute":
                    ready.update(dict.fromkeys(task.writes, free[lane]))
                if isinstance(task, Collective):
                    own = self.timing.bytes_sent(task)
                    sent, network = sent + own, network + own * links.network_share(task.kind, mask_of(task.axes))
                    lost = cluster.cpu_seconds_per_call + own * cluster.cpu_seconds_per_byte
                    free["compute"] += lost + self.timing.fault_seconds(task)
            # A transfer may run on into a later phase, unless the phase is a CUDA graph, whose streams all end with it.
            ends = free.values() if on_gpu else (ready.get(slot, 0) for slot in phase.gives.values())
            start = max([free["compute"], *ends])
            waiting += start - free["compute"]
            free["compute"] = start + after_seconds
            events.append(Event(None, name, "compute", start, free["compute"]))

        traffic = 2 * output_bytes(program, 1) + 2 * input_bytes(program) * on_gpu
        loss = constants.LOSS_KERNELS * cluster.device.kernel_seconds + traffic / self.timing.compute.bytes_per_second
        trained = self.trained_bytes(program)
        kernels = constants.OPTIMIZER_KERNELS[cluster.device.kind]
        launches = cluster.device.kernel_seconds * len(program.gradients) * kernels
        after = {"forward": ("loss", loss), "backward": ("optimizer", self.optimizer_seconds(trained) + launches)}
        for phase in program.phases:
            play(phase, *after.get(phase.name, (phase.name, 0.0)))
        fixed, memory = self.memory(program, absent)
        peak = max(int(memory.max(initial=fixed)), fixed + trained * self.optimizer.scratch)
        host = sum(task.writes[0].size_bytes for task in program.forward if isinstance(task, Offload))
        totals = int(sent * cluster.ranks), int(network * cluster.ranks)
        python = on_gpu * (constants.PYTHON_SECONDS + constants.PYTHON_PARAMETER_SECONDS * len(program.gradients))
        return Forecast(max(*free.values(), agreement), peak, *totals, host, waiting, fixed, python, events, memory)

    def state_bytes(self, program: Program) -> int:
        """The parameters and the optimizer's state."""
        parameters = sum(program.given[value].size_bytes for value in program.graph.parameters)
        return parameters + self.optimizer.state * self.trained_bytes(program)

    def fixed_bytes(self, program: Program) -> int:
        on_gpu = self.cluster.device.kind == "cuda"
        given = sum(slot.size_bytes for slot in program.given.values())
        buckets = [task.writes[0].size_bytes for task in program.backward if isinstance(task, Store)]
        if on_gpu:  # each has a segment of its own
            buckets = [padded_bytes(size) + -padded_bytes(size) % PAGE_BYTES for size in buckets]
        sizes = (program.given[value].size_bytes for value in program.graph.parameters)
        packed = (1 + self.optimizer.state) * sum(size for size in sizes if size < PACKED_BYTES)
        given += on_gpu * int(SEGMENT_BYTES + constants.PACKING_WASTE * packed)
        return (
            given
            + output_bytes(program, UNREAD_COPIES)
            + sum(buckets)
            + self.optimizer.state * self.trained_bytes(program)
            + constants.LIBRARY_BYTES[self.cluster.device.kind]
        )

    def memory(self, program: Program, absent: set[Slot]) -> tuple[int, NDArray[np.int64]]:
        """The bytes that are always there, and the total during each task."""
        tasks = program.tasks
        change = np.zeros(len(tasks) + 1, np.int64)
        for slot, (first, last) in lifetimes(program, absent).items():
            change[first] += slot.size_bytes
            change[last + 1] -= slot.size_bytes
        fixed = self.fixed_bytes(program)
        on_gpu = self.cluster.device.kind == "cuda"
        change[0] += input_bytes(program) * on_gpu  # a CUDA graph has copies
        return fixed, fixed + np.cumsum(change[:-1]) + np.array(
            [on_gpu and workspace_bytes(task) + self.timing.padding_bytes(task) for task in tasks], np.int64
        )

    def stream_seconds(self, program: Program, counts: tuple[int, ...]) -> dict[int, float]:
        """The compute's time under each stream count, from the scheduler that the runtime uses on kernels."""
        seconds, _ = self.timing.of(program)
        totals, crossing = dict.fromkeys(counts, 0.0), self.rates.crossing_seconds
        for phase in program.phases:
            jobs: list[Activity] = []
            makers: dict[Slot, set[int]] = {}
            for task in phase.tasks:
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
                    totals[count] += planned.seconds if planned else alone
        return totals


def simulator_for(cluster: Cluster, mesh: Mesh, fused: bool, optimizer: str) -> Simulator:
    return Simulator(Timing(ComputeModel(cluster.device, fused), LinkModel(cluster, mesh)), optimizer)


def windows(jobs: list[Activity]) -> list[list[Activity]]:
    """Scheduling takes time quadratic in the jobs that are ready, so a long run is scheduled a stretch at a time."""
    return [
        [Activity(j.seconds, j.fill, {i - start for i in j.after if i >= start}) for j in jobs[start : start + WINDOW]]
        for start in range(0, len(jobs), WINDOW)
    ]


def input_bytes(program: Program) -> int:
    return sum(program.given[value].size_bytes for value in program.graph.inputs)


def output_bytes(program: Program, unread_copies: int) -> int:
    unread = behind_a_loss(program.source)
    return sum(s.size_bytes * (unread_copies if i in unread else LOSS_COPIES) for i, s in enumerate(program.outputs))


def workspace_bytes(task: Task) -> int:
    """cuDNN's matrix units take channels last and in eights, so it copies any tensor that is otherwise."""
    if not isinstance(task, Compute) or not task.placed.layer.is_convolution:
        return 0
    step, total = task.placed, 0
    for value, layout in ((step.layer.operands[0], step.operands[0]), (step.layer.results[0], step.results[0])):
        channels, multiple = layout.cuts[2].longest, max(16 // value.dtype.itemsize, 1)
        rearranged = value is step.layer.operands[0] and step.layer.autograd.private_bytes  # and counted as that
        if (channels % multiple or value.order[-1] != 1) and not rearranged:
            total += layout.elements // max(channels, 1) * -(-channels // multiple) * multiple * value.dtype.itemsize
    return total


def lifetimes(program: Program, absent: set[Slot]) -> dict[Slot, list[int]]:
    """The first and last task during which each tensor of the step is in the device's memory."""
    tasks = program.tasks
    spans: dict[Slot, list[int]] = {}
    needs: dict[Slot, list[Slot]] = {}  # what must live for as long as a tensor that is still being made
    for index, task in enumerate(tasks):
        reads = [source for slot in task.reads for source in (slot.base, *needs.get(slot.base, ()))]
        if isinstance(task, Prefetch):
            reads = []
        for slot in reads:
            if slot in spans:
                spans[slot][1] = index
        for slot in task.writes:
            if slot in absent or isinstance(task, Collective | Offload):
                needs[slot] = [source for source in dict.fromkeys(reads) if source in spans]
            if slot.view_of is None and not slot.on_host and not slot.resident and slot not in absent:
                spans[slot] = [index, index]
        if not task.writes or not isinstance(task, Collective | Offload):
            for slot in task.reads:
                if slot not in absent and slot.base not in absent:
                    needs.pop(slot, None)
    end = -1
    for phase in program.phases:
        end += len(phase.tasks)
        for slot in phase.gives.values():
            if slot.base in spans:
                spans[slot.base][1] = max(spans[slot.base][1], end)
    return spans
