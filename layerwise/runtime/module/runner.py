"""One program on one rank: it runs as it is, fused, or from CUDA graphs."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from layerwise.errors import first_line
from layerwise.graph.ir import Value
from layerwise.program.tasks import Program, Task
from layerwise.runtime.cuda.graphs import Graphed, Pool, addresses
from layerwise.runtime.cuda.streams import Rates
from layerwise.runtime.cuda.tape import NotReplayableError
from layerwise.runtime.execute import fusion
from layerwise.runtime.execute.bind import Call
from layerwise.runtime.execute.executor import Executor
from layerwise.runtime.module import replay
from layerwise.runtime.module.accumulation import Gradients
from layerwise.runtime.module.own.draws import own_random_numbers
from layerwise.runtime.ranks.groups import Ranks
from layerwise.runtime.ranks.lanes import Links
from layerwise.runtime.split.tensor import SplitTensor, local

MOST_RECORDINGS = 8  # a loop that keeps moving the parameters is better off without graphs


@dataclass
class Job:
    """What the runners of one model share."""

    ranks: Ranks
    links: Links
    splits: bool  # the parameters are split tensors
    fuse: bool
    streams: int | None
    memory_bytes: int
    budgeted: bool  # the user gave `memory_bytes`
    rates: Rates
    warn: Callable[[str], None]
    pool: Pool
    gradients: Gradients


class Runner:
    def __init__(self, program: Program, module: nn.Module, job: Job) -> None:
        self.program, self.job, graph = program, job, program.graph
        self.executor = Executor(program, job.links)
        self.optimised = False
        self.graphed: dict[tuple[bool, bool], Graphed] = {}
        self.recordings = 0
        self.calls = 0
        named: dict[str, Tensor] = {**dict(module.named_parameters()), **dict(module.named_buffers())}
        self.state = {value: named[value.name] for value in (*graph.parameters, *graph.buffers)}
        self.trained = list(program.gradients)
        self.parameters = {value: self.state[value] for value in self.trained if value.kind == "parameter"}
        self.reach = reach(program)
        saved = {slot.base for task in program.backward for slot in task.reads}
        self.checked = [
            value for value, slot in program.given.items() if slot in saved and value.kind in ("input", "parameter")
        ]
        exposed = saved.union(program.given.values())
        self.copied = [slot.base in exposed or slot.view_of is not None for slot in program.outputs]
        self.random = any(layer.random for layer in graph.layers)
        self.kept = replay.buffers_to_keep(program.source)
        self.apart = {buffer.name for buffer, final in graph.updates if not final.shared}  # after the call
        changing = dict(graph.updates)
        self.constant = [t for value, t in self.state.items() if value not in changing and not t.is_inference()]

    @functools.cached_property
    def unfused(self) -> Executor:
        return Executor(self.program, self.job.links)

    def optimise(self, given: dict[Value, Tensor]) -> None:
        self.optimised = True
        # Fused code draws in its own way, which a later call with gradients could not repeat.
        if self.job.fuse and (self.program.backward or not self.random):
            try:
                fusion.fuse(self.executor, given, self.job.memory_bytes)
            except Exception as error:
                self.job.warn(
                    f"Compiling failed ({type(error).__name__}: {first_line(error)}), so kernels run unfused."
                )
            self.job.ranks.world.agree("compiling", patient=True)

    def given(self, tensors: Sequence[Tensor]) -> tuple[dict[Value, Tensor], dict[Value, Tensor]]:
        """The tensors as the user has them, and as this rank computes with them."""
        inputs = self.program.graph.inputs
        strays = [value.data.to(self.executor.device) for value in inputs[len(tensors) :] if value.data is not None]
        users = {**dict(zip(inputs, (*tensors, *strays), strict=True)), **self.state}
        if not self.job.splits and SplitTensor not in map(type, tensors):
            return users, users
        return users, {value: local(tensor) for value, tensor in users.items()}

    def needs_recording(self, sync: bool) -> bool:
        if not self.optimised or self.executor.device.type != "cuda" or self.recordings > MOST_RECORDINGS:
            return False
        graphed = self.graphed.get(self._mode(sync))
        shards = map(local, self.state.values()) if self.job.splits else self.state.values()
        return graphed is None or graphed.addresses != list(map(Tensor.data_ptr, shards))

    def _mode(self, sync: bool) -> tuple[bool, bool]:
        defers = bool(self.job.gradients.buckets(self.program))
        return sync or not defers, sync and defers and bool(self.job.gradients.partial)

    def record(self, given: dict[Value, Tensor], sync: bool) -> None:
        """Collective."""
        job, mode = self.job, self._mode(sync)
        job.pool.release()
        self.graphed = {m: g for m, g in self.graphed.items() if m != mode and g.addresses == addresses(given)}
        # Parameters may move, and `retune` may be called, on one rank alone.
        counts, kept = zip(*job.ranks.world.agree("capturing", (self.recordings, len(self.graphed))), strict=True)
        self.recordings = max(counts) + 1
        if len(set(kept)) > 1 or self.recordings > MOST_RECORDINGS:
            self.graphed = {}
        if self.recordings > MOST_RECORDINGS:
            job.warn("The parameters keep moving to new memory, so the model runs without CUDA graphs.")
            return
        fault, graphed = "", None
        try:
            carry = job.gradients.templates(self.executor) if mode[1] else {}
            graphed = Graphed(
                self.executor,
                job.pool,
                {v: t.detach() for v, t in given.items()},
                mode[0],
                carry,
                2 * self.program.peak_bytes > job.memory_bytes,
            )
            graphed.plan(job.rates)
        except NotReplayableError as error:
            fault = str(error)
        if (fault := max(job.ranks.world.exchange("capturing", fault))) or graphed is None:
            self.recordings = MOST_RECORDINGS + 1
            self.graphed = {}
            job.warn(f"The model runs without CUDA graphs: {fault}.")
            return
        known = job.streams or next((other.streams for other in self.graphed.values()), None)
        graphed.capture(known or graphed.choose_streams(job.memory_bytes, job.budgeted))
        self.graphed[mode] = graphed

    def forward(
        self, executor: Executor, given: dict[Value, Tensor], reduces: bool, graphs: bool = True
    ) -> tuple[list[Tensor], Any]:
        graphs = graphs and executor is self.executor and not self.job.pool.busy
        graphed = self.graphed.get(self._mode(reduces)) if graphs else None
        if graphed is not None and not graphed.graphs:
            graphed.capture(graphed.streams)
        reseeds = self.random and not self.program.stays_home
        with own_random_numbers(self.job.ranks.rank, executor.device) if reseeds else contextlib.nullcontext():
            if graphed is not None:
                outputs, lease = graphed.forward(given)
                return outputs, (graphed, lease)
            call = executor.new_call(reduces)
            outputs = executor.forward(call, {value: tensor.detach() for value, tensor in given.items()})
        return [t.clone() if copied else t.detach() for t, copied in zip(outputs, self.copied, strict=True)], call

    def backward(
        self, executor: Executor, state: Any, seeds: Sequence[Tensor | None], carry: dict[Task, Tensor]
    ) -> list[Tensor]:
        if not isinstance(state, Call):
            return state[0].backward(seeds, carry)  # type: ignore[no-any-return]
        state.carried = carry
        shapes = (self.program.graph.outputs[index] for index in self.program.output_gradients)
        full = [
            torch.zeros(v.shape, dtype=v.dtype, device=executor.device) if s is None else s
            for s, v in zip(seeds, shapes, strict=True)
        ]
        return executor.backward(state, full)

    def reached(self, used: list[bool], alone: bool = False) -> set[Value]:
        """A parameter that only unused outputs depend on gets no gradient, unless another rank used one."""
        if all(len(values) == len(self.trained) for values in self.reach):
            return self.reach[0]
        if self.job.ranks.world.size > 1 and not alone:
            mask = sum({1 << index % 62 for index, flag in enumerate(used) if flag})
            masks = self.job.ranks.world.agree("a backward pass", (mask,))
            used = [any(other >> index % 62 & 1 for other, *_ in masks) for index in range(len(used))]
        return set().union(*(values for values, flag in zip(self.reach, used, strict=True) if flag))


def reach(program: Program) -> list[set[Value]]:
    """For each output with a gradient, the parameters and inputs that it reaches."""
    found = []
    for seed in program.output_gradients:
        values = {program.source.outputs[seed]}
        for layer in reversed(program.source.layers):
            if not values.isdisjoint(layer.results):
                values.update(layer.operands[index] for index in layer.autograd.trained)
        found.append({value.stored for value in values}.intersection(program.gradients))
    return found
