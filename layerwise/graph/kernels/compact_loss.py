"""Cross-entropy that saves two numbers a position for backward, beside the scores that were there anyway.

torch's own saves a second tensor as large as the scores, which for a vocabulary is the largest of a step.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from layerwise.graph.kernels.compact_pool import is_traced

NONE, MEAN, SUM = range(3)  # torch's codes for `reduction`


class Criterion(NamedTuple):
    """With z = log Σ exp(x), class weights w, target t and smoothing s, a position's loss is
    (1 - s)·w[t]·(z - x[t]) + s·Σ w·(z - x) / classes. So four numbers a position decide it."""

    classes: int
    weight: Tensor | None
    ignore_index: int
    label_smoothing: float
    dtype: torch.dtype

    def target_weights(self, target: Tensor) -> Tensor:
        counted = target != self.ignore_index
        weights = counted if self.weight is None else self.weight[target * counted].masked_fill(~counted, 0)
        return weights.to(self.dtype)

    def losses(self, columns: Tensor, target: Tensor) -> Tensor:
        """The last dim of `columns` has m = max x, Σ exp(x - m), x[t] and, with smoothing, Σ w·x."""
        peak, spread = columns[..., 0].detach(), columns[..., 1].log()
        losses = self.target_weights(target) * (peak - columns[..., 2] + spread)
        if smoothing := self.label_smoothing:
            rest = (peak + spread) * self._total_weight() - columns[..., 3]
            losses = (1 - smoothing) * losses + smoothing / self.classes * rest
        return losses.masked_fill(target == self.ignore_index, 0)

    def factors(self, target: Tensor) -> Tensor:
        """The derivatives of each position's loss by z, x[t] and Σ w·x."""
        own = (1 - self.label_smoothing) * self.target_weights(target)
        every = self.label_smoothing / self.classes * (target != self.ignore_index).to(self.dtype)
        return torch.stack([own + every * self._total_weight() if self.label_smoothing else own, -own, -every], -1)

    def _total_weight(self) -> Tensor | int:
        return self.classes if self.weight is None else self.weight.sum()


class Surprise(torch.autograd.Function):
    """log Σ exp(x) - x[target] for each row of x, in `dtype`."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, target: Tensor, dtype: torch.dtype) -> Tensor:
        wide = x.to(dtype)
        peak = wide.amax(1, keepdim=True)
        spread = ((wide - peak).exp() if is_traced(x) else (wide - peak).exp_()).sum(1, keepdim=True).log()
        ctx.save_for_backward(x, target, peak, spread)
        return (peak - wide.gather(1, target[:, None]) + spread).squeeze(1)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        x, target, peak, spread = ctx.saved_tensors
        if is_traced(x):  # a scatter would end the compiler's one pass
            hit = torch.arange(x.shape[1], device=x.device) == target[:, None]
            slope = ((x - peak - spread).exp() - hit.to(peak.dtype)) * gradient[:, None]
        else:
            slope = (x - peak).sub_(spread).exp_().scatter_add_(1, target[:, None], -torch.ones_like(peak))
            slope.mul_(gradient[:, None])
        return slope.to(x.dtype), None, None
