"""One call of a part, as a node of the eager code's autograd graph.

Its program's backward runs if every rank comes to it or helps, and wants only the usual. Otherwise the ranks that need
it run the part's layers again as plain operators and differentiate those, for which the others need only gather.
"""

import contextlib
import functools
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from layerwise import _torch
from layerwise.errors import LayerwiseError
from layerwise.graph.ir import Value
from layerwise.graph.parts.interpret import interpret
from layerwise.runtime.module import replay
from layerwise.runtime.module.accumulation import has_hooks
from layerwise.runtime.module.autograd_call import ProgramCall
from layerwise.runtime.module.call_cache.entries import CallRequest
from layerwise.runtime.module.own.draws import from_state, generator_of
from layerwise.runtime.module.own.watched import OutputChain, Rerun, Seeds, Tapping
from layerwise.runtime.module.parts.understudy import Cue, add_to_gradients, is_helped
from layerwise.runtime.module.runner import Runner
from layerwise.runtime.ranks.turns import Want

if TYPE_CHECKING:
    from layerwise.runtime.module.parts.part import Part

Found = list[Tensor | None]
WATCHED = "the gradient of an output that it computes another from is wanted"


class PartCall:
    def __init__(self, part: "Part", request: CallRequest, call: ProgramCall, number: int, checkpointed: bool) -> None:
        """`number` is the same on all ranks that make the call together, and higher for a later one."""
        self.part, self.request, self.number, self.checkpointed = part, request, number, checkpointed
        self.runner: Runner = call.runner
        self.sync, self.differentiable = call.sync, call.is_differentiable
        self.draws_plainly = not self.runner.random or (not call.fused and part.job.draws_as_ddp)
        self.call: ProgramCall | None = call
        self.origin: replay.CallStart | None = None
        self._unpacked: tuple[int, Sequence[Tensor]] | None = None  # in this backward

    def run(self, tensors: list[Tensor], keeps: bool) -> list[Tensor]:
        """Unless it `keeps` its activations, `checkpoint` will run it again before its backward."""
        self._keeps, self._count = keeps, len(tensors)
        if self.differentiable:
            chain = OutputChain(self.runner.inner)
            outputs = chain.link(PartNode.apply(self, chain, *tensors, *self.runner.parameters.values()))
        else:
            with torch.no_grad():
                outputs = self.forward(tensors)
        graph = self.runner.program.source
        places = {value: place for place, value in enumerate(graph.inputs[: len(tensors)])}
        if places.keys().isdisjoint(graph.outputs):
            return outputs
        return [
            tensors[places[value]] if value in places else t for value, t in zip(graph.outputs, outputs, strict=True)
        ]

    def forward(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        with self.part.passes.turns.together(), _torch.without_saved_tensor_hooks():
            if self.call is not None:
                outputs = self.call.forward() if self.differentiable else self.call.run()
                self.origin = self.call.origin if self.differentiable else None
        if self.call is None:
            outputs = self._forward_alone(tensors)
        if not self._keeps or not self.differentiable:
            self.call = self.origin = None
        return outputs

    def _forward_alone(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        runner, graph = self.runner, self.runner.program.source
        self._refuse_unless_repeatable("the ranks' backward passes differ")
        users, _ = runner.given([tensor.detach() for tensor in tensors], self.request.sizes)
        self.origin = replay.CallStart(users, runner.kept, generator_of(graph.device).get_state())
        found = interpret(graph, users, [*graph.outputs, *(final for _, final in graph.updates)], self.request.sizes)
        for (buffer, _), final in zip(graph.updates, found[len(graph.outputs) :], strict=True):
            users[buffer].data.copy_(final)
        return [tensor.clone() for tensor in found[: len(graph.outputs)]]

    def on_any_rank(self, numbers: frozenset[int]) -> frozenset[int]:
        """Each rank probes alone."""
        return numbers

    def probe(self, ctx: Any, tapping: Tapping) -> Rerun:
        self.part.passes.open_backward()
        saved = self._saved(ctx) if self.checkpointed else None
        if self.call is not None and not self.part.passes.talks and not torch.is_grad_enabled():
            with _torch.without_saved_tensor_hooks():
                return self.call.probe(ctx, tapping)
        _, given, outputs = self._differentiate(self._saved(ctx) if saved is None else saved, tapping, WATCHED)
        return given, outputs, self.request.sizes

    def _saved(self, ctx: Any) -> Sequence[Tensor]:
        """`checkpoint` runs the call again for these, and allows that once a backward."""
        if self._unpacked is None or self._unpacked[0] != _torch.backward_id():
            self._unpacked = _torch.backward_id(), ctx.saved_tensors
        return self._unpacked[1]

    def backward(self, ctx: Any, seeds: Seeds, cut: frozenset[int]) -> Found:
        """For the call's tensors, then its trained parameters."""
        runner, passes, model = self.runner, self.part.passes, self.part.job.gradients
        values = [*runner.program.source.inputs[: self._count], *runner.parameters]
        passes.open_backward()
        nodes: dict[Value, Any] = {}
        if not _torch.backward_accumulates():
            nodes = {value: node for value, (node, _) in zip(values, ctx.next_functions, strict=True)}
        if not nodes or any(_torch.will_run(nodes[value]) for value in runner.parameters):
            model.enter_eager(self.sync)
            if not passes.talks:
                model.count_as_own(runner.members)
        saved = self._saved(ctx) if self.checkpointed else None
        call, unusual = self.call, self._unusual(nodes) or (WATCHED if cut and passes.talks else "")
        if not unusual and call is not None and not self._goes_together(call):
            unusual = "the ranks' backward passes differ"
        if unusual or call is None:
            found, *_ = self._differentiate(self._saved(ctx) if saved is None else saved, Tapping(seeds, cut), unusual)
            if call is not None:
                replay.update_again(runner.program.source, call.given, call.terms)
        else:
            with passes.turns.together(), _torch.without_saved_tensor_hooks():
                given = call.backward([nodes[value] for value in runner.trained] if nodes else (), seeds, cut)
                found = dict(zip(runner.trained, given, strict=True))
                if model.splits and not nodes:
                    add_to_gradients(runner, found)
        self._unpacked = None
        if self.checkpointed or not _torch.backward_retains():
            self.call = self.origin = None
        return list(map(found.get, values))

    def _goes_together(self, call: ProgramCall) -> bool:
        passes = self.part.passes
        if (rows := passes.ask(Want.BACKWARD, -self.number, (call.state is None,))) is None:
            cue = Cue.of(self.part.order, self.runner, call)
            call.state = None if cue.again else call.state
            return is_helped(passes, cue)
        if any(spent for (spent,) in rows):  # that rank runs the forward again, with its collectives
            call.state = None
        return True

    def _unusual(self, nodes: dict[Value, Any]) -> str:
        """Why the program's backward will not do, if so."""
        runner = self.runner
        if torch.is_grad_enabled():
            self.part.obstacle = "its gradient is differentiated again"
            return self.part.obstacle
        if self.call is None:
            return "the ranks' backward passes differ"
        if runner.program.replicas == 1 and not runner.job.splits:
            return ""
        if nodes and any(_torch.is_returned(nodes[value]) for value in runner.parameters):
            return "`autograd.grad` asks for a parameter's gradient"
        return "a parameter has a hook" if has_hooks(runner.members.parameters) else ""

    def _differentiate(
        self, saved: Sequence[Tensor], tapping: Tapping, cause: str
    ) -> tuple[dict[Value, Tensor | None], Mapping[Value, Tensor], Sequence[Tensor]]:
        """The gradients, unless only those at some points are wanted, and what the forward took and gave."""
        runner, graph, again = self.runner, self.runner.program.source, torch.is_grad_enabled()
        assert self.origin is not None
        self._refuse_unless_repeatable(cause)
        if runner.random:  # a later call may be fused, and could then not do this
            self.part.obstacle = cause
        if self.call is not None:
            self.call.state = None
        with torch.enable_grad(), from_state(graph.device, self.origin.random_state):
            tensors = (*zip(graph.inputs, saved[: self._count], strict=False), *runner.parameters.items())
            starts = {value: torch.ops.aten.alias(tensor) for value, tensor in tensors}  # no hook sees their gradients
            frozen = {value: tensor for value, tensor in runner.state.items() if value.kind == "parameter"}
            given, points = self.origin.again(graph) | frozen | starts, runner.inner.points
            made = interpret(graph, given, [*graph.outputs, *points.values()], self.request.sizes)
        outputs, tapped = made[: len(graph.outputs)], dict(zip(points, made[len(graph.outputs) :], strict=True))
        pairs = [(outputs[index], seed) for index, seed in tapping.seeds.items() if outputs[index].requires_grad]
        starts = {points[key]: tapped[key] for key in tapping.wanted} or starts
        starts = {value: tensor for value, tensor in starts.items() if tensor.requires_grad}
        if not pairs:
            return {}, given, outputs
        ends, seeds = zip(*pairs, strict=True)
        with contextlib.ExitStack() as stack:
            for key in (key for key in points if key in tapping.cut or key in tapping.wanted):
                stack.enter_context(tapped[key].register_hook(functools.partial(tapping, key)))
            found = torch.autograd.grad(ends, list(starts.values()), seeds, create_graph=again, allow_unused=True)
        return dict(zip(starts, found, strict=True)), given, outputs

    def _refuse_unless_repeatable(self, cause: str) -> None:
        name = f"Part '{self.part.path}'" if self.part.path else "The model"
        if not self.draws_plainly:
            raise LayerwiseError(
                f"{name} must run again eagerly, because {cause}, but cannot repeat the random draws of its fused or "
                'split program. Plan with strategy="data" and fuse=False.'
            )
        if self.runner.program.source.spans_replicas:
            raise LayerwiseError(
                f"{name} must run again on each rank alone, because {cause}, but has a SyncBatchNorm. Remove the "
                "cause, or use BatchNorm."
            )


def refuse_if_freed(node: Any) -> None:
    if node.call.call is None and not node.call.checkpointed:
        raise LayerwiseError("A backward has freed this forward's activations. Give it `retain_graph=True`.")


class PartNode(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: PartCall, chain: OutputChain, *tensors: Tensor) -> Any:
        inputs = tensors[: len(tensors) - len(call.runner.parameters)]
        outputs, ctx.call, ctx.refuse_if_spent = call.forward(inputs), call, refuse_if_freed
        ctx.save_for_backward(*inputs or [torch.empty(0)])  # `checkpoint` repeats a call only for what it saves
        return chain.lowest(ctx, outputs)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> Any:
        refuse_if_freed(ctx)
        return None, None, *ctx.call.backward(ctx, *ctx.chain.finish(gradients, ctx))
