"""Says which call of a library a rank's part of a layer is."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch

from layerwise.cost_model.cluster.device import Device
from layerwise.cost_model.cluster.presets import family_of
from layerwise.cost_model.kernels.library import (
    AttentionCall,
    AttentionKernel,
    ConvolutionCall,
    LibraryCall,
    ProductCall,
)
from layerwise.cost_model.kernels.speeds import Precision
from layerwise.cost_model.simulate import constants
from layerwise.graph.ir import Layer
from layerwise.graph.kernels import attention
from layerwise.graph.kernels.blocked_stem import LANES, in_lanes
from layerwise.graph.local import operand_spans
from layerwise.graph.rules.common import per_dim

RESULT, LEFT, RIGHT = range(3)  # the passes of a product or a convolution
BACKWARD = 1  # attention's


class LayerPart(NamedTuple):
    """What one call computes of a layer."""

    flops: float
    operands: Sequence[float]  # elements
    result: float
    lengths: Mapping[str, int]  # of the factors that are split


class LayerPasses(NamedTuple):
    call: LibraryCall
    forward: int
    backward: set[int]
    rearranged_bytes: float = 0  # that a generated kernel moves first
    transposed_bytes: float = 0  # that are moved in each pass, to have the channels last


def uses_tf32(layer: Layer) -> bool:
    """torch's older `allow_tf32` flags set these too, but raise when read once one of these has been set."""
    cudnn: Any = torch.backends.cudnn
    recurrent = "recurrent" in layer.traits
    library = cudnn.conv if layer.is_convolution else cudnn.rnn if recurrent else torch.backends.cuda.matmul
    return bool(library.fp32_precision == "tf32")


def precision_of(layer: Layer, dtype: torch.dtype, device: Device) -> Precision | None:
    """None where no table holds such kernels: on a GPU without matrix units, or for convolutions that use none."""
    if device.kind != "cuda" or device.fp16_flops_per_second < 2 * device.fp32_flops_per_second * 1.01:
        return None
    if dtype == torch.float32:
        wide: Precision = "tf32" if uses_tf32(layer) and "attention" not in layer.traits else "fp32"
        plain = wide == "fp32" or device.tf32_flops_per_second <= device.fp32_flops_per_second
        return wide if not plain else None if layer.is_convolution else "fp32"
    if dtype == torch.bfloat16:
        return "bf16" if device.bf16_flops_per_second > device.fp32_flops_per_second else None
    return "fp16" if dtype == torch.float16 else None


def passes_of(layer: Layer, part: LayerPart, device: Device, fused: bool) -> LayerPasses | None:
    precision = precision_of(layer, layer.autocast or layer.results[0].dtype, device)
    if precision is None or not (part.flops and part.result and all(part.operands)):
        return None
    if "attention" in layer.traits:
        return _attention(layer, part, precision, device)
    return _convolution(layer, part, precision, fused) if layer.is_convolution else _product(layer, part, precision)


def _product(layer: Layer, part: LayerPart, precision: Precision) -> LayerPasses | None:
    """Any contraction of two tensors: each of the three lacks one of the rows, the columns and the depth."""
    factors = ([span.factor for span in operand_spans(layer, i) if span] for i in range(len(layer.operands)))
    contracted = [index for index, own in enumerate(factors) if "reduce" in own]
    if len(contracted) != 2:
        return None
    products, (left, right) = part.flops / 2, contracted
    columns, rows, depth = (products / size for size in (part.operands[left], part.operands[right], part.result))
    grouped = "grouped" in layer.traits and precision == "bf16"
    sizes = (
        products / (rows * columns * depth),
        rows,
        in_lanes(math.ceil(columns - 0.01)),
        in_lanes(math.ceil(depth - 0.01)),
    )
    call = ProductCall(precision, *sizes, len(layer.operands) > 2 and not grouped, grouped)
    return LayerPasses(
        call, RESULT, {own for own, at in ((LEFT, left), (RIGHT, right)) if at in layer.autograd.trained}
    )


def _convolution(layer: Layer, part: LayerPart, precision: Precision, fused: bool) -> LayerPasses:
    """A transposed one is a plain one's gradient of the input."""
    a, image = layer.arguments, layer.results[0]
    source, weight = layer.operands[a["input"].index], layer.operands[a["weight"].index]
    transposed = a.get("transposed", "slides" not in layer.traits)
    given, weights = part.operands[a["input"].index], part.operands[a["weight"].index]
    before, after = (part.result, given) if transposed else (given, part.result)
    window, dims, pixels = math.prod(weight.shape[2:]), len(weight.shape) - 2, part.flops / 2 / weights
    groups = part.lengths.get("channel", a["groups"]) if a["groups"] > 1 else 1
    others = after / pixels
    channels = weights / window / others * groups
    side = part.lengths.get("width", (source if transposed else image).shape[-1])
    last = image.order[-1] == 1 or (dims == 2 and groups < channels)
    shrink = before / channels / pixels
    call = ConvolutionCall(precision, pixels, shrink, side, dims, window, channels, others, groups, last)
    forward, to_input = (LEFT, RESULT) if transposed else (RESULT, LEFT)
    backward = {
        own for own, name in ((to_input, "input"), (RIGHT, "weight")) if a[name].index in layer.autograd.trained
    }
    if fused and "slides" in layer.traits and layer.autograd.private_bytes and dims == 2 and 1 < channels < LANES:
        stride = per_dim(a["stride"], 2)  # as `blocked_stem` runs it
        taps = math.prod(-(-size // step) for size, step in zip(weight.shape[2:], stride, strict=True))
        blocked = in_lanes(round(math.prod(stride) * channels))
        call = call._replace(shrink=shrink / math.prod(stride), window=taps, channels=blocked)
        return LayerPasses(call, forward, backward, (given + call.shrink * pixels * blocked) * source.dtype.itemsize)
    transposes = last and image.order[-1] != 1 and window > 1
    moved = before + after if transposes else given * (last and fused and window > 1 and source.order[-1] != 1)
    return LayerPasses(call, forward, backward, 0, 2 * moved * image.dtype.itemsize)


def _attention(layer: Layer, part: LayerPart, precision: Precision, device: Device) -> LayerPasses:
    a, width = layer.arguments, layer.results[0].shape[-1]
    query, key = a["query"], a["key"]
    rows, mean_width = part.result / width, (width + query.shape[-1]) / 2
    has_pattern = any(a.get(name) is not None for name in ("keep", "key_groups", "low")) or bool(a.get("high"))
    kernel: AttentionKernel = "cudnn"
    if precision == "fp32":
        kernel = "fp32"
    elif has_pattern and attention.skips(query.dtype, key.shape[-1], width):
        kernel = "tiles"
    elif has_pattern or a.get("attn_mask") is not None:
        kernel = "masked"
    elif not torch.backends.cuda.cudnn_sdp_enabled() and family_of(device.name) not in constants.BEFORE_HOPPER:
        kernel = "flash"
    sharing = max(math.prod(query.shape[:-2]) / math.prod(key.shape[:-2]), 1)
    switches = layer.rule.load is not None, bool(a["dropout_p"])
    call = AttentionCall(precision, kernel, rows, part.flops / 4 / rows / mean_width, mean_width, sharing, *switches)
    return LayerPasses(call, RESULT, {BACKWARD} if layer.autograd.trained else set())
