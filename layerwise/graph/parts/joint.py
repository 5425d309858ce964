"""Joins the parts' graphs into one, so that one search plans them all under one budget."""

import itertools
from collections import Counter
from collections.abc import Mapping

import torch
from torch import Tensor

from layerwise.graph.analysis import analyse, sign
from layerwise.graph.blocks import find_runs
from layerwise.graph.factors import Operand
from layerwise.graph.ir import Graph, Layer, Value, memory_order
from layerwise.graph.parts.find import Division

EAGER = ":eager"  # ends the name of a layer that stands for eager code's use of a parameter


def join(division: Division, parameters: Mapping[str, Tensor], device: torch.device, compact: bool) -> Graph:
    """It takes the parts' layers for its own. Each part's inputs and outputs stay whole and with their replica.

    A module's further calls have `@2`, `@3` after their layers' names. A parameter that eager code uses, or that the
    example did not reach, gets a layer that needs it whole, in forward and in backward.
    """
    graphs = [call.graph for call in division.calls]
    calls, regions = Counter[str](), itertools.count(1)
    for call in division.calls:
        calls[call.path] += 1
        numbers = {number: next(regions) for number in sorted({layer.checkpoint for layer in call.graph.layers})}
        for layer in call.graph.layers:
            layer.checkpoint = (
                min(numbers.values()) if call.checkpointed else layer.checkpoint and numbers[layer.checkpoint]
            )
            layer.name += f"@{calls[call.path]}" * (calls[call.path] > 1)
            for value in layer.results:
                value.name = layer.name
    planned = {value.name for graph in graphs for value, _, _ in graph.uses() if value.kind == "parameter"}
    eager = {name: p for name, p in parameters.items() if name in division.parameters or name not in planned}
    graphs.append(used_eagerly(eager, device))
    stored: dict[str, Value] = {}
    for value in (value for graph in graphs for value in graph.parameters):
        stored.setdefault(value.name, value).differentiable |= value.differentiable

    def merged(value: Value) -> Value:
        if value.cast_of is not None:
            value.cast_of = stored[value.name]
        return stored[value.name] if value.kind == "parameter" and value.cast_of is None else value

    joint = Graph(device, [], list(stored.values()), [], [], [], [], [], None, compact)
    for graph in graphs:
        for layer in graph.layers:
            layer.operands = list(map(merged, layer.operands))
        read = {value for value, _, _ in graph.uses()}.union(graph.outputs)  # a cache has every earlier layer's too
        joint.inputs += (value for value in graph.inputs if value in read)
        joint.buffers += graph.buffers
        joint.layers += graph.layers
        joint.constants += graph.constants
        joint.outputs += map(merged, graph.outputs)
        joint.updates += graph.updates
    sign(joint.layers)
    joint.runs = find_runs(joint.layers)
    return joint


def eager(weight: Tensor, other: Tensor) -> Tensor:
    return (weight * other).sum()


def used_eagerly(parameters: Mapping[str, Tensor], device: torch.device) -> Graph:
    graph = Graph(device, [], [], [], [], [], [], [], None)
    for name, tensor in parameters.items():
        weight = Value("parameter", name, tuple(tensor.shape), tensor.dtype, memory_order(tensor), True)
        weight.differentiable = tensor.requires_grad
        other = Value("input", "eager code", (), torch.float32, (), differentiable=True)
        result = Value("result", "", (), torch.float32, ())
        arguments = {"weight": Operand(0, weight.shape, weight.dtype), "other": Operand(1, (), other.dtype)}
        result.producer = Layer("", eager, arguments, [weight, other], [result], name.rpartition(".")[0])
        graph.inputs.append(other)
        graph.parameters.append(weight)
        graph.layers.append(result.producer)
        graph.outputs.append(result)
    analyse(graph)
    for layer in graph.layers:
        layer.name = layer.results[0].name = layer.operands[0].name + EAGER
    return graph
