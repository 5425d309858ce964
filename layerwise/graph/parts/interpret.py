"""Runs a graph's layers as plain operators under autograd, for what its program cannot do."""

from collections.abc import Mapping

import torch
from torch import Tensor

from layerwise.graph import operators
from layerwise.graph.factors import Operand
from layerwise.graph.ir import Graph, Value
from layerwise.graph.kernels import strides
from layerwise.graph.symbolic.sizes import Sizes, at


def interpret(graph: Graph, given: Mapping[Value, Tensor], wanted: list[Value], sizes: Sizes = ()) -> list[Tensor]:
    """`given` has the inputs, parameters and buffers, none of which it changes."""
    found, layers, grad_enabled = dict(given), [*graph.constants, *graph.layers], torch.is_grad_enabled()
    last_use = {value: layer for layer in layers for value in layer.operands}

    def tensor(value: Value) -> Tensor:
        if value.cast_of is not None:
            return found[value.cast_of].to(value.dtype)
        return value.data if value not in found and value.data is not None else found[value]

    for layer in layers:
        autocast = torch.autocast(graph.device.type, layer.autocast, layer.autocast is not None, cache_enabled=False)
        with autocast, torch.set_grad_enabled(grad_enabled and layer.grad_enabled):
            tensors = strides.arranger(layer)(list(map(tensor, layer.operands)))
            own = at(layer.arguments, sizes)
            arguments = operators.substitute(own, Operand, lambda o, tensors=tensors: tensors[o.index])  # type: ignore[misc]
            found.update(zip(layer.results, operators.invoke(layer.op, arguments, layer.writes), strict=True))
        for value in layer.operands:
            if value.kind == "result" and last_use[value] is layer and value not in wanted:
                found.pop(value, None)
    return list(map(tensor, wanted))
