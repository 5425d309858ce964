"""Padding and interpolation."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import torch
from torch import Tensor

from layerwise.graph.factors import Arguments, Range, Rule, Shard, Span, rule
from layerwise.graph.rules.common import (
    SPATIAL,
    Shapes,
    aten,
    call_with,
    crop,
    each,
    holds_at_least,
    image_dims,
    named,
    wide,
)  # fmt: skip


@rule(aten.pad.default, aten.constant_pad_nd.default)
def pad(a: Arguments, shapes: Shapes) -> Rule:
    """A shard pads only at the true edges. To reflect, it must hold the elements that it mirrors."""

    def missing(span: Span, own: Range, size: int) -> tuple[int, int]:
        first, last = span.reach(*own)
        return max(-first, 0), max(last - size, 0)

    def local(shard: Shard, a: Arguments) -> Any:
        amounts = list(a.pad)
        for index, span in spans.items():
            if span.factor in shard.split:
                amounts[2 * index : 2 * index + 2] = missing(span, shard.ranges[span.factor], shape[-1 - index])
        return call_with(shard, a, pad=amounts)

    def legal(ranges: Mapping[str, Sequence[Range]]) -> bool:
        for index, span in spans.items():
            for own in ranges.get(span.factor, ()):
                low, high = span.within(*own, shape[-1 - index])
                if high - low <= (max(missing(span, own, shape[-1 - index])) if mode == "reflect" else 0):
                    return False
        return True

    mode, shape = getattr(a, "mode", "constant"), a.self.shape
    result = each(a.self.ndim)
    source: list[str | Span | None] = [*result]
    spans: dict[int, Span] = {}  # by the pair of `pad`, which counts from the last dim
    for index, (before, after) in enumerate(zip(a.pad[::2], a.pad[1::2], strict=True)):
        if (mode == "circular" and (before or after)) or (mode != "constant" and min(before, after) < 0):
            source[-1 - index] = result[-1 - index] = None
        elif before or after:
            source[-1 - index] = spans[index] = Span(f"dim{len(shape) - 1 - index}", 1, -before, -before)
    sizes = {span.factor: shapes[0][-1 - index] for index, span in spans.items()}
    cheap = mode == "constant"
    return Rule({a.self: source}, [result], local, cheap=cheap, sizes=sizes, legal=legal, positional=named(sizes))


@dataclass(frozen=True)
class Axis:
    """One interpolated dim. Output o lies at o·step of the input, or at (o + ½)·step - ½ if corners are not aligned."""

    dim: int  # among the spatial ones
    before: int
    after: int
    step: Fraction
    aligned: bool

    @property
    def ratio(self) -> int:
        """By how much the dim grows, if every input then has the same outputs around it; else 0."""
        periodic = self.step.numerator == 1 and not self.aligned and self.after == self.before * self.step.denominator
        return self.step.denominator if periodic else 0

    def span(self, factor: str, taps: int) -> Span:
        if self.ratio:
            margin, half = (taps // 2 - 1) * self.ratio, self.ratio // 2
            return Span(factor, 1, *((-half - margin, self.ratio - half + margin) if taps > 1 else (0, 0)), self.ratio)
        # Wide enough for either convention, and for a position that rounds across an element.
        step, per = self.step.numerator, self.step.denominator
        return Span(factor, step, -per, step + 2 * per, per)


def nearest_rows(shard: Shard, a: Arguments, axis: Axis, own: Range, low: int) -> Tensor:
    """The operator itself, run on the positions, says which element each output copies."""
    x, count = a.input, a.input.ndim - 2
    positions = torch.arange(axis.before, dtype=wide(x.dtype), device=x.device)
    positions = positions.view(1, 1, *(-1 if dim == axis.dim else 1 for dim in range(count)))
    (sources,) = resize(shard, a, positions, {axis.dim: axis.after})
    rows: Tensor = x.index_select(axis.dim + 2, sources.flatten()[own[0] : own[1]].long() - low)
    return rows


def linear_rows(x: Tensor, axis: Axis, own: Range, low: int) -> Tensor:
    outputs, step = torch.arange(*own, dtype=wide(x.dtype), device=x.device), float(axis.step)
    sources = outputs * step if axis.aligned else ((outputs + 0.5) * step - 0.5).clamp_min(0)
    lower = sources.long()
    weight = (sources - lower).view(-1, *[1] * (x.ndim - 3 - axis.dim))
    dim = axis.dim + 2
    first, second = (x.index_select(dim, (i - low).clamp(0, x.shape[dim] - 1)) for i in (lower, lower + 1))
    return torch.addcmul(first * (1 - weight), second, weight).to(x.dtype)  # `lerp` makes NaN of an infinity


def resize(shard: Shard, a: Arguments, x: Tensor, sizes: Mapping[int, int]) -> Any:
    """Interpolates the spatial dims in `sizes`, and leaves the others."""
    if a.output_size is None:
        return call_with(
            shard, a, input=x, scale_factors=[s if d in sizes else 1.0 for d, s in enumerate(a.scale_factors)]
        )
    return call_with(shard, a, input=x, output_size=[sizes.get(dim, size) for dim, size in enumerate(x.shape[2:])])


def interpolate(a: Arguments, shape: tuple[int, ...], taps: int) -> Rule:
    """`taps` inputs along each dim make an output. With 0, positions stay whole."""

    def local(shard: Shard, a: Arguments) -> Any:
        x, sizes, starts = a.input, dict(enumerate(shape[2:])), [0] * count
        # The operator would weigh the neighbours along a finished dim by 0, which makes NaN of an infinity.
        all_by_rows = taps == 2 and any(not axes[factor].ratio for factor in axes if factor in shard.split)
        for factor, axis in axes.items():
            own, (low, high) = shard.ranges[factor], shard.boxes[0][axis.dim + 2]
            if all_by_rows or (factor in shard.split and not axis.ratio):
                a.input = x
                x = nearest_rows(shard, a, axis, own, low) if taps == 1 else linear_rows(x, axis, own, low)
                del sizes[axis.dim]
            elif factor in shard.split:
                sizes[axis.dim], starts[axis.dim] = (high - low) * axis.ratio, own[0] - low * axis.ratio
        return crop(resize(shard, a, x, sizes)[0], starts, shard.shapes[0]) if sizes else x

    taps = taps if taps == 1 or a.input.dtype.is_floating_point else 0  # kernels round bytes in ways of their own
    count, aligned = len(shape) - 2, getattr(a, "align_corners", False)
    axes: dict[str, Axis] = {}
    for dim, (factor, before, after) in enumerate(zip(SPATIAL[count], a.input.shape[2:], shape[2:], strict=True)):
        step = Fraction(before - 1, max(after - 1, 1)) if aligned else Fraction(before, after)
        if a.output_size is None and not aligned:
            step = 1 / Fraction(a.scale_factors[dim])
        axis = Axis(dim, before, after, step, aligned)
        # Kernels disagree on whether a dim that keeps its size under another scale than 1 is copied.
        if taps and step and (axis.ratio or (taps <= 2 and before != after)):
            axes[factor] = axis
    spans = {factor: axis.span(factor, taps) for factor, axis in axes.items()}
    lead = image_dims(len(shape), count)
    source, result = [spans.get(f) for f in SPATIAL[count]], [f if f in axes else None for f in SPATIAL[count]]
    legal = holds_at_least({factor: (spans[factor], axis.before, 1) for factor, axis in axes.items()})
    return Rule({a.input: [*lead, *source]}, [[*lead, *result]], local, legal=legal)


def register(taps: int, *names: str) -> None:
    rule(*(getattr(aten, name).vec for name in names))(lambda a, shapes: interpolate(a, shapes[0], taps))


register(0, "_upsample_bilinear2d_aa", "_upsample_bicubic2d_aa")
register(1, *(f"{mode}{count}d" for mode in ("upsample_nearest", "_upsample_nearest_exact") for count in SPATIAL))
register(2, "upsample_linear1d", "upsample_bilinear2d", "upsample_trilinear3d")
register(4, "upsample_bicubic2d")


@rule(aten.grid_sampler.default)
def grid_sample(a: Arguments, shapes: Shapes) -> Rule:
    spatial = SPATIAL[a.input.ndim - 2]
    operands = {a.input: ["sample", "channel", *[None] * len(spatial)], a.grid: ["sample", *spatial, None]}
    return Rule(operands, [["sample", "channel", *spatial]])
