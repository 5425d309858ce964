"""Serves a call that no program does: the plain model runs on whole weights, and gives each rank its own gradient."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from layerwise import _torch
from layerwise.graph.analysis import leaves
from layerwise.graph.capture import standing_in
from layerwise.runtime.module.accumulation import Gradients
from layerwise.runtime.module.own.draws import drawing_alike
from layerwise.runtime.split.tensor import local, shard_of, whole


def message(cause: str) -> str:
    return f"The model runs as plain data parallelism, without its plan, because {cause}."


class Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gradients: Gradients, sync: bool, *parameters: Tensor) -> tuple[Tensor, ...]:
        ctx.gradients, ctx.sync = gradients, sync
        ctx.set_materialize_grads(False)
        tensors = tuple(whole(parameter.detach()).detach() for parameter in parameters)
        ctx.mark_non_differentiable(*(t for t, p in zip(tensors, parameters, strict=True) if not p.requires_grad))
        return tensors

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> Any:
        if _torch.backward_accumulates() or any(_torch.will_run(node) for node, _ in ctx.next_functions):
            ctx.gradients.enter_own(ctx.sync)
        return None, None, *gradients


class Plain:
    """Gradients are averaged once a backward has ended, until DDP itself can take over and overlap that.

    It can for a model that has no programs. It must be told to look for unused parameters, and then rejects one that
    gets its gradient outside the outputs' graph: from the loss alone, or in a reentrant `checkpoint`. So it takes over
    after a first backward with none.
    """

    def __init__(self, gradients: Gradients, replicas: int, has_programs: bool) -> None:
        self.module, self.ranks, self.gradients, self.replicas = gradients.module, gradients.ranks, gradients, replicas
        gradients.suits_ddp = None if replicas == self.ranks.world.size and not has_programs else False
        self._ddp: Any = None
        self._trained: list[bool] = []

    def __call__(self, args: Sequence[Any], kwargs: Mapping[str, Any], sync: bool) -> Any:
        if self.ranks.world.size == 1:
            return self.module(*args, **kwargs)
        parameters = list(self.module.parameters())
        trained = [parameter.requires_grad for parameter in parameters]
        with drawing_alike(self.ranks, self.replicas):
            if self.gradients.suits_ddp and any(trained):
                return self._under_ddp(trained, sync)(*args, **kwargs)
            if torch.is_grad_enabled():
                self.gradients.watch(parameters)
                self.gradients.expect(sync)
                self.gradients.irregular |= not self.gradients.splits
            output = (
                self._gathered(parameters, args, kwargs, sync)
                if self.gradients.splits
                else self.module(*args, **kwargs)
            )
        self._expect_backward(output, sync)
        return output

    def _gathered(
        self, parameters: Sequence[Tensor], args: Sequence[Any], kwargs: Mapping[str, Any], sync: bool
    ) -> Any:
        tensors = Gather.apply(self.gradients, sync, *parameters)
        with standing_in(self.module, dict(zip(parameters, tensors, strict=True))):
            output = self.module(*args, **kwargs)
        for parameter, tensor in zip(parameters, tensors, strict=True):
            # A hook may have changed a copy, leaving no trace.
            if local(parameter).shape != tensor.shape or local(parameter).data_ptr() != tensor.data_ptr():
                local(parameter).data.copy_(shard_of(parameter, tensor.detach()))
        return output

    def _under_ddp(self, trained: list[bool], sync: bool) -> Any:
        if trained != self._trained:
            self._ddp = nn.parallel.DistributedDataParallel(self.module, find_unused_parameters=True, init_sync=False)
            self._trained = trained
        self._ddp.require_backward_grad_sync, self._ddp.require_forward_param_sync = sync, False  # buffers are ours
        return self._ddp

    def _expect_backward(self, output: Any, sync: bool) -> None:
        gradients = self.gradients
        results = [tensor for tensor in _torch.tensors_seen_by_ddp(output) if tensor.requires_grad]
        if gradients.suits_ddp is None and torch.is_grad_enabled():
            gradients.reached = (gradients.reached or set()) | leaves(results)
        # A parameter's hook may run in a backward nested in the user's, which would end too early.
        for node in {result.grad_fn for result in results if result.grad_fn is not None}:
            node.register_prehook(lambda _: gradients.enter_own(sync) if _torch.backward_accumulates() else None)
