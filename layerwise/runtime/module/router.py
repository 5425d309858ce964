"""Takes each call of a parallel model: the ranks agree on it, and it goes to a program or to the plain model."""

import enum
import functools
import operator
import warnings
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from layerwise import _torch
from layerwise.errors import CaptureError, FallbackWarning, LayerwiseError
from layerwise.graph import trees
from layerwise.graph.capture.edits import Edited, apply_edits
from layerwise.graph.capture.guards.structure import ambient
from layerwise.plan import Plan
from layerwise.runtime.cuda.graphs import Pool
from layerwise.runtime.cuda.streams import Rates
from layerwise.runtime.module import fallback, recording
from layerwise.runtime.module.accumulation import Gradients, has_hooks
from layerwise.runtime.module.autograd_call import ProgramCall
from layerwise.runtime.module.call_cache import MOST_OPTIMISED, Builder, Entry, Programs, modes_of
from layerwise.runtime.module.own.alone import Noticeboard, new_name
from layerwise.runtime.module.own.buffers import Buffers, checksum
from layerwise.runtime.module.own.draws import Draws, Way, state_of
from layerwise.runtime.module.runner import Job, Runner
from layerwise.runtime.ranks.groups import Ranks
from layerwise.runtime.ranks.lanes import Links
from layerwise.runtime.split import assignment, history
from layerwise.runtime.split.tensor import SplitTensor
from layerwise.units import format_bytes

CALLS_BEFORE_OPTIMISING = 16  # for any call but the planned one: a short last batch is not worth compiling


@dataclass(frozen=True)
class Setup:
    builder: Builder
    rates: Rates
    example_shapes: list[torch.Size]


class CallFlag(enum.IntEnum):
    """What each rank tells the others before a call. Above these bits stand its pool's state and its `Way`."""

    SYNC = 1
    WILLING = 2  # to build a program
    MOVED = 4  # its CUDA graphs must be recorded
    DUE = 8  # its buffers are to be rank 0's
    TRAINS = 16
    HOOKED = 32
    OWN_GRADIENTS = 64


@dataclass
class Agreed:
    on_any: int  # flags
    on_all: int
    way: Way
    obstacle: str | None  # to running any program
    builds: bool


class Router:
    def __init__(self, module: nn.Module, plan: Plan, ranks: Ranks, setup: Setup, name: str | None) -> None:
        self.module, self.plan, self.ranks, self.setup = module, plan, ranks, setup
        self.is_data_parallel = plan.choices.is_data_parallel
        self.crosses = plan.replicas > 1 and not plan.choices.stays_home  # a rank computes for other replicas
        self.warned: set[str] = set()
        splits = any(isinstance(parameter, SplitTensor) for parameter in module.parameters())
        self.gradients = Gradients(module, ranks, splits, mixes=plan.replicas > 1 and not self.is_data_parallel)
        self.job = Job(
            ranks,
            Links.of(ranks),
            splits,
            plan.fuse,
            plan.streams,
            plan.memory_bytes,
            bool(plan.options.get("memory")),
            setup.rates,
            functools.partial(warn_once, self.warned),
            Pool(ranks.world),
            self.gradients,
        )
        self.programs = Programs(module, self.job, setup.builder, plan.compact)
        self.plain = fallback.Plain(self.gradients, plan.replicas, has_programs=not plan.fallback)
        self.buffers, self.draws = Buffers(ranks), Draws()
        self.noticeboard = Noticeboard(name or new_name(ranks.world), self.buffers)

    def __call__(self, args: Sequence[Any], kwargs: Mapping[str, Any], sync: bool) -> Any:
        many, own_arguments = self.ranks.world.size > 1, (args, kwargs)
        tensors: list[Tensor] = []
        skeleton, modes, refusal = None, None, self.plan.fallback
        try:
            modes = ambient(self.ranks.device)
            skeleton = trees.flatten((tuple(args), dict(kwargs)), tensors)
            if any(t.device != self.ranks.device or type(t) is SplitTensor for t in tensors) and not refusal:
                here = {id(t): t.full_tensor() if type(t) is SplitTensor else t.to(self.ranks.device) for t in tensors}
                tensors = [here[id(tensor)] for tensor in tensors]
                args, kwargs = trees.unflatten(skeleton, iter(tensors))
        except CaptureError as error:
            refusal = refusal or str(error)
        if many and self.is_data_parallel and not torch.is_grad_enabled() and not self.module.training:
            return self._evaluate_alone(args, kwargs)
        assignment.reconcile(self.ranks)
        apart = self.buffers.apart(self.module) if self.crosses and not self.buffers.due else frozenset()
        entry = None if refusal else self.programs.entry(skeleton, tensors, modes, apart)
        state = state_of(self.ranks.device)
        drawing = (
            state,
            hash(skeleton),
            tuple(t.shape for t in tensors),
            entry.modes if entry else modes_of(self.module),
        )
        agreed = self._agree(entry, tensors, sync, self.draws.way(drawing)[0])
        buffers = entry.buffers if entry else list(self.module.buffers())
        if many and agreed.on_any & CallFlag.DUE:
            self.buffers.share(buffers)
        if entry is not None and agreed.builds:
            self.programs.build(entry, args, kwargs)
        cause = refusal or agreed.obstacle or (entry.refusal if entry else None)
        if cause or entry is None or entry.runner is None:
            output, updates = self._fall_back(args, kwargs, sync, cause or "", agreed.way), True
            if state_of(self.ranks.device) != state:
                self.draws.note(drawing, Way.UNFUSED if self._draws_as_ddp else Way.PLAIN)
            buffers = list(self.module.buffers())
        else:
            output, updates = self._run(entry, tensors, sync, agreed, drawing), bool(entry.runner.apart)
            output = apply_edits(output, own_arguments) if type(output) is Edited else output
        self.buffers.due = bool(agreed.on_any & CallFlag.TRAINS) and sync
        if many and self.is_data_parallel and self.buffers.due and updates:
            self.buffers.remember(buffers)
        return output

    @property
    def _draws_as_ddp(self) -> bool:
        """Whether an unfused program draws what the plain model does."""
        return self.plan.choices.stays_home and self.plan.fragments == 1

    def _evaluate_alone(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        if self.buffers.due:
            self.noticeboard.share(list(self.module.buffers()))
            self.buffers.due = False
        return self.module(*args, **kwargs)

    def _agree(self, entry: Entry | None, tensors: list[Tensor], sync: bool, way: Way) -> Agreed:
        """Collective, and all ranks come to the same."""
        world, replicas, trains = self.ranks.world, self.plan.replicas, torch.is_grad_enabled()
        runner = entry.runner if entry else None
        parameters = entry.parameters if entry else list(self.module.parameters())
        hooked = trains and replicas > 1 and has_hooks(parameters)
        flags = (
            CallFlag.SYNC * sync
            + CallFlag.WILLING * (entry is not None and self.programs.worth_building(entry))
            + CallFlag.MOVED
            * (runner is not None and runner.needs_recording(self._reduces(sync, self.gradients.hooked)))
            + CallFlag.DUE * self.buffers.due
            + CallFlag.TRAINS * trains
            + CallFlag.HOOKED * hooked
            + CallFlag.OWN_GRADIENTS * bool(self.gradients.own and not self.gradients.suits_ddp)
        )
        digest, serial = (entry.digest, entry.serial) if entry else (0, 0)
        batch = checksum(tensors) ^ digest if replicas < world.size else 0
        weights = norms_of(parameters) if self.crosses and not self.job.splits else []
        mine = digest, serial, flags + (self.job.pool.state << 8) + (way << 12), batch, history.checksum_of(weights)
        rows = history.agree(self.ranks, "a forward call", mine, wait=False)
        digests, serials, words, batches, sums = zip(*rows, strict=True)
        self.noticeboard.calls += 1
        run = world.size // replicas
        if odd := [rank for rank in range(world.size) if batches[rank] != batches[rank - rank % run]]:
            raise LayerwiseError(
                f"Ranks {odd[0] - odd[0] % run} and {odd[0]} form one replica but passed different batches, or are "
                "in different modes. Give the sampler `model.replica` and `model.replicas`, and seed any augmentation "
                "by the replica."
            )
        on_any, on_all = functools.reduce(operator.or_, words), functools.reduce(operator.and_, words)
        if (on_any ^ on_all) & CallFlag.SYNC:
            raise LayerwiseError("Only some ranks are inside `no_sync`. Enter it on all of them or on none.")
        self.job.pool.settle([word >> 8 & 15 for word in words])
        self.gradients.irregular |= bool(on_any & CallFlag.OWN_GRADIENTS)
        if on_any & CallFlag.TRAINS:
            was_hooked, self.gradients.hooked = self.gradients.hooked, bool(on_any & CallFlag.HOOKED)
            on_any |= CallFlag.MOVED * (was_hooked != self.gradients.hooked)
        way = Way(words[0] >> 12) if len({word >> 12 for word in words}) == 1 else Way.NEW
        builds = entry is not None and (len(set(serials)) > 1 or not entry.serial)
        obstacle = None
        if entry is None or len(set(digests)) > 1:
            obstacle = "the ranks' shapes or modes differ"
        elif on_any & CallFlag.HOOKED and not self.is_data_parallel:
            obstacle = "a parameter has a hook, which must see the rank's own gradient"
        elif len(set(sums)) > 1 and self._weights_differ(weights):
            obstacle = "the ranks' weights differ"
        elif way is Way.PLAIN:
            obstacle = "it must repeat the random draws of an earlier call that did so"
        elif builds and not on_all & CallFlag.WILLING and way is Way.NEW:
            obstacle = f"what it reads keeps changing: {entry.changed}" if entry.changed else "its shapes keep changing"
        return Agreed(on_any, on_all, way, obstacle, builds and not obstacle)

    def _weights_differ(self, mine: list[history.Sketch]) -> bool:
        first, *others = self.ranks.world.exchange("a forward call", mine)
        return not all(history.are_close(first, other) for other in others)

    def _reduces(self, sync: bool, hooked: bool) -> bool:
        """Whether a program reduces its gradients. With one replica, a rank's own gradient is the mean."""
        return (sync and not hooked) or self.plan.replicas == 1

    def _run(self, entry: Entry, tensors: list[Tensor], sync: bool, agreed: Agreed, drawing: Any) -> Any:
        runner, reduces = entry.runner, self._reduces(sync, self.gradients.hooked)
        assert runner is not None
        if agreed.way is Way.FUSED and runner.random:
            runner = self._as_before(runner, self.draws.way(drawing)[1]())
        users, given = runner.given(tensors)
        due = not runner.optimised and self._worth_optimising(runner, tensors)
        if due:
            self.programs.optimised += 1
            runner.optimise(given)
        if self.ranks.device.type == "cuda":
            if (due or agreed.on_any & CallFlag.MOVED) and runner.optimised and not self.job.pool.busy:
                fitted = recording.record_within_budget(runner, given, reduces, self.setup.builder, self.module)
                self.programs.replace(runner, fitted)
                runner = fitted
            elif not runner.graphed:
                recording.make_room(self.job, runner.program.peak_bytes)
        call = ProgramCall(runner, users, given, fused=not (runner.random and agreed.way is Way.UNFUSED))
        if runner.random:
            self.draws.note(drawing, Way.FUSED if call.executor.fused else Way.UNFUSED, weakref.ref(entry))
        self.buffers.updated |= runner.apart
        return trees.unflatten(runner.program.graph.skeleton, iter(call.run(sync, reduces)))

    def _as_before(self, runner: Runner, earlier: Entry | None) -> Runner:
        """The fused program that drew from this state, if the model is as it was. Collective."""
        same = earlier is not None and earlier.runner not in (None, runner) and earlier.guards.hold()
        if self.ranks.world.on_any("a forward call", not same) or earlier is None or earlier.runner is None:
            return runner
        if torch.is_grad_enabled():
            raise cannot_repeat("other tensors require a gradient now")
        return earlier.runner

    def _worth_optimising(self, runner: Runner, tensors: list[Tensor]) -> bool:
        planned = [tensor.shape for tensor in tensors] == self.setup.example_shapes and bool(runner.program.backward)
        return self.programs.optimised < MOST_OPTIMISED and (planned or runner.calls >= CALLS_BEFORE_OPTIMISING)

    def _fall_back(self, args: Sequence[Any], kwargs: Mapping[str, Any], sync: bool, cause: str, way: Way) -> Any:
        plan = self.plan
        if way is Way.FUSED or (way is Way.UNFUSED and not self._draws_as_ddp):
            raise cannot_repeat(cause)
        plain_bytes = (plan.baselines.get("data") or {}).get("peak_bytes", 0)
        if torch.is_grad_enabled() and plain_bytes > plan.memory_bytes:
            raise LayerwiseError(
                f"No program serves this call ({cause}), and the plain model would need about "
                f"{format_bytes(plain_bytes)} of the {format_bytes(plan.memory_bytes)} allowed. "
                "Remove the cause, or raise `memory`."
            )
        self.job.warn(fallback.message(cause))
        recording.make_room(self.job, plain_bytes)
        return self.plain(args, kwargs, sync)


def cannot_repeat(cause: str) -> LayerwiseError:
    return LayerwiseError(
        f"This call starts from the random state of an earlier one, but cannot repeat its draws, because {cause}. Make "
        'both calls alike, or plan with strategy="data" and fuse=False.'
    )


def warn_once(warned: set[str], message: str) -> None:
    if message not in warned:
        warned.add(message)
        warnings.warn(message, FallbackWarning, stacklevel=2)


@torch.no_grad()
def norms_of(parameters: Sequence[Tensor]) -> list[history.Sketch]:
    """Enough to tell that the ranks' copies have gone apart."""
    floats = [parameter for parameter in parameters if parameter.is_floating_point() and parameter.numel()]
    norms = torch.stack(_torch.norms(floats, 2, torch.float64)).tolist() if floats else []
    return [(0, norm, 1e-6) for norm in norms]
