"""The operator that stands for a head and its cross-entropy, and its two ways to the gradients.

A summed loss has one number for its gradient. So the forward makes the operands' gradients while it has each chunk,
and backward only scales them. Otherwise backward sweeps again, over the logits if they were returned, or else over
logits that it computes again.
"""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from layerwise.graph.factors import Arguments
from layerwise.graph.head.chunks import sweep, wide_bias
from layerwise.graph.kernels.blocked_stem import LANES
from layerwise.graph.kernels.compact_loss import MEAN, NONE, Criterion
from layerwise.graph.kernels.compact_pool import is_traced


class Scoring(NamedTuple):
    """The arguments of `sweep` that say how logits become statistics."""

    classes: int
    inner: float
    outer: float | None
    smooths: bool
    dtype: torch.dtype

    def columns(self, statistics: Tensor, picked: Tensor, operands: Sequence[Any]) -> Tensor:
        """As `Criterion.losses` takes them."""
        x, _, bias, target, _ = operands
        score = picked.to(self.dtype)
        score = self.inner * (score if wide_bias(x, bias) is None else score + bias[target, None])
        score = score if self.outer is None else self.outer * score.tanh()
        return torch.cat([statistics[:, :2], score, statistics[:, 2:]], 1)


def in_places(gradients: Iterable[Tensor], wanted: Sequence[bool]) -> list[Tensor | None]:
    remaining = iter(gradients)
    dx, dw, db = (next(remaining) if own else None for own in wanted)
    return [dx, dw, None if db is None else db[0]]


class RowStatistics(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, scoring: Scoring, keeps: bool, *operands: Any) -> tuple[Tensor, ...]:
        statistics, picked, *logits = sweep(*operands, None, None, None, None, *scoring, keeps, [False] * 3)
        ctx.save_for_backward(*operands, logits[0] if keeps else None, statistics)
        ctx.set_materialize_grads(False)
        ctx.scoring = scoring
        return scoring.columns(statistics, picked, operands), *logits

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None, extra: Tensor | None = None) -> tuple[Tensor | None, ...]:
        (*given, statistics), wanted = ctx.saved_tensors, list(ctx.needs_input_grad[2:5])
        factors = torch.zeros_like(statistics)
        if gradient is not None:  # the peak only shifts the exponentials, so it has none of its own
            factors = torch.cat([gradient[:, 1:2] * statistics[:, 1:2], gradient[:, 2:]], 1)
        gradients = sweep(*given, statistics, factors, extra, *ctx.scoring, False, wanted)
        return None, None, *in_places(gradients, wanted), None, None


class SummedLoss(torch.autograd.Function):
    """With `few_rows` the slopes are smaller than the weight's gradient. So it keeps them, and backward makes that."""

    @staticmethod
    def forward(
        ctx: Any, scoring: Scoring, criterion: Criterion, few_rows: bool, target: Tensor, *operands: Any
    ) -> Tensor:
        x, weight, bias = ctx.needs_input_grad[4:7]
        ctx.wanted, ctx.defers = [x, weight and not few_rows, bias], weight and few_rows
        given = *operands, None, None, criterion.factors(target), None
        statistics, picked, *kept = sweep(*given, *scoring, ctx.defers, ctx.wanted)
        ctx.save_for_backward((target != criterion.ignore_index).any(), *operands[: ctx.defers], *kept)
        return criterion.losses(scoring.columns(statistics, picked, operands), target).sum()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        counts, *kept = ctx.saved_tensors
        factor = torch.where(counts, gradient, 0)  # a mean over no rows has an infinite one
        dx, dw, db = in_places((scaled(tensor, factor) for tensor in kept[2 * ctx.defers :]), ctx.wanted)
        if ctx.defers:
            dw = kept[1].t() @ scaled(kept[0], factor)
        return None, None, None, None, dx, dw, db, None, None


def scaled(tensor: Tensor, factor: Tensor) -> Tensor:
    """As a vector, the factor keeps its precision."""
    if is_traced(tensor):
        return (tensor * factor.view(1)).to(tensor.dtype)
    return torch.mul(tensor, factor.view(1), out=torch.empty_like(tensor))


def in_one_pass(dtype: torch.dtype, reduction: int, gives_logits: bool) -> bool:
    """float16 needs the loss's scale in the slopes, to stay within its range."""
    return reduction != NONE and not gives_logits and dtype != torch.float16


def padded_width(classes: int, dtype: torch.dtype) -> int:
    """Matrix units take 16-bit rows in eights."""
    return classes + -classes % LANES * (dtype.itemsize == 2)


def as_matrices(input: Tensor, weight: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor, Tensor | None]:
    bias = None if bias is None else bias.reshape(-1)
    if extra := padded_width(len(weight), weight.dtype) - len(weight):
        weight = torch.constant_pad_nd(weight, [0, 0, 0, extra])
        bias = None if bias is None else torch.constant_pad_nd(bias, [0, extra])
    return input.reshape(-1, input.shape[-1]), weight, bias


def measured(
    scoring: Scoring, keeps: bool, input: Tensor, weight: Tensor, bias: Tensor | None, *indices: Tensor | None
) -> list[Tensor]:
    """Four numbers for each row, and the logits if it `keeps` them. `indices` are the targets and the class weights."""
    columns, *logits = RowStatistics.apply(scoring, keeps, *as_matrices(input, weight, bias), *indices)
    logits = [own if own.shape[1] == scoring.classes else own[:, : scoring.classes] for own in logits]
    if (late := wide_bias(input, bias)) is not None:  # the sweep gives it the logits' gradient too
        logits = [own + late.detach().reshape(-1) for own in logits]
    return [tensor.contiguous().view(*input.shape[:-1], tensor.shape[1]) for tensor in (columns, *logits)]


def reduced(loss: Tensor, criterion: Criterion, target: Tensor, reduction: int) -> list[Tensor]:
    """A mean stays a sum and its divisor, so that both can be partial."""
    loss = loss if reduction == NONE else loss.sum()
    return [loss, criterion.target_weights(target).sum()] if reduction == MEAN else [loss]


def head_loss(
    input: Tensor, weight: Tensor, bias: Tensor | None, target: Tensor, class_weight: Tensor | None,
    transposed: bool, inner: float, outer: float | None, reduction: int, ignore_index: int, label_smoothing: float,
    dtype: torch.dtype, gives_logits: bool, few_rows: bool,
) -> list[Tensor]:  # fmt: skip
    """The loss in `dtype`, a mean's divisor, and the logits if it `gives_logits`. `target` has one for each row.

    This is what the layer means, in operators that can be differentiated twice. A program runs `in_chunks`.
    """
    logits = input @ (weight if transposed else weight.t())
    logits = logits if bias is None else logits + bias
    scores = logits.to(dtype).flatten(0, -2) * inner
    scores = scores if outer is None else outer * scores.tanh()
    weights = None if class_weight is None else class_weight.to(dtype)
    options: dict[str, Any] = {"ignore_index": ignore_index, "label_smoothing": label_smoothing, "reduction": "none"}
    losses = F.cross_entropy(scores, target.flatten(), weights, **options).view(target.shape)
    criterion = Criterion(scores.shape[1], weights, ignore_index, label_smoothing, dtype)
    return [*reduced(losses, criterion, target, reduction), *[logits] * gives_logits]


def in_chunks(a: Arguments) -> list[Tensor]:
    weight = a.weight.t() if a.transposed else a.weight
    class_weight = None if a.class_weight is None else a.class_weight.to(a.dtype)
    scoring = Scoring(len(weight), a.inner, a.outer, bool(a.label_smoothing), a.dtype)
    criterion = Criterion(len(weight), class_weight, a.ignore_index, a.label_smoothing, a.dtype)
    operands, target = (a.input, weight, a.bias), a.target
    indices = target.masked_fill(target == a.ignore_index, 0).reshape(-1), class_weight
    trains = torch.is_grad_enabled() and any(tensor is not None and tensor.requires_grad for tensor in operands)
    if trains and in_one_pass(a.input.dtype, a.reduction, a.gives_logits):
        total = SummedLoss.apply(scoring, criterion, a.few_rows, target.reshape(-1), *as_matrices(*operands), *indices)
        return reduced(total, criterion, target, a.reduction)
    columns, *logits = measured(scoring, a.gives_logits, *operands, *indices)
    return [*reduced(criterion.losses(columns, target), criterion, target, a.reduction), *logits]
