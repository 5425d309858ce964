"""Chooses the parts from the top down: a module that cannot be captured runs eagerly, and its calls are tried."""

import contextlib
import inspect
import linecache
import traceback
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from layerwise import _torch
from layerwise.errors import CaptureError
from layerwise.graph.capture import Within, capture
from layerwise.graph.capture.guards.origins import INSTALLED, PACKAGES, STANDARD
from layerwise.graph.ir import Graph
from layerwise.graph.parts.survey import Visit, survey


@dataclass
class FoundPart:
    path: str
    graph: Graph
    flops: float
    checkpointed: bool


@dataclass
class EagerModule:
    """With what the calls within it do that are neither parts nor listed themselves."""

    cause: str
    line: str
    flops: float = 0


@dataclass
class Division:
    """A model's example call, in parts and eager code."""

    calls: list[FoundPart] = field(default_factory=list)
    eager: dict[str, EagerModule] = field(default_factory=dict)  # by path
    parameters: dict[str, None] = field(default_factory=dict)  # those that eager code uses
    saved_bytes: int = 0  # by eager code, for backward
    sparse: bool = False  # some parameter gets a sparse gradient
    writes: bool = False  # to a parameter
    aliased: bool = False  # a parameter's memory is used through another tensor
    stopped: str | None = None  # why the rest of the call could not be seen
    unseen_share: float = 0  # of the parameters' elements, in that rest

    @property
    def eager_flops(self) -> float:
        return sum(module.flops for module in self.eager.values())

    def share(self, flops: float) -> float:
        """Of the whole call. What could not be seen counts by its parameters."""
        total = self.eager_flops + sum(call.flops for call in self.calls)
        return flops / total * (1 - self.unseen_share) if total else 0.0

    @property
    def eager_share(self) -> float:
        return min(self.share(self.eager_flops) + self.unseen_share, 1.0) if self.calls else 1.0


def has_weights(module: nn.Module) -> bool:
    """Whether a program may be worth its call. A lone normalisation or activation is quicker as it is."""
    has_children = next(module.children(), None) is not None
    return any(has_children or parameter.ndim > 1 for parameter in module.parameters())


def divide(
    model: nn.Module,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    device: torch.device,
    compact: bool,
    refusal: CaptureError,
) -> Division:
    """`refusal` is that of the whole model."""
    seen = survey(model, args, kwargs, device)
    division = Division(eager={"": EagerModule(str(refusal), line_of(refusal, model))})
    division.sparse, division.writes, division.stopped = seen.sparse, seen.writes, seen.stopped
    division.aliased = seen.aliased
    within = Within.of(model, "")

    def place(visit: Visit, owner: EagerModule) -> None:
        flops = sum(each.flops for each in visit.walk())
        tried = flops or has_weights(visit.module)
        if tried if visit.path else visit is not seen.around_all and _torch.has_own_hooks(model):
            try:
                with autocast_as(visit, device):
                    call = *visit.arguments(), device, visit.grad_enabled, compact
                    graph = capture(visit.module, *call, within=replace(within, path=visit.path))
                if graph.layers:
                    division.calls.append(FoundPart(visit.path, graph, flops, visit.checkpointed))
                    return
            except CaptureError as error:
                owner = division.eager.setdefault(visit.path, EagerModule(str(error), line_of(error, visit.module)))
        owner.flops += visit.flops
        division.saved_bytes += visit.saved_bytes
        division.parameters |= visit.parameters
        for inner in visit.within:
            place(inner, owner)

    place(seen.around_all, division.eager[""])
    if seen.stopped:
        reached = {name for visit in seen.around_all.walk() for name in visit.parameters}
        reached |= {value.name for call in division.calls for value in call.graph.parameters}
        sizes = {name: parameter.numel() for name, parameter in model.named_parameters()}
        division.unseen_share = sum(sizes[name] for name in sizes.keys() - reached) / max(sum(sizes.values()), 1)
    return division


def autocast_as(visit: Visit, device: torch.device) -> contextlib.AbstractContextManager[Any]:
    return torch.autocast(device.type, visit.autocast, enabled=visit.autocast is not None)


def line_of(error: BaseException, module: nn.Module) -> str:
    """The innermost line of the model's own code that `error` came through, or else the start of a hook or forward."""
    for filename, number in places(error, module):
        is_python = filename.startswith(STANDARD) and not filename.startswith(INSTALLED)
        if not is_python and not filename.startswith(PACKAGES):
            return f"{Path(filename).name}:{number}: {linecache.getline(filename, number).strip()}"[:200].rstrip(": ")
    return ""


def places(error: BaseException, module: nn.Module) -> Iterator[tuple[str, int]]:
    if isinstance(error, CaptureError) and error.line:
        yield error.line
    frames = [frame for each in (error, error.__cause__) if each for frame in traceback.extract_tb(each.__traceback__)]
    yield from ((frame.filename, frame.lineno or 0) for frame in reversed(frames))
    tables = (getattr(each, name) for each in module.modules() for name in _torch.HOOKS)
    hooks = [*_torch.global_hooks(), *(hook for table in tables for hook in table.values())]
    for function in (*hooks * ("hook" in str(error)), module.forward):
        if code := getattr(inspect.unwrap(function), "__code__", None):
            yield code.co_filename, code.co_firstlineno
