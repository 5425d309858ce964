"""Lets some ranks run a part's program while the others skip it, as under layer drop.

Where a program cuts no activation, only parameters and their gradients travel. So a rank that skips the part need
only issue its collectives, with zeros for gradients. It takes them from an equal program that it has built before.
"""

import copy
from collections import defaultdict
from typing import NamedTuple

import torch
from torch import Tensor

from layerwise import _torch
from layerwise.graph.ir import Value
from layerwise.program.tasks import BACKWARD, FORWARD, Convert, Store, Sum, Transfer
from layerwise.runtime.eager.passes import Passes
from layerwise.runtime.execute import executor
from layerwise.runtime.execute.bind import Call, plain_modes
from layerwise.runtime.module.accumulation import has_hooks
from layerwise.runtime.module.autograd_call import ProgramCall
from layerwise.runtime.module.own.watched import Seeds
from layerwise.runtime.module.runner import Runner
from layerwise.runtime.ranks.agreement import World
from layerwise.runtime.split.tensor import SplitTensor, local

WHAT = "a part that only some ranks run"
MOST_OUTPUTS = 62  # they are told in the bits of one integer


class Cue(NamedTuple):
    """What the ranks that run a part tell the others. Without `traffic` they cannot be helped."""

    order: int = 0  # the part's place in the model
    traffic: int = 0
    phase: int = FORWARD
    sync: int = 0
    reduces: int = 0
    expected_seeds: int = 0
    again: int = 0  # the forward, since NCCL cannot pair a replayed collective with one that is launched

    @staticmethod
    def of(order: int, runner: Runner | None, call: ProgramCall | None = None) -> "Cue":
        """For a forward, or else for the backward of `call`."""
        if runner is None or not runner.at_home or runner.program.source.spans_replicas:
            return Cue()
        if call is None:
            return Cue(order, runner.traffic)
        if call.state is None or not _torch.backward_accumulates() or max(runner.reach) >= MOST_OUTPUTS:
            return Cue()
        seeds = sum(1 << index for index in call.expected_seeds)
        return Cue(order, runner.traffic, BACKWARD, call.sync, call.reduces, seeds, call.state.is_collective)


def common_cue(world: World, mine: Cue | None) -> Cue | None:
    """Collective."""
    first, *others = {Cue(*row) for row in world.agree(WHAT, tuple(map(int, mine or ()))) if row}
    return first if first.traffic and not others else None


def is_helped(passes: Passes, cue: Cue) -> bool:
    """Collective, for a rank that wants to run the program."""
    world = passes.ranks.world
    return passes.understudy is not None and common_cue(world, cue) is not None and not world.on_any(WHAT, False)


def stand_by(world: World, cue: Cue, runners: list[Runner]) -> None:
    """Collective, for a rank that does not."""
    runner = next((runner for runner in runners if runner.traffic == cue.traffic), None)
    unable = runner is None or (cue.phase == BACKWARD and not can_accumulate(runner))
    if world.on_any(WHAT, unable) or runner is None:
        return
    if cue.phase == FORWARD:
        issue_collectives(runner, FORWARD, runner.unfused.new_call(runner.destinations))
    else:
        Understudy(runner, cue).take_part()


def can_accumulate(runner: Runner) -> bool:
    return _torch.in_backward() and _torch.backward_accumulates() and not has_hooks(runner.members.parameters)


def issue_collectives(runner: Runner, index: int, call: Call) -> None:
    """One phase without its layers. What those would have given is None."""
    program, phase = runner.program, runner.program.phases[index]
    pairs = zip(phase.tasks, runner.unfused.steps[index], strict=True)
    steps = [copy.copy(step) for task, step in pairs if isinstance(task, Convert | Sum | Transfer | Store)]
    executor.mark_frees(steps, phase.gives.values())
    call.values = defaultdict(type(None))
    call.values |= {program.given[value]: local(runner.state[value]).detach() for value in program.graph.parameters}
    with plain_modes(runner.job.ranks.device):
        executor.run(steps, call)
        for value in call.values.values():
            executor.ready(value)


class Understudy(ProgramCall):
    """The backward of a call that this rank did not make. It agrees and delivers as any other does."""

    def __init__(self, runner: Runner, cue: Cue) -> None:
        super().__init__(runner, {}, {}, Absent(), False, ())  # type: ignore[arg-type]
        self.sync, self.reduces, self.state = bool(cue.sync), bool(cue.reduces), None if cue.again else self.state
        self.expected_seeds = frozenset(index for index in runner.reach if cue.expected_seeds >> index & 1)

    def take_part(self) -> None:
        self.runner.job.gradients.enter_eager(self.sync)
        add_to_gradients(self.runner, dict(zip(self.runner.trained, self._mean_gradients({}, True), strict=True)))

    def _run_backward(self, seeds: Seeds, read: frozenset[int], reduces: bool, adds: bool) -> dict[Value, Tensor]:
        call = self.runner.unfused.new_call(self.runner.destinations, reduces or not self.runner.means)
        if self.state is None:  # the others are running the forward again
            issue_collectives(self.runner, FORWARD, call)
        call.storing = "add" if adds else "over"
        issue_collectives(self.runner, BACKWARD, call)
        return {}


class Absent:
    """In the place of a forward's activations."""

    is_collective = False


@torch.no_grad()
def add_to_gradients(runner: Runner, found: dict[Value, Tensor | None]) -> None:
    """Autograd would add eager code's whole gradient of a tied parameter to the split one, which needs all ranks."""
    for value, parameter in runner.parameters.items():
        if type(gradient := found.pop(value)) is SplitTensor:
            if parameter.grad is None:
                parameter.grad = gradient
            else:
                local(parameter.grad).add_(local(gradient))
