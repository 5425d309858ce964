"""One call of a program, as a differentiable function of the call's tensors and the parameters."""

import itertools
import zlib
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from layerwise import _torch
from layerwise.errors import LayerwiseError
from layerwise.graph.ir import Value
from layerwise.graph.operators import tensors_in
from layerwise.runtime.execute.bind import Call
from layerwise.runtime.module import replay
from layerwise.runtime.module.accumulation import has_hooks
from layerwise.runtime.module.own.draws import from_state, generator_of
from layerwise.runtime.module.runner import Runner
from layerwise.runtime.split.tensor import whole, wrap_like

Seeds = Sequence[Tensor | None]


class ProgramCall:
    def __init__(self, runner: Runner, users: dict[Value, Tensor], given: dict[Value, Tensor], fused: bool) -> None:
        self.runner, self.users, self.given = runner, users, given
        self.executor = runner.executor if fused or not runner.executor.fused else runner.unfused
        self.state: Any = None

    def run(self, sync: bool, reduces: bool) -> list[Tensor]:
        """Without `reduces` the program leaves the gradients as under `no_sync`, even if its backward is to `sync`."""
        runner, self.sync, self.reduces = self.runner, sync, reduces
        runner.calls += 1
        if not runner.program.output_gradients or not torch.is_grad_enabled():
            with torch.no_grad():
                return runner.forward(self.executor, self.given, reduces)[0]
        runner.job.gradients.expect(sync)
        self.hooked = runner.job.gradients.hooked
        return tensors_in(Differentiable.apply(self, *map(self.users.__getitem__, runner.trained)))

    def forward(self) -> list[Tensor]:
        runner, users = self.runner, self.users
        random_state = generator_of(self.executor.device).get_state() if runner.random else None
        self.origin = replay.CallStart(self.given, runner.kept, random_state)
        inputs = map(users.__getitem__, runner.program.graph.inputs)
        self.origin.watch([*runner.constant, *itertools.filterfalse(Tensor.is_inference, inputs)])
        self.saved = list(itertools.filterfalse(Tensor.is_inference, map(users.__getitem__, runner.checked)))
        self.versions = _torch.versions(self.saved)
        outputs, self.state = runner.forward(self.executor, self.given, self.reduces)
        self.terms = self.origin.second_terms(runner.program.source.second_updates)
        return outputs

    def backward(self, nodes: Sequence[Any], gradients: Seeds) -> list[Tensor | None]:
        """`nodes` take the gradients that this returns."""
        runner, program = self.runner, self.runner.program
        if _torch.versions(self.saved) != self.versions:
            raise replay.changed_in_place()
        seeds = [gradients[index] for index in program.output_gradients]
        replay.update_again(program.source, self.given, self.terms)
        if program.replicas > 1 and not _torch.backward_accumulates():
            pairs = zip(runner.trained, nodes, strict=True)
            if returned := [value for value, node in pairs if value.kind == "parameter" and _torch.is_returned(node)]:
                return self._own_gradients(returned, seeds)
        if program.replicas > 1 and not self.hooked and has_hooks(list(runner.parameters.values())):
            runner.job.gradients.enter_own(self.sync)
            return self._own_gradients(list(runner.parameters), seeds)
        return self._mean_gradients(seeds, accumulates=_torch.backward_accumulates() or self._any_accumulates(nodes))

    def _any_accumulates(self, nodes: Sequence[Any]) -> bool:
        pairs = zip(self.runner.trained, nodes, strict=True)
        return any(value.kind == "parameter" and _torch.will_run(node) for value, node in pairs)

    def _take_state(self, reduces: bool) -> Any:
        """The activations of the first run, or else of another."""
        state, self.state = self.state, None
        if isinstance(state, Call):
            state.sync = reduces
        elif state is None or reduces != self.reduces:
            del state  # and with it the lease of the graphs' memory
            with from_state(self.executor.device, self.origin.random_state):
                given = self.origin.again(self.runner.program.source)
                state = self.runner.forward(self.executor, given, reduces, graphs=False)[1]
        return state

    def _mean_gradients(self, seeds: Seeds, accumulates: bool) -> list[Tensor | None]:
        runner, job = self.runner, self.runner.job
        reached = runner.reached([seed is not None for seed in seeds])
        all_reached = len(reached) == len(runner.trained)
        parameters = runner.parameters if all_reached else {v: p for v, p in runner.parameters.items() if v in reached}
        if accumulates and job.ranks.world.size > 1:
            job.gradients.enter_program(self.sync)
        state = self._take_state(self.reduces)
        carries = accumulates and self.reduces and (isinstance(state, Call) or bool(state[0].carry))
        found = runner.backward(
            self.executor, state, seeds, job.gradients.carry(self.executor, parameters) if carries else {}
        )
        if accumulates and not self.reduces:
            job.gradients.note(runner.program, parameters)
        means: Iterable[Tensor | None] = found
        if job.splits or not all_reached:
            pairs = zip(runner.trained, found, strict=True)
            means = (wrap_like(parameters[v], g) if v in parameters else g if v in reached else None for v, g in pairs)
        return job.gradients.hand_over(map(runner.state.get, runner.trained), means) if accumulates else list(means)

    def _own_gradients(self, wanted: list[Value], seeds: Seeds) -> list[Tensor | None]:
        """Of this replica's loss alone, and whole.

        Where ranks compute for each other, each replica takes a backward in which the others' losses count as 0.
        """
        runner, ranks, replicas = self.runner, self.runner.job.ranks, self.runner.program.replicas
        reached = runner.reached([seed is not None for seed in seeds], alone=True)
        if runner.program.is_data_parallel:
            pairs = zip(runner.trained, runner.backward(self.executor, self._take_state(False), seeds, {}), strict=True)
            return [gradient if value in reached else None for value, gradient in pairs]
        names = zlib.crc32(repr([value.name for value in wanted]).encode())
        if len(set(ranks.world.agree("a backward pass for the ranks' own gradients", (names,)))) > 1:
            raise LayerwiseError("The ranks ask `autograd.grad` for different parameters. Ask for the same on all.")
        if any(layer.rule.two_pass and layer.rule.two_pass.across_replicas for layer in runner.program.source.layers):
            raise LayerwiseError(
                "Under this plan, a model with SyncBatchNorm has no gradient of one rank's own for `autograd.grad` or "
                'a new hook. Plan with strategy="data".'
            )
        mine, own = ranks.rank * replicas // ranks.world.size, {}
        for replica in range(replicas):
            given = seeds if replica == mine else [None] * len(seeds)
            found = dict(
                zip(runner.trained, runner.backward(self.executor, self._take_state(True), given, {}), strict=True)
            )
            wholes = {value: whole(wrap_like(runner.parameters[value], found[value])) for value in wanted}
            if replica == mine:
                own = {v: g for v, g in found.items() if v.kind == "input"} | {
                    v: g * replicas for v, g in wholes.items()
                }
        return [own.get(value) if value in reached else None for value in runner.trained]


class Differentiable(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: ProgramCall, *_: Tensor) -> Any:
        outputs, ctx.call = call.forward(), call
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(
            *(t for i, t in enumerate(outputs) if i not in call.runner.program.output_gradients)
        )
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> Any:
        if torch.is_grad_enabled() or ctx.call is None:
            raise LayerwiseError(
                "A parallel model's forward has one `backward`, and `create_graph` does not reach into it. Add the "
                "losses up, or call the model again."
            )
        call = ctx.call
        if _torch.backward_accumulates() or not _torch.backward_retains():
            ctx.call = None
        nodes = () if _torch.backward_accumulates() else [node for node, _ in ctx.next_functions]
        return None, *call.backward(nodes, gradients)
