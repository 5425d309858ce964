"""Losses. A shard's loss is a partial sum, already divided as the whole's would be."""

from typing import Any

import torch
from torch import Tensor

from layerwise.graph.factors import Arguments, Rule, Shard, TwoPass, rule
from layerwise.graph.kernels.compact_loss import MEAN, NONE, Criterion, Surprise
from layerwise.graph.rules.common import (
    SPATIAL,
    Shapes,
    aten,
    broadcast,
    call_with,
    each,
    named,
    on_other_shards,
    operands_of,
    wide,
)
from layerwise.graph.rules.normalisation import combine_exponentials, exponential_sums


@rule(
    aten.mse_loss.default, aten.l1_loss.default, aten.smooth_l1_loss.default, aten.huber_loss.default,
    aten.binary_cross_entropy.default, aten.binary_cross_entropy_with_logits.default, aten.kl_div.default,
    aten.soft_margin_loss.default,
)  # fmt: skip
def elementwise_loss(a: Arguments, shapes: Shapes) -> Rule:
    def local(shard: Shard, a: Arguments) -> Any:
        (loss,) = shard.call(a)
        if a.reduction != MEAN or not shard.split:
            return loss
        return loss * (torch.broadcast_shapes(a.self.shape, a.target.shape).numel() / shape.numel())

    shape = torch.broadcast_shapes(*(operand.shape for operand in operands_of(a)))
    dims = each(len(shape))
    return Rule({o: broadcast(o, shape, dims) for o in operands_of(a)}, [dims if a.reduction == NONE else []], local)


def position_dims(ndim: int) -> list[str | None]:
    """Of scores with `ndim` dims, those other than the classes'."""
    return ["sample", *(["sequence"] if ndim == 3 else SPATIAL.get(ndim - 2, [None] * (ndim - 2)))]


def own_targets(shard: Shard, a: Arguments) -> Tensor:
    """For a mean every shard holds all the targets, since they give the divisor."""
    positions = (shard.boxes[0][0], *shard.boxes[0][2:])
    target: Tensor = a.target[tuple(slice(*ends) for ends in positions)] if a.reduction == MEAN else a.target
    return target


def target_weights(a: Arguments, target: Tensor, dtype: torch.dtype) -> Tensor:
    return Criterion(a.self.shape[1], a.weight, a.ignore_index, 0, dtype).target_weights(target)


def combined(parts: Tensor) -> Tensor:
    """The columns that `Criterion.losses` takes, from those of each shard of the classes."""
    exponentials = torch.stack(combine_exponentials(parts[..., 0], parts[..., 1]), -1)
    return torch.cat([exponentials, parts[..., 2:].sum(0)], -1)


def divided(total: Tensor, a: Arguments) -> Tensor:
    if a.reduction != MEAN:
        return total
    return total / target_weights(a, a.target, wide(total.dtype)).sum()


def by_position(shard: Shard, a: Arguments) -> Any:
    if a.reduction != MEAN or not shard.split:
        return shard.call(a)
    (losses,) = call_with(shard, a, target=own_targets(shard, a), reduction=NONE)
    return divided(losses.sum(dtype=wide(losses.dtype)), a).to(losses.dtype)


@rule(aten.nll_loss_nd.default, aten.nll_loss.default)
def class_loss(a: Arguments, shapes: Shapes) -> Rule | None:
    if a.self.ndim < 2:
        return None
    positions = position_dims(a.self.ndim)
    operands = {a.self: [positions[0], None, *positions[1:]]} | ({} if a.reduction == MEAN else {a.target: positions})
    positional = named(["sample"] if a.reduction == MEAN else [])  # a shard finds its targets by its position
    results = [positions if a.reduction == NONE else []]
    return Rule(operands, results, by_position, positional=positional, dense=not hasattr(a, "label_smoothing"))


def soft_cross_entropy(a: Arguments) -> Rule:
    def local(shard: Shard, a: Arguments) -> Any:
        (loss,) = shard.call(a)
        return loss * (a.self.numel() / elements) if a.reduction == MEAN and shard.split else loss

    positions, elements = position_dims(a.self.ndim), torch.Size(a.self.shape).numel()
    dims = [positions[0], None, *positions[1:]]
    return Rule({a.self: dims, a.target: dims}, [positions if a.reduction == NONE else []], local)


@rule(aten.cross_entropy_loss.default)
def cross_entropy(a: Arguments, shapes: Shapes) -> Rule | None:
    """The classes are `channel`. Where they are split, the four numbers of a `Criterion` are all that travels."""

    def measure(shard: Shard, a: Arguments) -> Tensor:
        x, target = a.self.to(dtype), own_targets(shard, a)
        start, stop = shard.ranges["channel"]
        foreign = on_other_shards(target, (start, stop), classes)
        foreign |= target == a.ignore_index
        picked = x.gather(1, (target - start).masked_fill(foreign, 0).unsqueeze(1)).squeeze(1).masked_fill(foreign, 0)
        statistics = [*exponential_sums(x, 1), picked]
        if a.label_smoothing:
            weighted = x if a.weight is None else x * a.weight[(slice(start, stop), *[None] * (x.ndim - 2))]
            statistics.append(weighted.sum(1))
        return torch.stack(statistics, -1)

    def finish(shard: Shard, a: Arguments, parts: Tensor) -> Tensor:
        target = own_targets(shard, a)
        criterion = Criterion(classes, a.weight, a.ignore_index, a.label_smoothing, dtype)
        return reduced(criterion.losses(combined(parts), target), target, a)

    def local(shard: Shard, a: Arguments) -> Any:
        if not shard.compact or a.self.ndim != 2 or a.label_smoothing or not a.self.numel():
            return by_position(shard, a)
        target = own_targets(shard, a) if shard.split else a.target
        losses = Surprise.apply(a.self, target.masked_fill(target == a.ignore_index, 0), dtype)
        return reduced(losses if a.weight is None else target_weights(a, target, dtype) * losses, target, a)

    def reduced(losses: Tensor, target: Tensor, a: Arguments) -> Tensor:
        losses = losses.masked_fill(target == a.ignore_index, 0)
        loss = losses if a.reduction == NONE else divided(losses.sum(), a)
        return loss if torch.is_autocast_enabled(loss.device.type) else loss.to(a.self.dtype)

    if a.self.ndim >= 2 and a.target.dtype.is_floating_point:
        return soft_cross_entropy(a)
    described = class_loss(a, shapes)
    if described is not None and a.target.dtype == torch.int64:
        positions, classes, dtype = position_dims(a.self.ndim), a.self.shape[1], wide(a.self.dtype)
        described.operands = {**described.operands, a.self: [positions[0], "channel", *positions[1:]]}
        shape = (*a.target.shape, 4 if a.label_smoothing else 3)
        described.local, described.any_size = local, True
        described.two_pass = TwoPass(named(["channel"]), shape, [*positions, None], dtype, measure, finish)
    return described
