"""Cross-entropy that saves two numbers a position for backward, beside the scores that were there anyway.

torch's own saves a second tensor as large as the scores, which for a vocabulary is the largest of a step.
"""

from typing import Any

import torch
from torch import Tensor

from layerwise.graph.kernels.compact_pool import is_traced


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
