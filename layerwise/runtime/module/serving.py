"""Serves one module's calls from its programs, and decides when one is worth fusing and capturing."""

import itertools
import weakref
from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor, nn

from layerwise.errors import LayerwiseError
from layerwise.graph import trees
from layerwise.graph.ir import Value
from layerwise.runtime.cuda.pool import Captured
from layerwise.runtime.module.activations import Activations, Replayed, Stepped
from layerwise.runtime.module.autograd_call import ProgramCall
from layerwise.runtime.module.call_cache import MOST_OPTIMISED, Entry, Programs
from layerwise.runtime.module.handshake import Agreed, CallFlag
from layerwise.runtime.module.job import Job
from layerwise.runtime.module.own.draws import Draws, Way, cannot_repeat
from layerwise.runtime.module.runner import Runner
from layerwise.units import format_bytes

CALLS_BEFORE_OPTIMISING = 16  # for any call but the planned one: a short last batch is not worth compiling
MOST_REPLANS = 3
OUT_OF_MEMORY_STEP = 0.06  # of the peak, when all that is known is that it was too high


class Server:
    def __init__(self, module: nn.Module, job: Job, draws: Draws, path: str | None = None) -> None:
        """With a `path`, the module is a part of the model."""
        self.job, self.draws, self.programs = job, draws, Programs(module, job, path)

    def run(self, entry: Entry, tensors: list[Tensor], sync: bool, agreed: Agreed, drawing: Hashable) -> Any:
        call = self.prepare(entry, tensors, sync, agreed, drawing)
        return trees.unflatten(call.runner.program.graph.skeleton, iter(call.run()))

    def prepare(
        self, entry: Entry, tensors: list[Tensor], sync: bool, agreed: Agreed, drawing: Hashable
    ) -> ProgramCall:
        """Collective. `drawing` tells calls apart that need not draw the same random numbers."""
        runner, reduces = entry.runner, self.job.reduces(sync)
        assert runner is not None
        if agreed.way is Way.FUSED and runner.random:
            runner = self._as_before(runner, self.draws.way(drawing)[1]())
        users, given = runner.given(tensors)
        first: Activations | None = None
        if runner.random and agreed.way is Way.UNFUSED and self.job.plan.fuse:
            executor = runner.unfused
        elif runner is entry.runner:
            runner, first = self._fastest(runner, tensors, given, reduces or not runner.means, agreed)
            executor = runner.executor
        else:
            executor = runner.executor
        if first is None:
            self.job.make_room(runner.program.peak_bytes)
        if runner.random:
            self.draws.note(drawing, Way.FUSED if executor.fused else Way.UNFUSED, weakref.ref(entry))
        call = ProgramCall(runner, users, given, first or Stepped(runner, executor), executor.fused)
        call.begin(sync, reduces)
        return call

    def _fastest(
        self, runner: Runner, tensors: list[Tensor], given: dict[Value, Tensor], means: bool, agreed: Agreed
    ) -> tuple[Runner, Replayed | None]:
        due = runner.executor.seeds != runner.expected_seeds if runner.optimised else self._is_due(runner, tensors)
        if due:
            self.programs.optimised += not runner.optimised
            runner.optimise(given)
        if agreed.slot is None or not runner.optimised or self.job.ranks.device.type != "cuda":
            return runner, None
        captured, slot = None, self.job.pool.slots[agreed.slot]
        if agreed.replays and not due:
            captured = runner.recording.captured[agreed.slot, means]
        elif due or agreed.builds or agreed.on_any & CallFlag.RECORDS:
            runner, captured = self._capture_within_budget(runner, given, agreed.slot, means)
        slot.wanted_at = self.job.pool.calls
        return runner, None if captured is None else Replayed(captured, slot, runner.executor.seeds, means)

    def _is_due(self, runner: Runner, tensors: list[Tensor]) -> bool:
        planned = [t.shape for t in tensors] == self.job.setup.example_shapes and bool(runner.program.backward)
        return self.programs.optimised < MOST_OPTIMISED and (planned or runner.calls >= CALLS_BEFORE_OPTIMISING)

    def _capture_within_budget(
        self, runner: Runner, given: dict[Value, Tensor], index: int, means: bool
    ) -> tuple[Runner, Captured | None]:
        """Measures what the graphs take, and plans the memory again if that is more than predicted and allowed."""
        job, world, limit_bytes = self.job, self.job.ranks.world, self.job.plan.memory_bytes
        for attempt in itertools.count():
            program = runner.program
            try:
                if (captured := runner.recording.capture(runner.executor, given, index, means)) is None:
                    break
                needed_bytes = job.pool.slots[index].size_bytes + program.fixed_bytes
            except torch.OutOfMemoryError:
                if world.size > 1 or index or attempt == MOST_REPLANS:  # the others are in some collective
                    raise
                needed_bytes = int(limit_bytes + OUT_OF_MEMORY_STEP * program.peak_bytes)
            needed_bytes = max(world.exchange("capturing", needed_bytes))
            if needed_bytes <= limit_bytes:
                break
            job.pool.release()
            if attempt == MOST_REPLANS:
                raise LayerwiseError(
                    f"The compiled model takes {format_bytes(needed_bytes)} a device, and "
                    f"{format_bytes(limit_bytes)} is allowed. Raise `memory`."
                )
            target_bytes = 0.99 * program.peak_bytes - (needed_bytes - limit_bytes)
            smaller = Runner(job.setup.builder(program.source, target_bytes), runner.module, job)
            self.programs.replace(runner, smaller)
            runner = smaller
            runner.optimise(given)
        return runner, captured

    def _as_before(self, runner: Runner, earlier: Entry | None) -> Runner:
        """The fused program that drew from this state, if the model is as it was. Collective."""
        same = earlier is not None and earlier.runner not in (None, runner) and earlier.guards.hold()
        if self.job.ranks.world.on_any("a forward call", not same) or earlier is None or earlier.runner is None:
            return runner
        if torch.is_grad_enabled():
            raise cannot_repeat("other tensors require a gradient now")
        return earlier.runner

    def release_graphs(self, streams: int | None) -> None:
        if self.job.pool.leased:
            raise LayerwiseError("A forward is still waiting for its backward. Release the graphs between steps.")
        self.job.pool.release(spared=0)
        self.job.streams = streams or self.job.streams

    def retune(self) -> None:
        self.release_graphs(None)
        self.job.streams, self.job.learnt.tuning.streams = self.job.plan.streams, None
        for runner in self.programs.runners():
            runner.recording.forget()
