"""Expands a normalisation that is split across what it normalises into two layers with a gather between."""

from dataclasses import replace
from typing import Any

import torch

from layerwise.graph.analysis import observe
from layerwise.graph.factors import REPLICA, Arguments, Operand, PerShard, Shard
from layerwise.graph.ir import Autograd, Value
from layerwise.graph.local import Placed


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
    operand = Operand(len(layer.operands), shape, two_pass.dtype)

    def measure(shard: Shard, a: Arguments) -> Any:
        return two_pass.measure(shard, a)[(None,) * len(mixed)]

    def finish(shard: Shard, a: Arguments) -> Any:
        own = a.statistics.shape[a.statistics.ndim - len(two_pass.shape) :]
        return two_pass.finish(shard, a, a.statistics.reshape(-1, *own))

    plain = replace(rule, two_pass=None, replay=None, private_bytes=None, positional=rule.positional | two_pass.factors)
    first_rule = replace(plain, results=[[*map(PerShard, mixed), *two_pass.dims]], local=measure)
    first = replace(layer, name=statistics.name, results=[statistics], rule=first_rule)
    second_rule = replace(
        plain,
        operands={**rule.operands, operand: [*[None] * len(mixed), *two_pass.dims]},
        local=finish,
        completes=two_pass.factors,
        all_replicas=frozenset([operand.index] if two_pass.across_replicas else []),
    )
    arguments = {**layer.arguments, "statistics": operand}
    second = replace(layer, arguments=arguments, operands=[*layer.operands, statistics], rule=second_rule)
    for number, part in enumerate((first, second)):
        key = layer.signature, shape, number
        part.autograd = known[key] = known.get(key) or observe(part, device, compact=False)
        statistics.differentiable = bool(first.autograd.outputs)
    return [replace(step, layer=first), replace(step, layer=second)]
