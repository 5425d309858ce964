"""One call of a part, as a node of the eager code's autograd graph.

Its program's backward runs if every rank comes to it or helps, and wants only the usual. Otherwise the ranks that need
it run the part's layers again as plain operators and differentiate those, for which the others need only gather.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from layerwise import _torch
from layerwise.errors import LayerwiseError
from layerwise.graph.ir import Value
from layerwise.graph.operators import tensors_in
from layerwise.graph.parts.interpret import interpret
from layerwise.runtime.module import replay
from layerwise.runtime.module.accumulation import has_hooks
from layerwise.runtime.module.autograd_call import ProgramCall
from layerwise.runtime.module.call_cache.entries import CallRequest
from layerwise.runtime.module.own.draws import from_state, generator_of
from layerwise.runtime.module.parts.understudy import Cue, add_to_gradients, is_helped
from layerwise.runtime.module.runner import Runner
from layerwise.runtime.ranks.turns import Want

if TYPE_CHECKING:
    from layerwise.runtime.module.parts.part import Part

Found = list[Tensor | None]


class PartCall:
    def __init__(self, part: "Part", request: CallRequest, call: ProgramCall, number: int, checkpointed: bool) -> None:
        """`number` is the same on all ranks that make the call together, and higher for a later one."""
        self.part, self.request, self.number, self.checkpointed = part, request, number, checkpointed
        self.runner: Runner = call.runner
        self.sync, self.differentiable = call.sync, call.is_differentiable
        self.draws_plainly = not self.runner.random or (not call.fused and part.job.draws_as_ddp)
        self.call: ProgramCall | None = call
        self.origin: replay.CallStart | None = None

    def run(self, tensors: list[Tensor], keeps: bool) -> list[Tensor]:
        """Unless it `keeps` its activations, `checkpoint` will run it again before its backward."""
        self._keeps, self._count = keeps, len(tensors)
        if self.differentiable:
            outputs = tensors_in(PartNode.apply(self, *tensors, *self.runner.parameters.values()))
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

    def backward(self, ctx: Any, gradients: Sequence[Tensor | None]) -> Found:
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
        saved = ctx.saved_tensors if self.checkpointed else None  # this runs the call again
        call, unusual = self.call, self._unusual(nodes)
        if not unusual and call is not None and not self._goes_together(call):
            unusual = "the ranks' backward passes differ"
        if unusual or call is None:
            found = self._differentiate(ctx.saved_tensors if saved is None else saved, values, gradients, unusual)
        else:
            with passes.turns.together(), _torch.without_saved_tensor_hooks():
                given = call.backward([nodes[value] for value in runner.trained] if nodes else (), gradients)
                found = dict(zip(runner.trained, given, strict=True))
                if model.splits and not nodes:
                    add_to_gradients(runner, found)
        if self.checkpointed or not _torch.backward_retains():
            self.call = self.origin = None
        return list(map(found.get, values))

    def _goes_together(self, call: ProgramCall) -> bool:
        passes = self.part.passes
        if (rows := passes.ask(Want.BACKWARD, -self.number, (call.state is None,))) is None:
            return is_helped(passes, Cue.of(self.part.order, self.runner, call))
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
        self, saved: Sequence[Tensor], values: list[Value], gradients: Sequence[Tensor | None], cause: str
    ) -> dict[Value, Tensor | None]:
        runner, graph, again = self.runner, self.runner.program.source, torch.is_grad_enabled()
        assert self.origin is not None
        self._refuse_unless_repeatable(cause)
        if runner.random:  # a later call may be fused, and could then not do this
            self.part.obstacle = cause
        if self.call is not None:
            self.call.state = None
            replay.update_again(graph, self.call.given, self.call.terms)
        with torch.enable_grad(), from_state(graph.device, self.origin.random_state):
            tensors = zip(values, (*saved[: self._count], *runner.parameters.values()), strict=True)
            starts = {value: torch.ops.aten.alias(tensor) for value, tensor in tensors}  # no hook sees their gradients
            frozen = {value: tensor for value, tensor in runner.state.items() if value.kind == "parameter"}
            outputs = interpret(graph, self.origin.again(graph) | frozen | starts, graph.outputs, self.request.sizes)
        pairs = [(t, g) for t, g in zip(outputs, gradients, strict=True) if g is not None and t.requires_grad]
        starts = {value: tensor for value, tensor in starts.items() if tensor.requires_grad}
        if not pairs:
            return {}
        ends, seeds = zip(*pairs, strict=True)
        found = torch.autograd.grad(ends, list(starts.values()), seeds, create_graph=again, allow_unused=True)
        return dict(zip(starts, found, strict=True))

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


class PartNode(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: PartCall, *tensors: Tensor) -> Any:
        inputs = tensors[: len(tensors) - len(call.runner.parameters)]
        outputs, ctx.call = call.forward(inputs), call
        ctx.save_for_backward(*inputs or [torch.empty(0)])  # `checkpoint` repeats a call only for what it saves
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(*(t for i, t in enumerate(outputs) if i not in call.runner.reach))
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> Any:
        if ctx.call.call is None and not ctx.call.checkpointed:
            raise LayerwiseError("A backward has freed this forward's activations. Give it `retain_graph=True`.")
        return None, *ctx.call.backward(ctx, gradients)
