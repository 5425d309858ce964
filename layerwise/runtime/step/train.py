"""The function that `train_step` returns."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from layerwise.errors import LayerwiseError
from layerwise.graph.capture.guards.with_loss import Loss
from layerwise.runtime.module.parallel import ParallelModule, router_of
from layerwise.runtime.split.whole import is_gathered
from layerwise.runtime.step.captured_loss import LossRouter, NotOneProgramError
from layerwise.runtime.step.update import update


def train_step(
    model: ParallelModule, optimizer: Optimizer, loss: Loss, *, max_norm: float | None = None
) -> "TrainStep":
    """Returns `step(batches)`, which every rank calls. It gives the result of:

    losses = [loss(model, batch) for batch in batches]
    (sum(losses) / len(batches)).backward()
    if max_norm is not None:
        step.grad_norm = clip_grad_norm_(model.parameters(), max_norm)
    optimizer.step()
    optimizer.zero_grad()
    return sum(losses).detach() / len(batches)
    """
    if not isinstance(model, ParallelModule):
        raise LayerwiseError(f"`train_step` takes what `parallelize` returns, not a {type(model).__name__}.")
    if not isinstance(optimizer, Optimizer) or not callable(loss):
        raise LayerwiseError("`train_step` takes the model, an optimizer, and a function `loss(model, batch)`.")
    if max_norm is not None and not (type(max_norm) in (int, float) and 0 < max_norm <= math.inf):
        raise LayerwiseError(f"`max_norm` must be a positive number or None, not {max_norm!r:.40}.")
    return TrainStep(model, optimizer, loss, max_norm)


class TrainStep:
    def __init__(self, model: ParallelModule, optimizer: Optimizer, loss: Loss, max_norm: float | None) -> None:
        self.model, self.optimizer, self.loss, self.max_norm = model, optimizer, loss, max_norm
        self.grad_norm: Tensor | None = None
        self._router: LossRouter | None = None

    def __call__(self, batches: Iterable[Any]) -> Tensor:
        if isinstance(batches, Tensor | Mapping) or not (batches := list(batches)):
            raise LayerwiseError("A step takes a list of one batch or more, as in `step([batch])`.")
        model, losses = self.model, list[Tensor]()
        parameters = list(model.parameters())
        if router := self._router_for(len(batches), parameters):
            try:
                for batch in batches:
                    losses.append(router.run_batch(batch, 1 / len(batches), len(losses) + 1 == len(batches)))
            except NotOneProgramError:
                pass
        if rest := [self.loss(model, batch) for batch in batches[len(losses) :]]:
            (sum(rest[1:], rest[0]) / len(batches)).backward()
            losses += [loss.detach() for loss in rest]
        self.grad_norm = update(self.optimizer, parameters, self.max_norm, self._on_all)
        return losses[0] if len(losses) == 1 else sum(losses[1:], losses[0]) / len(losses)

    def _router_for(self, count: int, parameters: Sequence[Tensor]) -> LossRouter | None:
        """Collective. None where a batch's backward must wait for the others', as for a hook that sees their sum."""
        model, router = self.model, router_of(self.model)
        if router is None or router.plan.fallback or is_gathered(model.module) or not torch.is_grad_enabled():
            return None
        trained = [parameter for parameter in parameters if parameter.requires_grad]
        if self._router is None:
            router.job.gradients.watch(trained)  # so that a hook of the user's is not counted as ours
        plain = model.require_backward_grad_sync and router.job.gradients.accumulate_plainly(trained)
        counts, plain_on = zip(*model.ranks.world.agree("a training step", (count, plain)), strict=True)
        if len(set(counts)) > 1:
            raise LayerwiseError(f"The ranks' steps have {min(counts)} to {max(counts)} batches. Give all as many.")
        if not all(plain_on):
            return None
        self._router = self._router or LossRouter(model, router, self.loss)
        self._router.unwrapped.training = model.training
        return self._router

    def _on_all(self, flag: bool) -> bool:
        """Split gradients have one norm, which the ranks must sum in the same way."""
        router = router_of(self.model)
        if router is None or not router.job.splits:
            return flag
        return all(own for (own,) in self.model.ranks.world.agree("an optimizer's step", (flag,)))
