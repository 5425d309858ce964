"""The time that a rank spends on one layer: estimated from the device's figures, or measured."""

import math
from collections import Counter
from collections.abc import Hashable, Iterable, Mapping
from typing import NamedTuple

import torch

from layerwise.cost_model.cluster.device import Device
from layerwise.cost_model.kernels.calls import LayerPart, LayerPasses, passes_of, precision_of, uses_tf32
from layerwise.cost_model.kernels.generated import GeneratedPrices
from layerwise.cost_model.kernels.library import LibraryCall, ProductCall, library_seconds
from layerwise.cost_model.kernels.speeds import Speeds
from layerwise.cost_model.simulate import constants
from layerwise.cost_model.simulate.heads import HeadShard
from layerwise.graph.factors import REPLICA
from layerwise.graph.ir import Layer
from layerwise.graph.local import Placed, Split, folds, operand_spans, result_spans, vectorises
from layerwise.graph.splits import parts_of
from layerwise.mesh import Mesh, chunks

WINOGRAD_GAIN = 2.25  # F(2×2, 3×3) takes 16 products for 36


class Times(NamedTuple):
    forward: float
    backward: float


class Work(NamedTuple):
    """The most that one rank has of a layer."""

    lengths: tuple[tuple[str, int], ...]  # of the factors that are split
    held: int  # replicas

    def share(self, layer: Layer) -> float:
        """Of one replica's whole layer."""
        return self.held * math.prod([length / layer.rule.sizes[factor] for factor, length in self.lengths])


def work_of(layer: Layer, split: Split, mesh: Mesh, replicas: int) -> Work:
    lengths = sorted((f, chunks(layer.rule.sizes[f], parts)[0][1]) for f, parts in parts_of(split, mesh).items())
    degree = math.prod(size for size, factor in zip(mesh.sizes, split, strict=True) if factor == REPLICA)
    return Work(tuple(lengths), 1 if layer.shared else replicas // degree)


def uneven_factor(layer: Layer) -> str | None:
    """The factor along which shards of one length differ in work, as when later queries see more keys."""
    return next(iter(layer.rule.positional), None) if layer.rule.load else None


def heaviest_load(layer: Layer, work: Work) -> float:
    """What the busiest shard has to do, over what its length alone would say."""
    factor, lengths = uneven_factor(layer), dict(work.lengths)
    if layer.rule.load is None or factor not in lengths:
        return 1
    length, spare = lengths[factor], layer.rule.sizes[factor] - lengths[factor]
    return max(layer.rule.load(start, start + length) for start in (0, spare // 2, spare))


def busiest_rank(steps: Iterable[Placed]) -> int:
    """The rank that the others wait for. That is rank 0, whose shards are longest, unless causal attention is cut."""
    flops: Counter[int] = Counter()
    for step in steps:
        if (load := step.layer.rule.load) and (factor := uneven_factor(step.layer)) in step.axes:
            ranges = step.ranges(factor)
            for rank in range(step.mesh.ranks):
                start, stop = ranges[step.mesh.index(rank, step.axes[factor])]
                flops[rank] += round(step.layer.rule.flops * load(start, stop) * (stop - start) / step.sizes[factor])
    return max(flops, key=flops.__getitem__, default=0)


def kind_of(layer: Layer) -> Hashable:
    """LayerPasses derive layers that keep their signature: fragments, and the halves of a normalisation."""
    return layer.signature, layer.rule.sizes.get("sample"), len(layer.operands), layer.results[0].shape


def suits_winograd(layer: Layer) -> bool:
    if "slides" not in layer.traits or layer.arguments["weight"].shape[2:] != (3, 3):
        return False
    return {layer.arguments["groups"], *layer.arguments["stride"], *layer.arguments["dilation"]} == {1}


class Outline(NamedTuple):
    """What an estimate needs of a layer."""

    tensors: list[tuple[int, tuple[str, ...], bool]]  # operands, then results: bytes, factors, and if per replica
    batches: bool  # whether several replicas make one call
    matrix_factors: tuple[str, ...]


class ComputeModel:
    def __init__(self, device: Device, fused: bool) -> None:
        self.device, self.fused = device, fused
        self.speeds, self.generated = Speeds.of(device), GeneratedPrices(device)
        self.bytes_per_second = self.speeds.bytes_per_second
        self.measured: dict[tuple[Hashable, Work], Times] = {}
        # Measured over estimated, by signature, for the splits that were not timed themselves.
        self.corrections: dict[int, Times] = {}
        self._shapes: dict[Hashable, Outline] = {}
        self._estimates: dict[tuple[Hashable, Work], Times] = {}
        self._works: dict[object, Work] = {}

    def work(self, step: Placed) -> Work:
        key = step.split, step.mesh.sizes, step.replicas, step.layer.shared, *step.layer.rule.sizes.items()
        if key not in self._works:
            self._works[key] = work_of(step.layer, step.split, step.mesh, step.replicas)
        return self._works[key]

    def shape(self, layer: Layer) -> Outline:
        kind = kind_of(layer)
        if kind not in self._shapes:
            dims = [operand_spans(layer, i) for i in range(len(layer.operands))]
            dims += [result_spans(layer, i) for i in range(len(layer.results))]
            tensors = [
                (value.size_bytes, tuple(span.factor for span in spans[1:] if span), not value.shared)
                for value, spans in zip((*layer.operands, *layer.results), dims, strict=True)
            ]
            matrix = tuple(factor for factor in ("channel", "reduce") if layer.rule.sizes.get(factor, 1) > 1)
            self._shapes[kind] = Outline(tensors, folds(layer) or vectorises(layer), matrix)
        return self._shapes[kind]

    def tensor_bytes(self, layer: Layer, work: Work) -> list[float]:
        """Of the operands, then the results."""
        shares = {factor: length / layer.rule.sizes[factor] for factor, length in work.lengths}
        return [
            size * (work.held if own else 1) * math.prod([shares[f] for f in factors if f in shares])
            for size, factors, own in self.shape(layer).tensors
        ]

    def times(self, layer: Layer, work: Work) -> Times:
        key = kind_of(layer), work
        if key in self.measured:
            return self.measured[key]
        estimate = self.estimate(layer, work)
        ratios = self.corrections.get(layer.signature)
        return (
            estimate
            if ratios is None
            else Times(estimate.forward * ratios.forward, estimate.backward * ratios.backward)
        )

    def note(self, layer: Layer, work: Work, times: Times) -> None:
        self.measured[kind_of(layer), work] = times
        estimate = self.estimate(layer, work)
        self.corrections.setdefault(
            layer.signature, Times(*(a / b if b else 1 for a, b in zip(times, estimate, strict=True)))
        )

    def estimate(self, layer: Layer, work: Work) -> Times:
        key = kind_of(layer), work
        if key not in self._estimates:
            self._estimates[key] = self._estimate(layer, work)
        return self._estimates[key]

    def _estimate(self, layer: Layer, work: Work) -> Times:
        """Where no table serves, each kernel takes its launch, plus the longer of its arithmetic and its traffic."""
        device, needs, rule, shape = self.device, layer.autograd, layer.rule, self.shape(layer)
        sizes = self.tensor_bytes(layer, work)
        operands, results = sizes[: len(layer.operands)], sizes[len(layer.operands) :]
        calls = 1 if shape.batches else work.held
        launch = device.kernel_seconds * calls
        share = work.share(layer)
        private = needs.private_bytes * share
        if len(needs.views) == len(results):
            forward, backward = 0.0, (launch + sum(sizes) / self.bytes_per_second if sum(results) < operands[0] else 0)
        elif rule.flops and "chunks" in layer.traits:
            forward, backward = self._chunked(layer, work)
        elif rule.flops and (times := self._from_tables(layer, work, calls)):
            forward, backward = times
        elif rule.flops:
            arithmetic = rule.flops * share / self._flops_per_second(layer, work, dict(work.lengths))
            arithmetic *= heaviest_load(layer, work)
            shorter, longer = sorted((arithmetic, sum(sizes) / self.bytes_per_second))
            forward = 2 * launch + longer + constants.SHORTER_EXPOSED * shorter
            products = sum(len(layer.operands[index].shape) > 1 for index in needs.trained)
            backward = min(constants.MOST_BACKWARD_PRODUCTS, products) * forward
        else:
            # A normalisation reads its input once for the statistics and once more to apply them.
            passes = 2 if rule.two_pass else 1
            forward = passes * launch + (passes * sum(operands) + sum(results) + private) / self.bytes_per_second
            read = sum(operands[i] for i in needs.saved_operands) + sum(
                results[i] for i in (*needs.saved_results, *needs.outputs)
            )
            backward = (
                passes * launch
                + (passes * read + private + sum(operands[i] for i in needs.trained)) / self.bytes_per_second
            )
            backward *= "free_backward" not in layer.traits
            slowdown = self._slowdown(layer)
            forward, backward = slowdown * forward, slowdown * backward
        if not shape.batches and work.held > 1:  # the replicas' results are stacked
            forward, backward = (seconds + 2 * sum(results) / self.bytes_per_second for seconds in (forward, backward))
        if device.kind == "cpu":
            forward += constants.EAGER_LAYER_SECONDS[0] * calls
            backward += constants.EAGER_LAYER_SECONDS[1] * calls
        return Times(forward, backward if needs.outputs else 0)

    def _passes(self, layer: Layer, work: Work, calls: int) -> LayerPasses | None:
        pairs = zip(self.tensor_bytes(layer, work), (*layer.operands, layer.results[0]), strict=False)
        *operands, result = (size / value.dtype.itemsize / (1 if value.shared else calls) for size, value in pairs)
        flops = layer.rule.flops * work.share(layer) * heaviest_load(layer, work) / calls
        return passes_of(layer, LayerPart(flops, operands, result, dict(work.lengths)), self.device, self.fused)

    def _from_tables(self, layer: Layer, work: Work, calls: int) -> Times | None:
        if (passes := self._passes(layer, work, calls)) is None:
            return None
        seconds, beside = library_seconds(passes.call, self.speeds), self.beside_library(layer, work, passes)
        if not layer.is_convolution:
            seconds = self._sustained(passes.call, seconds)
        elif self.fused:
            seconds = [own * constants.TUNED_CONVOLUTIONS.get(passes.call.table, 1) for own in seconds]
        if passes.transposed_bytes:
            seconds = [own + self.generated.seconds("columns", passes.transposed_bytes) for own in seconds]
        backward = sum(seconds[index] for index in passes.backward)
        return Times(calls * seconds[passes.forward] + beside.forward, calls * backward + beside.backward)

    def _sustained(self, call: LibraryCall, seconds: list[float]) -> list[float]:
        each = constants.SUSTAINED_SLOWDOWN / self.speeds.flops_per_second[call.precision]
        return [own + each * flops for own, (flops, _) in zip(seconds, call.loads(), strict=True)]

    def beside_library(self, layer: Layer, work: Work, passes: LayerPasses | None = None) -> Times:
        """On a GPU: a stem's rearranging, the sum for a bias's gradient, and an unfused convolution's bias."""
        passes, price, operands = passes or self._passes(layer, work, 1), self.generated.seconds, layer.operands
        forward = price("pointwise", passes.rearranged_bytes) if passes and passes.rearranged_bytes else 0
        biases = [] if "attention" in layer.traits else [i for i, value in enumerate(operands) if len(value.shape) == 1]
        if len(operands) < 3 or not biases:
            return Times(forward, 0)
        result_bytes = self.tensor_bytes(layer, work)[len(operands)]
        if layer.is_convolution and not self.fused:
            forward += price("broadcast", 2 * result_bytes)
        return Times(forward, price("columns", result_bytes) * (biases[0] in layer.autograd.trained))

    def in_a_step(self, layer: Layer, work: Work, alone: Times) -> Times:
        """On a GPU, what was timed alone ran with no gaps between its kernels, and at the clock of an idle GPU."""
        precision = precision_of(layer, layer.autocast or layer.results[0].dtype, self.device) or "fp32"
        arithmetic = layer.rule.flops * work.share(layer) / self.speeds.flops_per_second[precision]
        each = (constants.BUSY_SLOWDOWN + constants.SUSTAINED_SLOWDOWN) * arithmetic
        each += constants.TIMED_GAP * self.speeds.launch_seconds
        return Times(alone.forward + each, alone.backward + each * min(len(layer.autograd.trained), 2))

    def _chunked(self, layer: Layer, work: Work) -> Times:
        shard = HeadShard.of(layer, dict(work.lengths), self.device.kind)
        if precision := precision_of(layer, shard.dtype, self.device):
            call = ProductCall(precision, 1, shard.chunk, shard.width, shard.hidden)
            each = self._sustained(call, library_seconds(call, self.speeds))
            products = [seconds * shard.rows / shard.chunk for seconds in each]
        else:
            rate = self._matrix_rate(layer, shard.dtype, min(shard.hidden, shard.classes))
            products = shard.product_seconds(rate, self.bytes_per_second, self.device.kernel_seconds)
        return Times(
            *(work.held * s for s in shard.seconds(products, self.bytes_per_second, self.device.kernel_seconds))
        )

    def _slowdown(self, layer: Layer) -> float:
        if self.fused or self.device.kind != "cuda" or layer.results[0].order != (0, 2, 3, 1):
            return 1
        return max((constants.CHANNELS_LAST_SLOWDOWN.get(trait, 1) for trait in layer.traits), default=1)

    def _flops_per_second(self, layer: Layer, work: Work, lengths: Mapping[str, int]) -> float:
        sizes = {**layer.rule.sizes, **lengths}
        # A convolution contracts over its window too, which its arithmetic per output shows.
        outputs = math.prod(layer.results[0].shape)
        contracted = layer.rule.flops / 2 / outputs * sizes.get("reduce", 1) / layer.rule.sizes.get("reduce", 1)
        shortest = min(contracted, sizes["channel"] if "channel" in self.shape(layer).matrix_factors else contracted)
        return self._matrix_rate(layer, layer.autocast or layer.results[0].dtype, shortest)

    def _matrix_rate(self, layer: Layer, dtype: torch.dtype, shortest: float) -> float:
        tf32 = uses_tf32(layer)
        rate = self.device.flops_per_second(dtype, tf32) * (1 if self.device.measured else constants.MATRIX_EFFICIENCY)
        # Without tensor cores, cuDNN runs dense 3×3 convolutions by Winograd's method.
        plain = self.device.flops_per_second(dtype, tf32) == self.device.fp32_flops_per_second
        if self.device.kind == "cuda" and plain and dtype == torch.float32 and suits_winograd(layer):
            rate *= WINOGRAD_GAIN
        rate *= constants.ATTENTION_EFFICIENCY if "attention" in layer.traits else 1
        half = constants.HALF_SPEED_LENGTH[self.device.kind][2 if dtype.itemsize <= 2 else 4]
        return rate * shortest / (shortest + half)
