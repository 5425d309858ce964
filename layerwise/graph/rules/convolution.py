"""Convolutions, plain and transposed, in one to three dims.

A shard pads through the operator's own argument and crops the surplus, since an explicit pad would
copy the input and keep the copy for backward.
"""

import math
from typing import Any

import torch

from layerwise.graph.factors import Arguments, Dims, Local, Operand, Rule, Shard, Span, rule
from layerwise.graph.kernels import blocked_stem
from layerwise.graph.rules.common import SPATIAL, Shapes, aten, call_with, crop, holds_at_least, once, per_dim, present
from layerwise.graph.symbolic.sizes import formulas_in


def describe(a: Arguments, shape: tuple[int, ...], windows: list[Span], local: Local, transposed: bool) -> Rule:
    """Groups split as `channel`, whole. Without groups, output channels are `channel` and input channels `reduce`."""
    factors, kernel = [window.factor for window in windows], [None] * len(windows)
    sizes: dict[str, int] = {}
    taken: str | Span = "reduce"
    given: str | Span = "channel"
    weight: Dims = [taken, given] if transposed else [given, taken]
    if a.groups > 1:
        sizes["channel"] = a.groups
        taken, given = (Span.blocks("channel", size // a.groups) for size in (a.input.shape[1], shape[1]))
        weight = [taken if transposed else given, None]
    operands = present((a.input, ["sample", taken, *windows]), (a.weight, [*weight, *kernel]), (a.bias, [given]))
    flops = 2 * math.prod(a.input.shape if transposed else shape) * math.prod(a.weight.shape[1:])
    legal = holds_at_least({w.factor: (w, size, 1) for w, size in zip(windows, a.input.shape[2:], strict=True)})
    fixed = not transposed and not formulas_in(a.input.shape[2:])  # the blocked stem needs its image's size
    return Rule(operands, [["sample", given, *factors]], local, flops, sizes=sizes, legal=legal, any_size=fixed)


def local_groups(shard: Shard, groups: int) -> int:
    start, stop = shard.ranges["channel"]
    return stop - start if groups > 1 else 1


def extents(weight: Operand, dilation: list[int]) -> list[int]:
    """From a kernel's first element to its last."""
    return [step * (size - 1) for size, step in zip(weight.shape[2:], dilation, strict=True)]


@rule(aten.conv1d, aten.conv2d, aten.conv3d, traits=["convolution", "slides", "fresh"])
def convolution(a: Arguments, shapes: Shapes) -> Rule | None:
    def local(shard: Shard, a: Arguments) -> Any:
        bias, groups = once(shard, a.bias), local_groups(shard, a.groups)
        if shard.split.isdisjoint(SPATIAL[count]):
            plain = a.groups == 1 and set(dilation) == {1} and not isinstance(a.padding, str)
            if shard.compact and plain and blocked_stem.pays(a.input, a.weight, stride):
                return blocked_stem.convolve(a.input, a.weight, bias, stride, per_dim(a.padding, count))
            return call_with(shard, a, bias=bias, groups=groups)
        padding, surplus = [], []
        for window, (low, high) in zip(windows, shard.boxes[0][2:], strict=True):
            first, last = window.reach(*shard.ranges[window.factor])
            before, after = low - first, last - high
            # Padding is symmetric, so it grows by whole strides until it covers the far end too.
            surplus.append(max(0, -((before - max(after, 0)) // window.step)))
            padding.append(before + surplus[-1] * window.step)
        output = torch.convolution(a.input, a.weight, bias, stride, padding, dilation, False, [0] * count, groups)
        return crop(output, surplus, shard.shapes[0])

    count = a.weight.ndim - 2
    if a.input.ndim != a.weight.ndim or a.input.dtype.is_complex:
        return None
    stride, dilation = per_dim(a.stride, count), per_dim(a.dilation, count)
    reach = extents(a.weight, dilation)
    if isinstance(a.padding, str):
        padding = [extent // 2 if a.padding == "same" else 0 for extent in reach]
    else:
        padding = per_dim(a.padding, count)
    windows = [Span(f, s, -p, e - p) for f, s, p, e in zip(SPATIAL[count], stride, padding, reach, strict=True)]
    return describe(a, shapes[0], windows, local, transposed=False)


@rule(aten.conv_transpose1d, aten.conv_transpose2d, aten.conv_transpose3d, traits=["convolution"])
def transposed_convolution(a: Arguments, shapes: Shapes) -> Rule | None:
    """Input i reaches outputs i·stride - padding to i·stride - padding + extent."""

    def local(shard: Shard, a: Arguments) -> Any:
        own, extra, starts = list(padding), per_dim(a.output_padding, count), [0] * count
        for dim, (factor, (low, high)) in enumerate(zip(SPATIAL[count], shard.boxes[0][2:], strict=True)):
            if factor in shard.split:
                start, stop = (end + padding[dim] for end in shard.ranges[factor])
                own[dim], starts[dim] = 0, start - low * stride[dim]
                extra[dim] = max(0, stop - (high - 1) * stride[dim] - reach[dim] - 1)
        bias, groups = once(shard, a.bias), local_groups(shard, a.groups)
        (output,) = call_with(shard, a, bias=bias, groups=groups, padding=own, output_padding=extra)
        return crop(output, starts, shard.shapes[0])

    count = a.weight.ndim - 2
    if a.input.ndim != a.weight.ndim:
        return None
    stride, padding = per_dim(a.stride, count), per_dim(a.padding, count)
    reach = extents(a.weight, per_dim(a.dilation, count))
    settings = zip(SPATIAL[count], stride, padding, reach, strict=True)
    windows = [Span(f, 1, p + min(s - 1 - e, 0), p, s) for f, s, p, e in settings]
    return describe(a, shapes[0], windows, local, transposed=True)


@rule(aten.convolution.default, traits=["convolution"])
def either_convolution(a: Arguments, shapes: Shapes) -> Rule | None:
    return (transposed_convolution if a.transposed else convolution)(a, shapes)
