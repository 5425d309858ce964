"""Turns a program into CUDA graphs: it is taped once, and then captured into any slot, on any number of streams."""

import contextlib
import functools
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from layerwise import _torch
from layerwise.garbage import without_collection
from layerwise.graph.ir import Value
from layerwise.program.tasks import FORWARD, Store
from layerwise.runtime.cuda.arenas import Launcher
from layerwise.runtime.cuda.pool import Captured, PhaseGraph, PoolSlot, on_the_capture_stream
from layerwise.runtime.cuda.streams import Action, Rates, Timetable, scripts
from layerwise.runtime.cuda.tape import NotReplayableError, TapedPhase, TapeRecorder, View
from layerwise.runtime.cuda.watchdog import Watchdog
from layerwise.runtime.execute.bind import plain_modes
from layerwise.runtime.execute.executor import Executor
from layerwise.runtime.execute.gradients import Destinations
from layerwise.runtime.execute.regions import output_like
from layerwise.runtime.ranks.agreement import World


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


@contextlib.contextmanager
def timing_convolutions() -> Iterator[None]:
    """cuDNN tries its kernels on each new shape, with any workspace that fits, and keeps the fastest from then on."""
    cudnn, before = torch.backends.cudnn, torch.backends.cudnn.benchmark
    if before or cudnn.deterministic or torch.are_deterministic_algorithms_enabled() or torch.backends.flags_frozen():
        yield
        return
    cudnn.benchmark = True
    try:
        yield
    finally:
        cudnn.benchmark = False


class Graphed:
    def __init__(
        self,
        executor: Executor,
        given: Mapping[Value, Tensor],
        destinations: Destinations,
        rates: Rates,
        tight: bool,
        budgeted: bool = False,
    ) -> None:
        """Runs the program twice: once to let the kernels tune themselves, once to tape them."""
        self.executor, self.device = executor, executor.device
        self.state = {value: tensor for value, tensor in given.items() if value.kind != "input"}
        self.addresses = [tensor.data_ptr() for tensor in self.state.values()]
        self.placed = False
        if tight:  # a workspace cut from a large idle block would keep all of that block from the run
            _torch.free_matmul_workspaces()
            torch.cuda.empty_cache()
        with without_effects(given, self.device), _torch.expandable() if tight else contextlib.nullcontext():
            with timing_convolutions() if executor.fused and not (tight or budgeted) else contextlib.nullcontext():
                self._run(given, destinations, None)
            self.tape = self._run(given, destinations, TapeRecorder(self.device))
        self.timetable = Timetable(self.tape, rates)

    @without_collection()  # a pause would count as some kernel's time
    def _run(
        self, given: Mapping[Value, Tensor], destinations: Destinations, recorder: TapeRecorder | None
    ) -> list[TapedPhase]:
        executor, tape = self.executor, []
        self.call = call = executor.new_call(destinations, lanes=recorder)  # the tape's stores and means go by it
        call.storing = "trial"
        if recorder is not None:
            lasting = *self.state.values(), *executor.constants.values(), *([] if call.slab is None else [call.slab])
            for tensor in (*lasting, *(flat for each in destinations.values() for flat in each.runs)):
                recorder.view(tensor)
        for index in range(len(executor.steps)):
            takes: dict[Any, Tensor] = (
                {value: tensor.clone() for value, tensor in given.items() if value.kind == "input"}
                if index == FORWARD
                else {seed: output_like(executor, seed).zero_() for seed in sorted(executor.seeds)}
            )
            if recorder is None:
                executor.run(call, index, self.state | takes)
                continue
            with recorder.recording() as kernels:
                taken = recorder.arrival(takes)
                gives = {key: recorder.view(t) for key, t in executor.run(call, index, self.state | takes).items()}
            tape.append(TapedPhase(kernels, taken, gives))
        if recorder is not None:
            recorder.read_times()
            self.waves = recorder.waves()
            if recorder.fault:
                raise NotReplayableError(recorder.fault)
        return tape

    def capture(self, slot: PoolSlot, world: World, streams: int, sync: bool, trial: bool = False) -> Captured:
        """Collective. The graphs of a `trial` leave the model's gradients alone."""
        written, captured = scripts(self.timetable.phases(streams)), Captured(self)
        stock = not any(name in _torch.allocator_settings() for name in ("backend", "max_split_size", "roundup"))
        self.call.sync = sync
        with without_effects(self.state, self.device):
            for self.placed in (stock, stock, False):  # the first try may show where libraries put their results
                torch.cuda.synchronize(self.device)
                _torch.free_matmul_workspaces()
                torch.cuda.empty_cache()
                _others, reserved_bytes = slot.open(), torch.cuda.memory_reserved(self.device)
                try:
                    work = functools.partial(self._capture_once, captured, written, slot, world, trial)
                    as_planned = world.together("capturing", work)
                    slot.grown_bytes += torch.cuda.memory_reserved(self.device) - reserved_bytes
                    if not world.on_any("capturing", not as_planned):
                        break
                except BaseException:
                    captured.destroy()
                    raise
                captured.destroy()
        slot.members.add(captured)
        return captured

    @without_collection()  # destroying some other graph would end the capture
    def _capture_once(
        self, captured: Captured, written: list[list[Action]], slot: PoolSlot, world: World, trial: bool
    ) -> bool:
        launcher, program = Launcher(self.device, written, self.placed), self.executor.program
        links = (kernel for phase in self.tape for kernel in phase.kernels if kernel.lane == "link")
        captured.communicates = world.size > 1 and any(self.call.sync or kernel.name != "mean" for kernel in links)
        replay = Watchdog(world, self.device).replay if captured.communicates else torch.cuda.CUDAGraph.replay

        def tensors(views: Mapping[Any, View]) -> dict[Any, Tensor]:
            return {key: view.of(launcher.borrow(view.buffer)) for key, view in views.items()}

        try:
            for phase, taped, script in zip(program.phases, self.tape, written, strict=True):
                stores = not trial and any(isinstance(task, Store) for task in phase.tasks)
                before, variants = launcher.storages, {}
                for adds in (False, True)[: 1 + stores]:
                    self.call.storing = "trial" if trial else "add" if adds else "over"
                    launcher.storages = dict(before) if stores and not adds else before
                    captured.graphs.append(graph := torch.cuda.CUDAGraph())
                    with on_the_capture_stream(self.device):
                        graph.capture_begin(slot.handle, capture_error_mode="thread_local")
                        try:
                            launcher.launch(script)
                        finally:
                            graph.capture_end()
                    takes, gives = tensors(taped.takes), tensors(taped.gives)
                    variants[adds] = PhaseGraph(functools.partial(replay, graph), takes, gives)
                captured.phases.append(variants)
        finally:
            _torch.free_matmul_workspaces()
            launcher.close()
        return launcher.as_planned
