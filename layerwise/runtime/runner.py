"""One program on one rank, as a differentiable function of the call's tensors and the parameters."""

import contextlib
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from layerwise import _torch
from layerwise.errors import LayerwiseError, first_line
from layerwise.graph.ir import Value
from layerwise.graph.operators import tensors_in
from layerwise.program.tasks import Program, Task
from layerwise.runtime import fusion
from layerwise.runtime.accumulation import Unsynced
from layerwise.runtime.direct_uses import DirectUses
from layerwise.runtime.executor import Executor
from layerwise.runtime.graphs import Graphed, Pool, addresses
from layerwise.runtime.lanes import Links
from layerwise.runtime.parameters import SplitTensor, local, wrap_like
from layerwise.runtime.ranks import Ranks
from layerwise.runtime.steps import Call
from layerwise.runtime.streams import Rates
from layerwise.runtime.tape import NotReplayableError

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
    unsynced: Unsynced
    direct: DirectUses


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
        job.direct.watch(module.parameters())
        self.reach = reach(program)
        saved = {slot.base for task in program.backward for slot in task.reads}
        self.checked = [
            value for value, slot in program.given.items() if slot in saved and value.kind in ("input", "parameter")
        ]
        exposed = saved.union(program.given.values())
        self.copied = [slot.base in exposed or slot.view_of is not None for slot in program.outputs]
        self.reseeds = any(layer.random for layer in graph.layers) and not program.is_data_parallel

    def optimise(self, given: dict[Value, Tensor]) -> None:
        self.optimised = True
        if self.job.fuse:
            try:
                fusion.fuse(self.executor, given)
            except Exception as error:
                self.job.warn(
                    f"Compiling failed ({type(error).__name__}: {first_line(error)}), so kernels run unfused."
                )
            self.job.ranks.world.agree("compiling", patient=True)

    def given(self, tensors: Sequence[Tensor]) -> tuple[dict[Value, Tensor], dict[Value, Tensor]]:
        """The tensors as the user has them, and as this rank computes with them."""
        inputs = self.program.graph.inputs
        strays = [value.data.to(self.executor.device) for value in inputs[len(tensors) :] if value.data is not None]
        whole = {**dict(zip(inputs, (*tensors, *strays), strict=True)), **self.state}
        if not self.job.splits and SplitTensor not in map(type, tensors):
            return whole, whole
        return whole, {value: local(tensor) for value, tensor in whole.items()}

    def needs_recording(self, sync: bool) -> bool:
        if not self.optimised or self.executor.device.type != "cuda" or self.recordings > MOST_RECORDINGS:
            return False
        graphed = self.graphed.get(self._mode(sync))
        shards = map(local, self.state.values()) if self.job.splits else self.state.values()
        return graphed is None or graphed.addresses != list(map(Tensor.data_ptr, shards))

    def _mode(self, sync: bool) -> tuple[bool, bool]:
        defers = bool(self.job.unsynced.buckets(self.program))
        return sync or not defers, sync and defers and bool(self.job.unsynced.pending)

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
            carry = job.unsynced.templates(self.executor) if mode[1] else {}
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

    def __call__(self, whole: dict[Value, Tensor], given: dict[Value, Tensor], sync: bool) -> list[Tensor]:
        self.calls += 1
        if not self.program.output_gradients:
            with torch.no_grad():
                return self.forward(given, sync)[0]
        self.job.direct.arm()
        saved = list(itertools.filterfalse(Tensor.is_inference, map(whole.__getitem__, self.checked)))
        return tensors_in(Differentiable.apply(self, given, sync, saved, *map(whole.__getitem__, self.trained)))

    def forward(self, given: dict[Value, Tensor], sync: bool) -> tuple[list[Tensor], Any]:
        graphed = None if self.job.pool.busy else self.graphed.get(self._mode(sync))
        if graphed is not None and not graphed.graphs:
            graphed.capture(graphed.streams)
        with (
            own_random_numbers(self.job.ranks.rank, self.executor.device) if self.reseeds else contextlib.nullcontext()
        ):
            if graphed is not None:
                outputs, lease = graphed.forward(given)
                return outputs, (graphed, lease)
            call = self.executor.new_call(sync)
            outputs = self.executor.forward(call, {value: tensor.detach() for value, tensor in given.items()})
        return [t.clone() if copied else t.detach() for t, copied in zip(outputs, self.copied, strict=True)], call

    def backward(self, state: Any, sync: bool, gradients: Sequence[Tensor | None]) -> list[Tensor | None]:
        program, unsynced = self.program, self.job.unsynced
        seeds = [gradients[index] for index in program.output_gradients]
        reached = self._reached([seed is not None for seed in seeds])
        all_reached = len(reached) == len(self.trained)
        parameters = self.parameters if all_reached else {v: p for v, p in self.parameters.items() if v in reached}
        carries = isinstance(state, Call) or bool(state[0].carry)
        carry: dict[Task, Tensor] = unsynced.settle(self.executor, parameters, carries) if sync else {}
        if isinstance(state, Call):
            state.carried = carry
            shapes = (program.graph.outputs[index] for index in program.output_gradients)
            device = self.executor.device
            full = [
                torch.zeros(v.shape, dtype=v.dtype, device=device) if s is None else s
                for s, v in zip(seeds, shapes, strict=True)
            ]
            found = self.executor.backward(state, full)
        else:
            found = state[0].backward(seeds, carry)
        if not sync:
            unsynced.note(program, parameters)
        means: Iterable[Tensor | None] = found
        if self.job.splits or not all_reached:
            pairs = zip(self.trained, found, strict=True)
            means = (wrap_like(parameters[v], g) if v in parameters else g if v in reached else None for v, g in pairs)
        return self.job.direct.hand_over(map(self.state.get, self.trained), means)

    def _reached(self, used: list[bool]) -> set[Value]:
        """A parameter that only unused outputs depend on gets no gradient, unless another rank used one."""
        if all(len(values) == len(self.trained) for values in self.reach):
            return self.reach[0]
        if self.job.ranks.world.size > 1:
            mask = sum({1 << index % 62 for index, flag in enumerate(used) if flag})
            masks = self.job.ranks.world.agree("a backward pass", (mask,))
            used = [any(other >> index % 62 & 1 for other, *_ in masks) for index in range(len(used))]
        return set().union(*(values for values, flag in zip(self.reach, used, strict=True) if flag))


class Differentiable(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, runner: Runner, given: dict[Value, Tensor], sync: bool, saved: list[Tensor], *_: Tensor
    ) -> Any:
        outputs, ctx.state = runner.forward(given, sync)
        ctx.runner, ctx.sync = runner, sync
        ctx.saved, ctx.versions = saved, _torch.versions(saved)
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(*(t for i, t in enumerate(outputs) if i not in runner.program.output_gradients))
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> Any:
        if torch.is_grad_enabled() or ctx.state is None:
            raise LayerwiseError(
                "A parallel model's forward has one plain backward: `create_graph` and `retain_graph` do not reach "
                "into it. Add the losses up, or call the model again."
            )
        if _torch.versions(ctx.saved) != ctx.versions:
            raise LayerwiseError("A parameter or input changed in place between forward and backward. Change it after.")
        state, ctx.state, ctx.saved = ctx.state, None, None
        return None, None, None, None, *ctx.runner.backward(state, ctx.sync, gradients)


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


@contextlib.contextmanager
def own_random_numbers(rank: int, device: torch.device, seed: int | None = None) -> Iterator[None]:
    """Ranks that the user seeded alike still draw different shards, and stay alike afterwards."""
    seed = (int(torch.randint(2**62, (), device="cpu")) if seed is None else seed) + rank * 0x9E3779B1
    generator = torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator
    state = generator.get_state()
    generator.manual_seed(seed)
    try:
        yield
    finally:
        generator.set_state(state)
