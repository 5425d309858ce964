"""Reads of a tensor's value that give the same on every call, so that a branch on them keeps the plan.

The tensor is either made of constants, or compares a uniform draw with a bound that it cannot pass. Layer drop at a
rate of 0 is written so.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from layerwise import _torch
from layerwise.graph import operators
from layerwise.graph.factors import Operand
from layerwise.graph.ir import Layer, Value
from layerwise.graph.rules.patterns import certain, is_below

aten = torch.ops.aten
READS = (aten.item.default, aten.is_nonzero.default, _torch.READ_SCALAR)
MOST_BYTES = 2**24  # of one tensor that is computed for this


def read(op: Any, value: Value, device: torch.device) -> Any:
    """What one of `READS` gives. None if it may differ from call to call."""
    if value.producer is not None and (outcome := certain(value.producer)) is not None:
        return outcome
    layers = behind(value)
    if layers is None:
        return None
    tensors: dict[Value, Tensor] = {}
    with _torch.above_autograd(), _torch.no_dispatch_modes(), torch.no_grad():
        for layer in layers:
            given = [tensors.get(operand, operand.data) for operand in layer.operands]
            arguments = operators.substitute(layer.arguments, Operand, lambda o, given=given: given[o.index])  # type: ignore[misc]
            with torch.autocast(device.type, layer.autocast, enabled=layer.autocast is not None):
                tensors.update(zip(layer.results, operators.invoke(layer.op, arguments, layer.writes), strict=True))
        return op(tensors.get(value, value.data))


def count(a: dict[str, Any], value: Value, run: Callable[..., Any]) -> Any:
    """`bincount` by operators of a fixed shape, if no index can lengthen it. Routers count their choices so."""
    indices = a["self"]
    if a["weights"] is not None or indices.ndim != 1 or not is_below(value, a["minlength"]):
        return None
    zeros = run(aten.new_zeros.default, (indices, [a["minlength"]]), {})
    return run(aten.scatter_add.default, (zeros, 0, indices, run(aten.ones_like.default, (indices,), {})), {})


def behind(value: Value) -> list[Layer] | None:
    """The layers that make `value`, in order, if they start from constants alone."""
    ordered: dict[Layer, None] = {}
    stack = [value]
    while stack:
        layer = stack[-1].producer
        if layer is None and stack[-1].kind != "constant":
            return None
        if layer is None or layer in ordered:
            stack.pop()
        elif not is_fixed(layer):
            return None
        elif missing := [v for v in layer.operands if v.kind != "constant" and v.producer not in ordered]:
            stack += missing
        else:
            ordered[layer] = None
    return list(ordered)


def is_fixed(layer: Layer) -> bool:
    """Whether its operands decide its results, and those are small."""
    numbers = _torch.pytree.tree_leaves([layer.arguments, [value.shape for value in layer.results]])
    if any(isinstance(number, torch.SymInt | torch.SymFloat | torch.SymBool) for number in numbers):
        return False
    return not (layer.random or layer.runs_python) and all(v.size_bytes <= MOST_BYTES for v in layer.results)
