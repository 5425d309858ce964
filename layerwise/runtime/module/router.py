"""Takes each call of a parallel model: the ranks agree on it, and it goes to a program or to the plain model."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from layerwise import _torch
from layerwise.errors import CaptureError, LayerwiseError
from layerwise.graph import trees
from layerwise.graph.capture.edits import Edited, apply_edits
from layerwise.graph.capture.guards.structure import ambient
from layerwise.graph.capture.selection import keys_for_call, selected
from layerwise.runtime.module import fallback
from layerwise.runtime.module.call_cache import modes_of
from layerwise.runtime.module.handshake import CallFlag, Intent, agree
from layerwise.runtime.module.job import Job
from layerwise.runtime.module.own.alone import Noticeboard, new_name
from layerwise.runtime.module.own.buffers import Buffers
from layerwise.runtime.module.own.draws import Draws, Way, cannot_repeat, state_of
from layerwise.runtime.module.serving import Server
from layerwise.runtime.split import assignment
from layerwise.runtime.split.tensor import SplitTensor
from layerwise.runtime.split.whole import is_gathered
from layerwise.units import format_bytes

WRAPPED_AGAIN = (
    "A parallel model takes DDP's place, so it cannot be wrapped in {} again. Give the plain model to whatever "
    "wraps it, or call the parallel model in a loop of your own."
)


class Router:
    def __init__(self, module: nn.Module, job: Job, name: str | None) -> None:
        self.module, self.job, self.plan, self.ranks = module, job, job.plan, job.ranks
        self.buffers, self.draws = Buffers(job.ranks), Draws()
        self.server = Server(module, job, self.draws)
        self.plain = fallback.Plain(job.gradients, job.plan.replicas, has_programs=not job.plan.fallback)
        self.noticeboard = Noticeboard(name or new_name(job.ranks.world), self.buffers)

    def __call__(self, args: Sequence[Any], kwargs: Mapping[str, Any], sync: bool) -> Any:
        job, programs, many, own_arguments = self.job, self.server.programs, self.ranks.world.size > 1, (args, kwargs)
        if is_gathered(self.module):
            return self.module(*args, **kwargs)
        if job.splits and _torch.inside_ddp():  # as part of a larger module
            raise LayerwiseError(WRAPPED_AGAIN.format("DistributedDataParallel"))
        tensors: list[Tensor] = []
        skeleton, modes, refusal = None, None, self.plan.fallback
        try:
            modes = ambient(self.ranks.device)
            skeleton = trees.flatten((tuple(args), dict(kwargs)), tensors)
            if any(t.device != self.ranks.device or type(t) is SplitTensor for t in tensors) and not refusal:
                here = {id(t): t.full_tensor() if type(t) is SplitTensor else t.to(self.ranks.device) for t in tensors}
                tensors = [here[id(tensor)] for tensor in tensors]
                args, kwargs = trees.moved((tuple(args), dict(kwargs)), here)
        except CaptureError as error:
            refusal = refusal or str(error)
        if many and job.is_data_parallel and not torch.is_grad_enabled() and not self.module.training:
            return self._evaluate_alone(args, kwargs)
        assignment.reconcile(self.ranks)
        apart = self.buffers.apart(self.module) if job.crosses and not self.buffers.due else frozenset()
        entry = None if refusal else programs.entry(skeleton, tensors, modes, apart)
        state = state_of(self.ranks.device)
        drawing = (
            state,
            hash(skeleton),
            tuple(t.shape for t in tensors),
            entry.modes if entry else modes_of(self.module),
        )
        parameters = entry.parameters if entry else list(self.module.parameters())
        way, willing = self.draws.way(drawing)[0], entry is not None and programs.worth_building(entry)
        agreed = agree(job, Intent(entry, tensors, parameters, sync, way, willing, self.buffers.due))
        self.noticeboard.calls += 1
        buffers = entry.buffers if entry else list(self.module.buffers())
        if many and agreed.on_any & CallFlag.DUE:
            self.buffers.share(buffers)
        if entry is not None and agreed.builds:
            programs.build(entry, args, kwargs)
        cause = refusal or agreed.obstacle or (entry.refusal if entry else None)
        if cause or entry is None or entry.runner is None:
            output, updates = self._fall_back(args, kwargs, sync, cause or "", agreed.way), True
            if state_of(self.ranks.device) != state:
                self.draws.note(drawing, Way.UNFUSED if self._draws_as_ddp else Way.PLAIN)
            buffers = list(self.module.buffers())
            output = selected(output, keys_for_call(self.module, self.plan.options))
        else:
            output, updates = self.server.run(entry, tensors, sync, agreed, drawing), bool(entry.runner.apart)
            self.buffers.updated |= entry.runner.apart
            output = apply_edits(output, own_arguments) if type(output) is Edited else output
        self.buffers.due = bool(agreed.on_any & CallFlag.TRAINS) and sync
        if many and job.is_data_parallel and self.buffers.due and updates:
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
        self.job.make_room(plain_bytes)
        return self.plain(args, kwargs, sync)
