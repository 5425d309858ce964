"""The rule for a head and its loss as one layer. `restated` finds such pairs."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from layerwise.graph.factors import Arguments, Rule, Shard, TwoPass, rule
from layerwise.graph.head import loss as head
from layerwise.graph.kernels.compact_loss import MEAN, NONE, Criterion
from layerwise.graph.rules.common import Shapes, leading, named, on_other_shards, present
from layerwise.graph.rules.losses import combined


@rule(head.head_loss, traits=["chunks"])
def head_loss(a: Arguments, shapes: Shapes) -> Rule:
    """The classes are `channel`, as for cross-entropy. Partial logits are of no use, so `reduce` repeats the work."""

    def measure(shard: Shard, a: Arguments) -> list[Tensor]:
        start, stop = shard.ranges["channel"]
        foreign = on_other_shards(a.target, (start, stop), classes) | (a.target == a.ignore_index)
        scoring = head.Scoring(stop - start, a.inner, a.outer, bool(a.label_smoothing), a.dtype)
        target = (a.target - start).masked_fill(foreign, 0).reshape(-1)
        weights = None if a.class_weight is None else a.class_weight[start:stop].to(a.dtype)
        weight = a.weight.t() if a.transposed else a.weight
        columns, *logits = head.measured(scoring, a.gives_logits, a.input, weight, a.bias, target, weights)
        is_pick = torch.arange(4, device=columns.device) == 2
        return [columns.masked_fill(foreign[..., None] & is_pick, 0), *logits]

    def finish(_: Shard, a: Arguments, parts: Tensor) -> list[Tensor]:
        criterion = Criterion(classes, a.class_weight, a.ignore_index, a.label_smoothing, a.dtype)
        return head.reduced(criterion.losses(combined(parts), a.target), criterion, a.target, a.reduction)

    rows, classes = leading(a.target.ndim), a.weight.shape[a.transposed]
    weight = [None, "channel"] if a.transposed else ["channel", None]
    bias = a.bias and [*[None] * (a.bias.ndim - 1), "channel"]
    operands = present((a.input, [*rows, None]), (a.weight, weight), (a.bias, bias), (a.target, rows))
    results = [
        rows if a.reduction == NONE else [],
        *[[]] * (a.reduction == MEAN),
        *[[*rows, "channel"]] * a.gives_logits,
    ]
    two_pass = TwoPass(named(["channel"]), (*a.target.shape, 4), [*rows, None], a.dtype, measure, finish)
    two_pass = replace(two_pass, measured=("input", "weight", "bias"), early_results=int(a.gives_logits))
    flops, sizes = 2 * math.prod(a.input.shape) * classes, {"reduce": a.input.shape[-1]}
    described = Rule(operands, results, lambda _, a: head.in_chunks(a), flops, sizes=sizes, two_pass=two_pass)
    return replace(described, any_size=True, completes=named(["reduce"]))
