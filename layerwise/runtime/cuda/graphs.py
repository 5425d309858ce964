"""Replays a program as two CUDA graphs, whose buffers are static and leased to one call at a time."""

import contextlib
import functools
import operator
import weakref
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import timedelta
from itertools import pairwise

import torch
from torch import Tensor

from layerwise import _torch
from layerwise.garbage import without_collection
from layerwise.graph.ir import Value
from layerwise.program.tasks import Task
from layerwise.runtime.cuda.arenas import Launcher
from layerwise.runtime.cuda.stream_policy import STREAM_COUNTS, best_count, has_room, saves_time
from layerwise.runtime.cuda.streams import MAIN, Action, Rates, ReadyPass, Timetable, scripts
from layerwise.runtime.cuda.tape import Buffer, NotReplayableError, Tape, TapeRecorder, View
from layerwise.runtime.cuda.watchdog import Watchdog
from layerwise.runtime.execute.bind import plain_modes
from layerwise.runtime.execute.executor import Executor
from layerwise.runtime.execute.regions import output_like
from layerwise.runtime.ranks.agreement import World
from layerwise.runtime.ranks.groups import on_shutdown

TRIALS = 5  # replays of each count
RELEASED, CAPTURED, LEASED = range(3)  # the states of a pool


class Lease:
    """While one lives, the graphs' memory holds its call's activations."""


@dataclass(eq=False)
class Pool:
    """The memory that all of a model's graphs share.

    NCCL needs a collective to be captured on all ranks or on none, and replayed from that same capture. So the ranks
    decide together whether to capture, try again, replay or release.
    """

    world: World = field(default_factory=lambda: World(None, timedelta.max))
    handle: _torch.PoolHandle | None = None
    members: "weakref.WeakSet[Graphed]" = field(default_factory=weakref.WeakSet)
    lease: "weakref.ref[Lease] | None" = None
    size_bytes: int = 0  # on the rank where it is largest
    leased_anywhere: bool = False  # when this call began

    @property
    def leased(self) -> bool:
        return self.lease is not None and self.lease() is not None

    @property
    def busy(self) -> bool:
        """Whether this call must do without the graphs, on all ranks."""
        return self.leased_anywhere or self.leased

    @property
    def state(self) -> int:
        """What the other ranks must know before a call."""
        return LEASED if self.leased else RELEASED if self.handle is None else CAPTURED

    def settle(self, states: Sequence[int]) -> None:
        """Takes every rank's `state`. Graphs that one rank has released are of no use to the others."""
        self.leased_anywhere = LEASED in states
        if RELEASED in states and CAPTURED in states and not self.leased_anywhere:
            self.release()

    def release(self) -> None:
        """Destroys the graphs. Their tapes remain, so they are quick to capture again."""
        for member in self.members:
            member.release()
        self.handle, self.size_bytes = None, 0


@contextlib.contextmanager
def without_effects(given: Mapping[Value, Tensor], device: torch.device) -> Iterator[None]:
    """Trial runs leave the buffers and the random generator as they were."""
    with plain_modes(device), torch.random.fork_rng([device] if device.type == "cuda" else []):
        buffers = [(tensor, tensor.clone()) for value, tensor in given.items() if value.kind == "buffer"]
        try:
            yield
        finally:
            for tensor, before in buffers:
                tensor.copy_(before)


class Graphed:
    def __init__(
        self,
        executor: Executor,
        pool: Pool,
        given: Mapping[Value, Tensor],
        sync: bool,
        carry: Mapping[Task, Tensor],
        tight: bool = False,
    ) -> None:
        """Runs the program twice: once to let the kernels tune themselves, once to record them."""
        self.executor, self.pool, self.device = executor, pool, executor.device
        self.addresses = addresses(given)
        self.graphs: list[torch.cuda.CUDAGraph] = []
        self.storages: dict[Buffer, torch.UntypedStorage] = {}
        self.predicted_seconds: dict[int, float] = {}
        self.measured_seconds: dict[int, float] = {}
        self.pool_bytes: dict[int, int] = {}
        self.lends = True  # gradients are views of the graph's memory, until someone keeps one too long
        self._watched: dict[Buffer, torch.UntypedStorage] = {}  # the gradients' memory, while it may be lent
        self._own_users: list[int] = []
        frugal = _torch.without_holes() if tight else contextlib.nullcontext()
        with without_effects(given, self.device), frugal:
            self.inputs = {value: t.clone() for value, t in given.items() if value.kind == "input"}
            self.output_gradients = [
                output_like(executor, index).zero_() for index in executor.program.output_gradients
            ]
            self.zeroed = [True] * len(self.output_gradients)
            self.carry = {task: torch.zeros_like(flat) for task, flat in carry.items()}
            self.given = {**given, **self.inputs}
            call = executor.new_call(sync)
            executor.forward(call, self.given)
            executor.backward(call, self.output_gradients)
            del call
            self.tape = self._record(sync)
        # An input's gradient usually outlives the step, so it is copied out.
        gradients = zip(executor.program.gradients, self.tape.gradients, strict=True)
        self._lent = [value.kind == "parameter" and view.buffer.storage is None for value, view in gradients]
        communicates = any(kernel.lane == "link" for kernel in (*self.tape.forward, *self.tape.backward))
        watched = communicates and pool.world.size > 1 and self.device.type == "cuda"
        self._replay = Watchdog(pool.world, self.device).replay if watched else torch.cuda.CUDAGraph.replay
        pool.members.add(self)
        on_shutdown(self._destroy)

    @without_collection()  # a pause would count as some kernel's time
    def _record(self, sync: bool) -> Tape:
        executor, recorder = self.executor, TapeRecorder(self.device)
        call = executor.new_call(sync, recorder)
        call.carried = self.carry
        lasting = *self.given.values(), *executor.constants.values(), *self.output_gradients, *self.carry.values()
        for tensor in (*lasting, *([] if call.slab is None else [call.slab])):
            recorder.view(tensor)
        with recorder.recording() as forward:
            outputs = [recorder.view(tensor) for tensor in executor.forward(call, self.given)]
        with recorder.recording() as backward:
            gradients = [recorder.view(tensor) for tensor in executor.backward(call, self.output_gradients)]
        recorder.read_times()
        if recorder.fault:
            raise NotReplayableError(recorder.fault)
        return Tape(forward, outputs, backward, gradients)

    def plan(self, rates: Rates) -> None:
        self.timetable = Timetable(self.tape, rates)

    def _try_streams(self, schedules: Mapping[int, list[ReadyPass]]) -> None:
        """Captures and times each count. Every rank must try the same ones."""
        for count, phases in schedules.items():
            with without_effects(self.given, self.device):
                _, self.pool_bytes[count] = self._capture(phases, None)
                events = [torch.cuda.Event(enable_timing=True) for _ in range(TRIALS + 1)]
                for event in events:
                    for graph in self.graphs:
                        self._replay(graph)
                    event.record()
                torch.cuda.synchronize(self.device)
            times = sorted(a.elapsed_time(b) for a, b in pairwise(events))
            self.measured_seconds[count] = times[len(times) // 2] / 1e3
            self.release()

    def choose_streams(self, memory_bytes: int, budgeted: bool) -> int:
        """The fastest count whose memory is allowed. Every stream has some of its own."""
        peak_bytes = self.executor.program.peak_bytes
        if not has_room(peak_bytes, memory_bytes):
            return 1
        schedules = {count: self.timetable.phases(count) for count in STREAM_COUNTS}
        self.predicted_seconds = {count: sum(p.schedule.seconds for p in own) for count, own in schedules.items()}
        promising = saves_time(min(self.predicted_seconds.values()), self.predicted_seconds[1])
        if not self.pool.world.on_any("choosing streams", promising):
            return 1
        self._try_streams(schedules)
        return best_count(self.measured_seconds, self.pool_bytes, peak_bytes, memory_bytes if budgeted else None)

    def capture(self, streams: int) -> None:
        self.streams, pool = streams, self.pool
        for member in pool.members:
            member.take_back()
        shared = pool.handle if any(member.graphs for member in pool.members) else None
        with without_effects(self.given, self.device):
            pool.handle, added_bytes = self._capture(self.timetable.phases(streams), shared)
        pool.size_bytes = max(pool.world.exchange("capturing", added_bytes)) + (pool.size_bytes if shared else 0)

    def _capture(self, phases: list[ReadyPass], handle: _torch.PoolHandle | None) -> tuple[_torch.PoolHandle, int]:
        """Into the pool `handle`, or a new one. Returns the pool, and the bytes that it grew by."""
        written, world = scripts(phases), self.pool.world
        stock = not any(name in _torch.allocator_settings() for name in ("backend", "max_split_size", "roundup"))
        for placed in (stock, stock, False):  # the first try may show where libraries put their results
            torch.cuda.synchronize(self.device)
            _torch.free_matmul_workspaces()
            torch.cuda.empty_cache()
            reserved, pool = torch.cuda.memory_reserved(self.device), handle or torch.cuda.graph_pool_handle()
            try:
                as_planned = world.together("capturing", functools.partial(self._capture_once, written, pool, placed))
                if not world.on_any("capturing", not as_planned):
                    break
            except BaseException:
                self.release()
                raise
            self.release()
        self.placed = placed
        self._outputs = [self._tensor(view) for view in self.tape.outputs]
        self._gradients = [self._tensor(view) for view in self.tape.gradients]
        own = (view.buffer for view in self.tape.gradients if view.buffer.storage is None)
        self._watched = {buffer: self.storages[buffer] for buffer in own}
        self._own_users = _torch.storage_users(self._watched.values())
        return pool, torch.cuda.memory_reserved(self.device) - reserved

    @without_collection()  # destroying some other graph would end the capture
    def _capture_once(self, written: list[list[Action]], pool: _torch.PoolHandle, placed: bool) -> bool:
        launcher = Launcher(self.device, written, self.tape.gradients, placed)
        try:
            for script, results in zip(written, (self.tape.outputs, self.tape.gradients), strict=True):
                self.graphs.append(torch.cuda.CUDAGraph())
                with torch.cuda.stream(launcher.stream(MAIN)):
                    self.graphs[-1].capture_begin(pool, capture_error_mode="thread_local")
                    try:
                        launcher.launch(script, last=script is written[-1])
                    finally:
                        self.graphs[-1].capture_end()
                # Outputs are copied out at once, so the backward may have their memory.
                keep = _torch.borrow_storage if results is self.tape.outputs else lambda storage: storage
                own = (view.buffer for view in results if view.buffer in launcher.storages)
                self.storages |= {buffer: keep(launcher.storages[buffer]) for buffer in own}
        finally:
            _torch.free_matmul_workspaces()
            launcher.storages.clear()
            launcher.arenas.clear()
        return launcher.as_planned

    def _tensor(self, view: View) -> Tensor:
        return view.of(self.storages[view.buffer] if view.buffer.storage is None else view.buffer.storage)

    def take_back(self) -> None:
        """Moves any gradients that someone still holds out of the graphs' memory, and lends no more."""
        users = _torch.storage_users(self._watched.values())
        if any(map(operator.gt, users, self._own_users)):
            for (buffer, lent), now, own in zip(self._watched.items(), users, self._own_users, strict=True):
                self.storages[buffer] = _torch.borrow_storage(lent)
                if now > own:
                    lent.resize_(lent.nbytes())  # copies it to new memory, for every tensor that uses it
            self.lends, self._watched = False, {}
            self._gradients = [self._tensor(view) for view in self.tape.gradients]

    def release(self) -> None:
        if self.graphs:
            self.take_back()
            torch.cuda.synchronize(self.device)
        self._destroy()

    def _destroy(self) -> None:
        """It does not wait for the GPU. A gradient that is still lent stays valid, and keeps its whole arena."""
        for graph in self.graphs:
            graph.reset()
        self.graphs, self.storages, self._watched, self._outputs, self._gradients = [], {}, {}, [], []

    def forward(self, given: Mapping[Value, Tensor]) -> tuple[list[Tensor], Lease]:
        for member in self.pool.members:
            member.take_back()
        for value, static in self.inputs.items():
            static.copy_(given[value])
        self._replay(self.graphs[0])
        lease = Lease()
        self.pool.lease = weakref.ref(lease)
        return [output.clone() for output in self._outputs], lease

    def backward(self, output_gradients: Sequence[Tensor | None], carry: Mapping[Task, Tensor]) -> list[Tensor]:
        for index, (static, gradient) in enumerate(zip(self.output_gradients, output_gradients, strict=True)):
            if gradient is not None:
                static.copy_(gradient)
            elif not self.zeroed[index]:
                static.zero_()
            self.zeroed[index] = gradient is None
        for task, static in self.carry.items():
            static.copy_(carry[task]) if task in carry else static.zero_()
        self._replay(self.graphs[1])
        self.pool.lease = None
        if self.lends:
            return [t.data if lent else t.clone() for t, lent in zip(self._gradients, self._lent, strict=True)]
        copies = [torch.empty_like(tensor) for tensor in self._gradients]
        _torch.copy_all(copies, self._gradients)
        return copies


def addresses(given: Mapping[Value, Tensor]) -> list[int]:
    return [tensor.data_ptr() for value, tensor in given.items() if value.kind != "input"]
