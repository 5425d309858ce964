"""Normalisations."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from layerwise.graph import operators
from layerwise.graph.factors import Arguments, Dims, Operand, Rule, Shard, Span, TwoPass, rule
from layerwise.graph.ir import Layer
from layerwise.graph.kernels import group_norm as channels_last
from layerwise.graph.kernels.strides import unambiguous
from layerwise.graph.rules.common import SPATIAL, Shapes, aten, call_with, each, named, present, wide


def moments(x: Tensor, dims: Sequence[int]) -> Tensor:
    """One shard's count, mean and variance over `dims`, stacked on a new last dim."""
    variance, mean = torch.var_mean(x.to(wide(x.dtype)), list(dims), correction=0)
    return torch.stack([torch.full_like(mean, x.numel() // mean.numel()), mean, variance], -1)


def combine(parts: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The count, mean and variance of all shards together (Chan, Golub and LeVeque's update)."""
    counts, means, variances = parts.unbind(-1)
    counts = counts.detach()
    count = counts.sum(0)
    mean = (counts * means).sum(0) / count
    return count, mean, (counts * (variances + (means - mean).square())).sum(0) / count


def scale_channels(a: Arguments, mean: Tensor, inverse_deviation: Tensor) -> Tensor:
    shape = (-1, *[1] * (a.input.ndim - 2))
    scale = inverse_deviation if a.weight is None else inverse_deviation * a.weight
    shift = -mean * scale if a.bias is None else a.bias - mean * scale
    return torch.addcmul(shift.view(shape), a.input, scale.view(shape)).to(a.input.dtype)


def channel_dims(ndim: int) -> list[str | None]:
    return ["sample", "channel", *SPATIAL.get(ndim - 2, [None] * (ndim - 2))]


def with_running_statistics(a: Arguments, dims: Dims) -> Mapping[Operand, Dims]:
    per_channel = [(operand, ["channel"]) for operand in (a.weight, a.bias, a.running_mean, a.running_var)]
    return present((a.input, dims), *per_channel)


def running_statistics(layer: Layer) -> list[Operand]:
    """Those that a layer only updates, by its `momentum`. They are found by argument, since some have no rule."""
    found = (layer.arguments.get(name) for name in ("running_mean", "running_var"))
    return [operand for operand in found if operand is not None and len(layer.results) > 1]


def with_plain_strides(shard: Shard, a: Arguments) -> Any:
    """The CPU's backward ignores the strides of the vectors, and silently gives wrong gradients."""
    vectors = {name: t.contiguous() for name, t in vars(a).items() if isinstance(t, Tensor) and t.ndim == 1}
    return call_with(shard, a, **vectors, input=unambiguous(a.input))


@rule(operators.batch_norm, traits=["batch_norm", "long_sums", "fresh"])
def batch_norm(a: Arguments, shapes: Shapes) -> Rule:
    def measure(_: Shard, a: Arguments) -> Tensor:
        return moments(a.input, [0, *range(2, a.input.ndim)])

    def finish(_: Shard, a: Arguments, parts: Tensor) -> list[Tensor]:
        count, mean, variance = combine(parts)
        inverse_deviation = (variance + a.eps).rsqrt()
        results = [scale_channels(a, mean, inverse_deviation), mean.detach(), inverse_deviation.detach()]
        if a.running_mean is not None:
            pairs = (a.running_mean, mean), (a.running_var, variance * count / (count - 1))
            results += [old.lerp(new.detach().to(old.dtype), a.momentum) for old, new in pairs]
        return results

    def replay(a: Arguments, others: Sequence[Tensor]) -> Tensor:
        return scale_channels(a, others[0], others[1])

    dims = channel_dims(a.input.ndim)
    mixed = named(dims) - {"channel"}
    two_pass = TwoPass(
        mixed, (shapes[1][0], 3), ["channel", None], wide(a.input.dtype), measure, finish, a.across_replicas
    )
    results: list[Dims] = [dims, *[["channel"]] * (len(shapes) - 1)]
    return Rule(
        with_running_statistics(a, dims), results, with_plain_strides, two_pass=two_pass, replay=replay, any_size=True
    )


@rule(aten.batch_norm.default, traits=["batch_norm", "long_sums", "fresh"])
def batch_norm_in_eval_mode(a: Arguments, shapes: Shapes) -> Rule:
    dims = channel_dims(a.input.ndim)
    return Rule(with_running_statistics(a, dims), [dims], with_plain_strides, any_size=True)


def affine(normalised: Tensor, weight: Tensor | None, bias: Tensor | None, trailing: int = 0) -> Tensor:
    index = (..., *[None] * trailing)
    normalised = normalised if weight is None else normalised * weight[index]
    return normalised if bias is None else normalised + bias[index]


@rule(aten.layer_norm.default, aten.rms_norm.default)
def layer_norm(a: Arguments, shapes: Shapes) -> Rule | None:
    def measure(_: Shard, a: Arguments) -> Tensor:
        if centres:
            return moments(a.input, range(-count, 0))
        return torch.sum(a.input.to(dtype).square(), list(range(-count, 0))).unsqueeze(-1) / elements

    def finish(_: Shard, a: Arguments, parts: Tensor) -> Tensor:
        index = (..., *[None] * count)
        if centres:
            mean, variance = (statistic[index] for statistic in combine(parts)[1:])
            normalised = (a.input - mean) * (variance + a.eps).rsqrt()
        else:
            eps = torch.finfo(dtype).eps if a.eps is None else a.eps
            normalised = a.input * (parts.sum((0, -1))[index] + eps).rsqrt()
        return affine(normalised, a.weight, a.bias if centres else None).to(a.input.dtype)

    if a.input.dtype.is_complex:
        return None
    count, dims, centres = len(a.normalized_shape), each(a.input.ndim), hasattr(a, "bias")
    kept, mixed = dims[:-count], dims[-count:]
    dtype, elements = wide(a.input.dtype), math.prod(a.normalized_shape)
    two_pass = TwoPass(named(mixed), (*shapes[0][:-count], 3 if centres else 1), [*kept, None], dtype, measure, finish)
    operands = present((a.input, dims), (a.weight, mixed), (a.bias if centres else None, mixed))
    return Rule(operands, [dims], two_pass=two_pass)


def within_groups(a: Arguments, groups: int) -> Rule:
    """Normalises each sample's groups of channels over their positions."""

    def local(shard: Shard, a: Arguments) -> Any:
        return call_with(shard, a, num_groups=a.input.shape[1] // size)

    def measure(_: Shard, a: Arguments) -> Tensor:
        return moments(a.input.unflatten(1, (-1, size)), range(2, a.input.ndim + 1))

    def finish(_: Shard, a: Arguments, parts: Tensor) -> Tensor:
        mean, variance = (statistic.repeat_interleave(size, 1) for statistic in combine(parts)[1:])
        scale = affine((variance + a.eps).rsqrt(), a.weight, None)
        shift, index = affine(-mean * scale, None, a.bias), (..., *[None] * (a.input.ndim - 2))
        return torch.addcmul(shift[index], a.input, scale[index]).to(a.input.dtype)

    size, spatial = a.input.shape[1] // groups, channel_dims(a.input.ndim)[2:]
    channel = Span.blocks("channel", size)
    dims = ["sample", channel, *spatial]
    shape = (a.input.shape[0], groups, 3)
    two_pass = TwoPass(named(spatial), shape, ["sample", "channel", None], wide(a.input.dtype), measure, finish)
    operands = present((a.input, dims), (a.weight, [channel]), (a.bias, [channel]))
    return Rule(operands, [dims], local, sizes={"channel": groups}, two_pass=two_pass)


@rule(aten.group_norm.default, traits=["long_sums"])
def group_norm(a: Arguments, shapes: Shapes) -> Rule:
    def local(shard: Shard, a: Arguments) -> Any:
        if shard.compact and channels_last.serves(a.input):
            return channels_last.GroupNorm.apply(a.input, a.weight, a.bias, size, a.eps)
        return call_with(shard, a, num_groups=a.input.shape[1] // size)

    size = a.input.shape[1] // a.num_groups
    return replace(within_groups(a, a.num_groups), local=local, any_size=True)


@rule(aten.instance_norm.default, traits=["long_sums"])
def instance_norm(a: Arguments, shapes: Shapes) -> Rule:
    if not a.use_input_stats:
        return batch_norm_in_eval_mode(a, shapes)
    if a.running_mean is None:
        return within_groups(a, a.input.shape[1])
    dims = [None, "channel", *[None] * (a.input.ndim - 2)]
    return Rule(with_running_statistics(a, dims), [dims, ["channel"], ["channel"]])


def exponential_sums(x: Tensor, dim: int) -> list[Tensor]:
    """One shard's maximum m along `dim`, and its sum of exp(x - m). A shard may be masked entirely."""
    peak = x.detach().amax(dim, keepdim=True).clamp_min(torch.finfo(x.dtype).min)
    return [peak.squeeze(dim), (x - peak).exp().sum(dim)]


def combine_exponentials(peaks: Tensor, sums: Tensor) -> tuple[Tensor, Tensor]:
    peaks = peaks.detach()
    peak = peaks.amax(0)
    return peak, (sums * (peaks - peak).exp()).sum(0)


def softmax(a: Arguments, logarithm: bool) -> Rule | None:
    def measure(_: Shard, a: Arguments) -> Tensor:
        return torch.stack(exponential_sums(a.self.to(dtype).to(wide(dtype)), along), -1)

    def finish(_: Shard, a: Arguments, parts: Tensor) -> Tensor:
        peak, total = (statistic.unsqueeze(along) for statistic in combine_exponentials(*parts.unbind(-1)))
        shifted = a.self.to(dtype) - peak
        output: Tensor = shifted - total.log() if logarithm else shifted.exp() / total
        return output.to(dtype)

    if a.self.ndim == 0:
        return None
    dims, along, dtype = each(a.self.ndim), a.dim % a.self.ndim, a.dtype or a.self.dtype
    shape = (*a.self.shape[:along], *a.self.shape[along + 1 :], 2)
    two_pass = TwoPass(
        named([dims[along]]), shape, [*dims[:along], *dims[along + 1 :], None], wide(dtype), measure, finish
    )
    return Rule({a.self: dims}, [dims], two_pass=two_pass)


rule(aten.softmax.int, aten.special_softmax.default)(lambda a, _: softmax(a, logarithm=False))
rule(aten.log_softmax.int, aten.special_log_softmax.default)(lambda a, _: softmax(a, logarithm=True))
