"""Expands a normalisation that is split across what it normalises into two layers with a gather between."""

from dataclasses import replace
from typing import Any

import torch

from layerwise.graph.analysis import observe
from layerwise.graph.factors import REPLICA, Arguments, Operand, PerShard, Shard
from layerwise.graph.ir import Autograd, Value
from layerwise.graph.local import Placed
from layerwise.graph.operators import substitute, tensors_in


def takes_two_passes(step: Placed) -> bool:
    two_pass = step.layer.rule.two_pass
    if two_pass is None:
        return False
    return any(factor in two_pass.factors for factor in step.axes) or (two_pass.across_replicas and step.replicas > 1)


def expand(step: Placed, device: torch.device, known: dict[object, Autograd]) -> list[Placed]:
    """`known` remembers what was observed of like layers."""
    layer, rule, two_pass = step.layer, step.layer.rule, step.layer.rule.two_pass
    if two_pass is None or not takes_two_passes(step):
        return [step]
    mixed = [factor for factor in step.axes if factor in two_pass.factors and factor != REPLICA]
    shape = (*(step.mesh.degree(step.axes[factor]) for factor in mixed), *two_pass.shape)
    statistics = Value("result", f"{layer.name} statistics", shape, two_pass.dtype, tuple(range(len(shape))))
    late, arguments = len(layer.results) - two_pass.early_results, layer.arguments | dict.fromkeys(two_pass.measured)
    dropped = {own.index for name in two_pass.measured if (own := layer.arguments[name]) is not None}
    kept = [index for index in range(len(layer.operands)) if index not in dropped]
    operand = Operand(len(kept), shape, two_pass.dtype)

    def renumbered(own: Operand) -> Operand:
        return replace(own, index=kept.index(own.index))

    def measure(shard: Shard, a: Arguments) -> Any:
        own, *early = tensors_in(two_pass.measure(shard, a))
        return own[(None,) * len(mixed)], *early

    def finish(shard: Shard, a: Arguments) -> Any:
        own = a.statistics.shape[a.statistics.ndim - len(two_pass.shape) :]
        return two_pass.finish(shard, a, a.statistics.reshape(-1, *own))

    plain = replace(rule, two_pass=None, replay=None, private_bytes=None, positional=rule.positional | two_pass.factors)
    first_rule = replace(plain, results=[[*map(PerShard, mixed), *two_pass.dims], *rule.results[late:]], local=measure)
    first = replace(layer, name=statistics.name, results=[statistics, *layer.results[late:]], rule=first_rule)
    operands = {renumbered(own): dims for own, dims in rule.operands.items() if own.index in kept}
    second_rule = replace(
        plain,
        operands={**operands, operand: [*[None] * len(mixed), *two_pass.dims]},
        results=rule.results[:late],
        flops=0,
        local=finish,
        completes=rule.completes | two_pass.factors,
        all_replicas=frozenset([operand.index] if two_pass.across_replicas else []),
    )
    arguments = {**substitute(arguments, Operand, renumbered), "statistics": operand}
    values = [*(layer.operands[index] for index in kept), statistics]
    second = replace(layer, arguments=arguments, operands=values, results=layer.results[:late], rule=second_rule)
    for number, part in enumerate((first, second)):
        key = layer.signature, shape, number
        part.autograd = known[key] = known.get(key) or observe(part, device, compact=False)
        statistics.differentiable = bool(first.autograd.outputs)
    return [replace(step, layer=first), replace(step, layer=second)]
