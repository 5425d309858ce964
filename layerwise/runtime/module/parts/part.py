"""Serves the calls of one submodule's `forward` from programs of its own, where it can."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from layerwise import _torch
from layerwise.errors import CaptureError
from layerwise.graph import trees
from layerwise.graph.capture.edits import Edited, apply_edits
from layerwise.graph.capture.guards.structure import ambient
from layerwise.runtime.module import handshake
from layerwise.runtime.module.accumulation import has_hooks
from layerwise.runtime.module.autograd_call import ProgramCall
from layerwise.runtime.module.call_cache import MOST_OPTIMISED, Entry
from layerwise.runtime.module.handshake import Agreed, Intent
from layerwise.runtime.module.job import Job
from layerwise.runtime.module.own.draws import Draws, Way, cannot_repeat, state_of
from layerwise.runtime.module.parts.part_call import PartCall
from layerwise.runtime.module.runner import Runner
from layerwise.runtime.module.serving import Server
from layerwise.runtime.ranks.turns import Want
from layerwise.runtime.split.tensor import SplitTensor

GRAPHS_SHARE = 0.9  # of the budget, up to which parts take memory for CUDA graphs


@dataclass
class Course:
    """How the eager call that is under way goes."""

    sync: bool
    way: Way  # in which an earlier call drew from the same random state
    numbers: Iterator[int]  # for the calls of programs
    obstacle: str | None = None  # to any program
    planned: bool = False  # its programs are worth compiling at once
    fused_draws: bool = False  # so far

    @contextlib.contextmanager
    def hindered_by(self, obstacle: str | None) -> Iterator[None]:
        before, self.obstacle = self.obstacle, self.obstacle or obstacle
        try:
            yield
        finally:
            self.obstacle = before


class Part(Server):
    def __init__(self, path: str, order: int, module: nn.Module, job: Job) -> None:
        super().__init__(module, job, Draws(), path)
        self.path, self.order, self.passes = path, order, job.gradients.passes
        self.obstacle: str | None = None  # to any program of it or within it, from now on
        self._planned: list[list[torch.Size]] = []  # its calls' shapes in the model's planned call

    def start(self, args: Sequence[Any], kwargs: Mapping[str, Any], course: Course) -> PartCall | str:
        """A call that is ready to run, or why the module must run eagerly."""
        if cause := course.obstacle or self.obstacle:
            return cause
        checkpointed = _torch.checkpoint_frame() is not None
        with _torch.without_saved_tensor_hooks() if checkpointed else contextlib.nullcontext():
            try:
                skeleton, tensors = self.take_apart(args, kwargs)
                entry = self.programs.entry(skeleton, tensors, ambient(self.job.ranks.device), frozenset())
            except CaptureError as error:
                return str(error)
            if entry.refusal:
                return entry.refusal
            if (
                self.job.gradients.hooked
                and self.passes.talks
                and torch.is_grad_enabled()
                and has_hooks(entry.parameters)
            ):
                return handshake.HOOKED
            drawing, way = self._drawing(entry, tensors, course)
            order = -self.order if _torch.in_backward() else self.order
            agreed = self._agree(Want.CALL, order, entry, course, way)
            if agreed is not None and agreed.builds:
                with self.passes.turns.together():
                    self.programs.build(entry, *trees.unflatten(skeleton, iter(tensors)))
            cause = "the ranks take different branches" if agreed is None else agreed.obstacle or entry.refusal
            if not cause and agreed and entry.runner and entry.runner.random and agreed.way is Way.NEW:
                cause = handshake.REPEATS if course.way is Way.PLAIN else None  # the first time, it ran eagerly
            if cause or agreed is None:
                if way is Way.FUSED or (way is Way.UNFUSED and not self.job.draws_as_ddp):
                    raise cannot_repeat(str(cause))
                return str(cause)
            call = self._prepare(entry, tensors, course, agreed, drawing)
        self._tensors = tensors
        return PartCall(self, entry, call, next(course.numbers), checkpointed)

    def repeat(self, call: PartCall, args: Sequence[Any], kwargs: Mapping[str, Any], course: Course) -> None:
        """Readies a call that `checkpoint` runs again. It must save what it saved before, whatever other ranks do."""
        with _torch.without_saved_tensor_hooks():
            _, tensors = self.take_apart(args, kwargs)
            drawing, way = self._drawing(call.entry, tensors, course)
            agreed = self._agree(Want.REPEAT, -call.number, call.entry, replace(course, sync=call.sync), way)
            call.call = None
            if agreed is not None and not agreed.obstacle:
                call.call = self._prepare(call.entry, tensors, replace(course, sync=call.sync), agreed, drawing)
                call.runner = call.call.runner
        self._tensors = tensors

    def finish(self, call: PartCall, args: Sequence[Any], kwargs: Mapping[str, Any], keeps: bool) -> Any:
        tensors, self._tensors = self._tensors, []
        output = trees.unflatten(call.runner.program.graph.skeleton, iter(call.run(tensors, keeps)))
        return apply_edits(output, (args, kwargs)) if type(output) is Edited else output

    def take_apart(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[Any, list[Tensor]]:
        tensors: list[Tensor] = []
        skeleton, device = trees.flatten((tuple(args), dict(kwargs)), tensors), self.job.ranks.device
        if any(tensor.device != device for tensor in tensors):
            raise CaptureError(f"it takes a tensor that is not on {device}")
        if SplitTensor in map(type, tensors):
            wholes = {id(t): t.full_tensor() for t in tensors if type(t) is SplitTensor}
            tensors = [wholes.get(id(tensor), tensor) for tensor in tensors]
        return skeleton, tensors

    def _drawing(self, entry: Entry, tensors: list[Tensor], course: Course) -> tuple[Any, Way]:
        """What tells this call's draws from others, and how they must be made."""
        if entry.runner is not None and not entry.runner.random:
            return None, Way.NEW
        drawing = state_of(self.job.ranks.device), tuple(tensor.shape for tensor in tensors), entry.modes
        way = self.draws.way(drawing)[0]
        return drawing, Way.UNFUSED if way is Way.NEW and course.way is Way.UNFUSED else way

    def _agree(self, want: Want, order: int, entry: Entry, course: Course, way: Way) -> Agreed | None:
        intent = Intent(entry, [], [], course.sync, way, self.programs.worth_building(entry), of_a_part=True)
        rows = self.passes.ask(want, order, handshake.offer(self.job, intent))
        return None if rows is None else handshake.conclude(self.job, intent, rows)

    def _prepare(
        self, entry: Entry, tensors: list[Tensor], course: Course, agreed: Agreed, drawing: Any
    ) -> ProgramCall:
        """It gets the tensors without their history, which `checkpoint` may want to be rid of."""
        assert entry.runner is not None
        if course.planned and (shapes := [tensor.shape for tensor in tensors]) not in self._planned:
            self._planned.append(shapes)
        with self.passes.turns.together():
            if not agreed.replays and entry.runner.optimised + course.planned and not self._has_room(entry.runner):
                agreed.slot = None
            call = self.prepare(entry, [tensor.detach() for tensor in tensors], course.sync, agreed, drawing)
        course.fused_draws |= call.runner.random and call.fused
        return call

    def _has_room(self, runner: Runner) -> bool:
        """Each part's graphs keep a workspace of their own, which the plan does not count. Collective."""
        job, program = self.job, runner.program
        if job.ranks.device.type != "cuda" or not runner.recording.possible:
            return True
        needed_bytes = job.plan.peak_bytes + job.pool.size_bytes + program.peak_bytes - program.fixed_bytes
        return not job.ranks.world.on_any("capturing", needed_bytes > GRAPHS_SHARE * job.plan.memory_bytes)

    def _is_due(self, runner: Runner, tensors: list[Tensor]) -> bool:
        """A random part's first call shows whether the loop needs its draws again, which fused code could not give."""
        planned = [tensor.shape for tensor in tensors] in self._planned and runner.calls >= runner.random
        return (planned and self.programs.optimised < MOST_OPTIMISED) or super()._is_due(runner, tensors)
