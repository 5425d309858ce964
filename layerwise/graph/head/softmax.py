"""What happens to a chunk of logits between its matrix products: the rows' statistics, and the logits' gradient.

A row's *scores* s are its logits after scaling and soft-capping. Its *statistics* are m = max s, Σ exp(s - m) and
Σ w·s, for class weights w. With its three *factors* f, the gradient of s is f₀·softmax(s) + f₁·[target] + f₂·w.
The *slopes* are the gradient of the logits that follows from that.
"""

import warnings
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from layerwise.errors import FallbackWarning, first_line

GPU_BLOCK, GPU_WARPS = 16384, 16  # the fastest of seven pairs on an H200, for 128,256 classes
SCRATCH_ELEMENTS = {"cuda": 2**24, "cpu": 2**19}  # without the kernel, so many scores are widened at a time


class Rows(NamedTuple):
    """All are contiguous. `slopes` may be `logits` itself, and `extra` is added to them."""

    logits: Tensor
    statistics: Tensor
    target: Tensor
    factors: Tensor | None
    slopes: Tensor | None
    extra: Tensor | None

    def part(self, rows: slice) -> "Rows":
        tensors: list[Any] = [None if tensor is None else tensor[rows] for tensor in self]
        return Rows(*tensors)


@dataclass
class Softmax:
    """Scores are `inner × logits`, or `outer × tanh` of that. Columns beyond `classes` are padding."""

    classes: int
    inner: float
    outer: float | None
    smooths: bool
    class_weight: Tensor | None
    bias: Tensor | None  # one that the logits lack, since it is wider than they are
    measures: bool  # or else the statistics are given
    scratch: Tensor | None = None
    has_kernel: ClassVar[bool] = True

    def run(self, rows: Rows) -> None:
        suits = rows.logits.is_cuda and torch.float64 not in (rows.logits.dtype, rows.statistics.dtype)
        if suits and Softmax.has_kernel:
            try:
                return self._launch(rows)
            except Exception as error:  # Triton needs a C compiler and Python's headers
                Softmax.has_kernel = False
                cause = f"{type(error).__name__}: {first_line(error)}"
                warnings.warn(f"Compiling failed ({cause}), so the loss runs unfused.", FallbackWarning, stacklevel=2)
        count = max(SCRATCH_ELEMENTS[rows.logits.device.type] // self.classes, 1)
        if self.scratch is None:
            self.scratch = rows.statistics.new_empty(1 + (self.outer is not None), count, self.classes)
        for start in range(0, len(rows.logits), count):
            part = rows.part(slice(start, start + count))
            self._in_steps(part, self.scratch[:, : len(part.logits)])

    def _launch(self, rows: Rows) -> None:
        from layerwise.graph.head.gpu_softmax import softmax_rows

        (count, width), capped = rows.logits.shape, self.outer is not None
        block = min(GPU_BLOCK, 1 << (width - 1).bit_length())
        with torch.cuda.device(rows.logits.device):
            softmax_rows[count,](
                *rows, self.class_weight, self.bias, self.inner, self.outer if capped else 1.0, self.classes, width,
                capped, self.smooths, self.measures, block, num_warps=max(GPU_WARPS * block // GPU_BLOCK, 1),
            )  # fmt: skip

    def _in_steps(self, rows: Rows, scratch: Tensor) -> None:
        scores, weights = scratch[0].copy_(rows.logits[:, : self.classes]), self.class_weight
        peak, total, weighted = rows.statistics.unbind(1)
        if self.bias is not None:
            scores.add_(self.bias[: self.classes])
        if self.inner != 1:
            scores.mul_(self.inner)
        if self.outer is not None:
            torch.square(scores.tanh_(), out=scratch[1]).sub_(1).mul_(-self.outer)
            scores.mul_(self.outer)
        if self.measures:
            peak.copy_(scores.amax(1).clamp_min(torch.finfo(scores.dtype).min))  # a shard may be masked entirely
            weighted[:] = 0 if not self.smooths else scores.sum(1) if weights is None else scores @ weights
        scores.sub_(peak[:, None]).exp_()
        if self.measures:
            total.copy_(scores.sum(1))
        if rows.factors is None or rows.slopes is None:
            return
        of_softmax, of_target, of_all = rows.factors.split(1, 1)
        scores.mul_(of_softmax / total[:, None].clamp_min(1)).scatter_add_(1, rows.target[:, None], of_target)
        if self.smooths:
            scores.add_(of_all) if weights is None else scores.addcmul_(of_all, weights)
        if self.outer is not None:
            scores.mul_(scratch[1])
        if self.inner != 1:
            scores.mul_(self.inner)
        if rows.extra is not None:
            scores.add_(rows.extra[:, : self.classes])
        rows.slopes[:, : self.classes] = scores
        rows.slopes[:, self.classes :] = 0
