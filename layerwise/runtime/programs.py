"""The programs that a model has for the calls it gets. There are never many, and all ranks have the same."""

import operator
import zlib
from collections import OrderedDict
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from layerwise import _torch
from layerwise.errors import CaptureError, LayerwiseError
from layerwise.graph.capture import capture
from layerwise.graph.ir import Graph
from layerwise.graph.trees import first_places
from layerwise.graph.watch import Watch
from layerwise.program.tasks import Program
from layerwise.runtime.parameters import SplitTensor
from layerwise.runtime.runner import Job, Runner

Builder = Callable[[Graph, float | None], Program]  # a graph, and a peak to aim for other than the plan's

MOST_PROGRAMS = 16
MOST_OPTIMISED = 6  # fused and captured; compiled code is never unloaded, so this counts over the whole run
MOST_SIGNATURES = 256
FREE_BUILDS = 8  # later ones are earned: a call must have come three times, and builds stay rare
CALLS_PER_BUILD = 25
TRAINED = operator.attrgetter("requires_grad", "dtype")


@dataclass(eq=False)
class Entry:
    """One kind of call: its arguments' structure and shapes, the modes, and the model's Python state."""

    digest: int  # the same on every rank for the same kind
    watch: Watch | None = None  # with a runner: it keeps alive the objects whose ids are in the key
    seen: int = 0
    serial: int = 0  # which build gave `runner` or `refusal`
    runner: Runner | None = None
    refusal: str | None = None


def digest(value: object) -> int:
    text = repr(value).encode()
    return zlib.crc32(text) << 30 ^ zlib.adler32(text)


def fingerprint(graph: Graph) -> int:
    layers = graph.constants + graph.layers
    made = (*graph.inputs, *graph.parameters, *graph.buffers, *(value for layer in layers for value in layer.results))
    numbers = {value: number for number, value in enumerate(made)}
    ends = [*graph.outputs, *(value for pair in graph.updates for value in pair)]
    wiring = [
        numbers[value.stored] if value.stored in numbers else value.data is not None and value.data.tolist()
        for value in (*(operand for layer in layers for operand in layer.operands), *ends)
    ]
    text = repr(([(layer.name, layer.describe()) for layer in layers], wiring))
    return digest(text.replace(f"index={graph.device.index})", ")"))


class Programs:
    def __init__(self, module: nn.Module, job: Job, builder: Builder, compact: bool) -> None:
        self.module, self.job, self.builder, self.compact = module, job, builder, compact
        self.entries: OrderedDict[Hashable, Entry] = OrderedDict()
        self.calls = self.builds = self.optimised = 0
        self._trained = Hashed(())
        self._look()

    def _look(self) -> None:
        for name, parameter in self.module.named_parameters() if self.job.splits else ():
            if not isinstance(parameter, SplitTensor):
                raise LayerwiseError(
                    f"Parameter '{name}' was added or replaced after `parallelize`. Change the model before, or copy "
                    "new values into the parameter that is there."
                )
        self.watch, self.parameters = Watch(self.module), list(self.module.parameters())
        self.state = Hashed(self.watch.key())
        self.modes = [module.training for module in self.module.modules()]

    def entry(self, skeleton: Hashable, tensors: list[Tensor]) -> Entry:
        if not self.watch.unchanged():
            self._look()
        kind, grad = self.job.ranks.device.type, torch.is_grad_enabled()
        shapes = tuple((type(t), t.shape, t.dtype, t.requires_grad and grad) for t in tensors)
        precision = torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind)
        if (trained := tuple(map(TRAINED, self.parameters))) != self._trained.value:
            self._trained = Hashed(trained)
        call = skeleton, first_places(tensors), shapes, grad, precision
        key = call, tuple(t.stride() for t in tensors), self._trained, self.state
        entry = self.entries.get(key)
        if entry is None:
            entry = self.entries[key] = Entry(digest((call, trained, self.modes)))
            if len(self.entries) > MOST_SIGNATURES:
                del self.entries[next(key for key, old in self.entries.items() if old.runner is None)]
        self.entries.move_to_end(key)
        self.calls += 1
        entry.seen += 1
        return entry

    def worth_building(self, entry: Entry) -> bool:
        earned = entry.seen >= 3 and self.builds < 2 * FREE_BUILDS + self.calls // CALLS_PER_BUILD
        return entry.serial > 0 or self.builds < FREE_BUILDS or earned

    def build(self, entry: Entry, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        """Collective."""
        world, graph = self.job.ranks.world, None
        try:
            graph = capture(self.module, args, kwargs, self.job.ranks.device, torch.is_grad_enabled(), self.compact)
            outcome: int | str = fingerprint(graph)
        except CaptureError as error:
            outcome = str(error)
        outcomes = world.exchange("a forward call", outcome)
        entry.watch = None
        entry.runner, entry.refusal = None, next((o for o in outcomes if isinstance(o, str)), None)
        if entry.refusal is None and len(set(outcomes)) > 1:
            entry.refusal = "it computes different things on different ranks"
        if entry.refusal is None and graph is not None:
            entry.serial, entry.watch = 0, self.watch
            entry.runner = Runner(self.builder(graph, None), self.module, self.job)
        _torch.forget_fake_shapes()
        self.builds += 1
        entry.serial = self.builds
        built = [old for old in self.entries.values() if old.runner is not None]
        if len(built) > MOST_PROGRAMS:
            old = min(built, key=lambda old: old.runner is not None and old.runner.optimised)
            old.runner, old.watch, old.serial, old.seen = None, None, 0, 0


class Hashed:
    """A long tuple that is hashed once."""

    def __init__(self, value: Hashable) -> None:
        self.value, self.hash = value, hash(value)

    def __hash__(self) -> int:
        return self.hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Hashed) and self.hash == other.hash and self.value == other.value
