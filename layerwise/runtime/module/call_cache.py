"""The programs that a model has for the calls it gets. There are never many, and all ranks have the same."""

import itertools
import weakref
import zlib
from collections import OrderedDict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from layerwise import _torch
from layerwise.errors import CaptureError, LayerwiseError
from layerwise.graph.capture import Upcoming, Within, capture
from layerwise.graph.capture.fingerprint import fingerprint
from layerwise.graph.capture.guards.places import Guards
from layerwise.graph.capture.selection import keys_for_call
from layerwise.graph.ir import Graph
from layerwise.graph.trees import first_places
from layerwise.runtime.module.job import Job
from layerwise.runtime.module.runner import Runner
from layerwise.runtime.split.tensor import SplitTensor

MOST_PROGRAMS = 16
MOST_OPTIMISED = 6  # fused and captured; compiled code is never unloaded, so this counts over the whole run
MOST_WAITING = 256
MOST_GUARDED = 64  # kinds of call that have been captured, whether or not that gave a program
FREE_BUILDS = 8  # later ones are earned: a call must have come three times, and builds stay rare
CALLS_PER_BUILD = 25


@dataclass(eq=False)
class Entry:
    """One kind of call: its arguments' structure and shapes, the modes, and the Python state that it reads."""

    call: Hashable  # without that state
    digest: int  # the same on every rank for the same kind
    modes: int
    parameters: Sequence[Tensor]
    buffers: Sequence[Tensor]
    apart: frozenset[str]
    changed: str = ""  # a place that made it another kind than one that has been captured
    witnesses: Sequence["weakref.ref[Any]"] = ()  # the objects in those places, which its key has by address
    guards: Guards = field(default_factory=Guards)
    seen: int = 0
    serial: int = 0  # which build gave `runner` or `refusal`
    fingerprint: str = ""
    runner: Runner | None = None
    refusal: str | None = None


def digest(value: object) -> int:
    text = repr(value).encode()
    return zlib.crc32(text) << 30 ^ zlib.adler32(text)


def modes_of(module: nn.Module) -> int:
    return digest([part.training for part in module.modules()])


def refuse_new_parameters(module: nn.Module, job: Job) -> None:
    for name, parameter in module.named_parameters() if job.splits else ():
        if not isinstance(parameter, SplitTensor):
            raise LayerwiseError(
                f"Parameter '{name}' was added or replaced after `parallelize`. Change the model before, or copy "
                "new values into the parameter that is there."
            )


class Programs:
    def __init__(self, module: nn.Module, job: Job, path: str | None = None) -> None:
        self.model, self.path = job.gradients.module, path  # of which `module` may be a part
        self.module, self.job, self.builder, self.compact = module, job, job.setup.builder, job.plan.compact
        self.captured: list[Entry] = []  # the most recently used last
        self.waiting: OrderedDict[Hashable, Entry] = OrderedDict()
        self.calls = self.builds = self.optimised = 0

    def entry(self, skeleton: Hashable, tensors: list[Tensor], ambient: Hashable, apart: frozenset[str]) -> Entry:
        grad = torch.is_grad_enabled()
        forms = tuple((type(t), t.shape, t.dtype, t.requires_grad and grad, *vars(t)) for t in tensors)
        shared = skeleton, first_places(tensors), forms, ambient, tuple(sorted(apart))
        call = shared, tuple(t.stride() for t in tensors)
        self.calls += 1
        for index in reversed(range(len(self.captured))):
            if (entry := self.captured[index]).call == call and entry.guards.hold():
                self.captured.append(self.captured.pop(index))
                break
        else:
            entry = self._new_kind(call, shared, apart)
        entry.seen += 1
        return entry

    def _new_kind(self, call: Hashable, shared: Hashable, apart: frozenset[str]) -> Entry:
        named = dict(self.module.named_parameters())
        refuse_new_parameters(self.module, self.job)
        self.job.gradients.watch(named.values())
        nearest = next((entry for entry in reversed(self.captured) if entry.call == call), None)
        differences = list(nearest.guards.differences()) if nearest else []
        modes, trained = modes_of(self.module), [(p.requires_grad, p.dtype) for p in named.values()]
        kind = digest((shared, trained, modes))
        key = call, kind, hash(tuple((place.name, value) for place, value in differences))
        entry = self.waiting.pop(key, None) or Entry(call, kind, modes, (), (), apart)
        if not all(witness() is not None for witness in entry.witnesses):  # only its address has come again
            entry.seen = 0
        objects = (place.get() for place, _ in differences if not place.measured)
        entry.witnesses = [weakref.ref(each) for each in objects if type(each).__weakrefoffset__]
        entry.parameters, entry.buffers = list(named.values()), list(self.module.buffers())
        entry.changed = str(differences[0][0]) if differences else ""
        for earlier in itertools.islice(reversed(self.waiting.values()), 1):  # so that it keeps no tensor alive
            earlier.parameters = earlier.buffers = ()
        self.waiting[key] = entry
        if len(self.waiting) > MOST_WAITING:
            self.waiting.popitem(last=False)
        return entry

    def worth_building(self, entry: Entry) -> bool:
        earned = entry.seen >= 3 and self.builds < 2 * FREE_BUILDS + self.calls // CALLS_PER_BUILD
        return entry.serial > 0 or self.builds < FREE_BUILDS or earned

    def build(self, entry: Entry, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        """Collective."""
        device, upcoming, graph, refusal = self.job.ranks.device, Upcoming(entry.apart), None, None
        keys = keys_for_call(self.module, self.job.plan.options) if self.path is None else None
        try:
            within = None if self.path is None else Within.of(self.model, self.path)
            graph = capture(
                self.module, args, kwargs, device, torch.is_grad_enabled(), self.compact, upcoming, within, outputs=keys
            )
        except CaptureError as error:
            refusal = str(error)
        mine = fingerprint(graph) if graph else ""
        twin = next(
            (old for old in self.captured if graph and old.fingerprint == mine and self._serves(old, entry, graph)),
            None,
        )
        refusals, fingerprints, twins = zip(
            *self.job.ranks.world.exchange("a forward call", (refusal, mine, twin and twin.serial)), strict=True
        )
        _torch.forget_fake_shapes()
        refusal = next(filter(None, refusals), None)
        if refusal is None and len(set(fingerprints)) > 1:
            refusal = "it computes different things on different ranks"
        runner = None
        if refusal is None and graph is not None:
            reuses = twin is not None and len(set(twins)) == 1
            runner = twin.runner if twin and reuses else Runner(self.builder(graph, None), self.model, self.job)
        self.builds += 1
        entry.runner, entry.refusal, entry.fingerprint, entry.serial = runner, refusal, mine, self.builds
        entry.guards = upcoming.guards
        entry.witnesses = ()
        self.waiting = OrderedDict((key, other) for key, other in self.waiting.items() if other is not entry)
        self.captured = [*(other for other in self.captured if other is not entry), entry][-MOST_GUARDED:]
        if len(runners := self.runners()) > MOST_PROGRAMS:
            dropped = min(runners, key=lambda runner: runner.optimised)
            self.captured = [other for other in self.captured if other.runner is not dropped]

    def _serves(self, old: Entry, entry: Entry, graph: Graph) -> bool:
        """Whether the state that changed since `old` was captured has turned out not to matter."""
        if old.runner is None or old.call != entry.call:
            return False
        theirs = old.runner.program.source
        tensors = [*entry.parameters, *entry.buffers, *(value.data for value in graph.inputs)]
        same = list(map(id, tensors)) == list(
            map(id, [*old.parameters, *old.buffers, *(v.data for v in theirs.inputs)])
        )
        # Compiled code has frozen whatever a layer's own Python read.
        return same and theirs.skeleton == graph.skeleton and not any(layer.runs_python for layer in graph.layers)

    def runners(self) -> list[Runner]:
        """The most recently used last."""
        return list(dict.fromkeys(entry.runner for entry in reversed(self.captured) if entry.runner is not None))[::-1]

    def replace(self, old: Runner, new: Runner) -> None:
        for entry in self.captured:
            entry.runner = new if entry.runner is old else entry.runner
