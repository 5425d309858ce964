"""Makes an input of a Python number that differs from call to call, where an elementwise operator takes it.

The program and its CUDA graphs then serve every value. torch applies a Python number in at least 32 bits, which it
does not for a tensor of one number, so such a layer gets casts around it.
"""

from collections.abc import Callable, Collection
from dataclasses import replace
from typing import Any

import torch

from layerwise import _torch
from layerwise.graph import operators
from layerwise.graph.factors import Operand
from layerwise.graph.ir import Layer, Value, operator_name
from layerwise.graph.rules.patterns import restate
from layerwise.graph.symbolic.sizes import Formula, symbols_in, text_of

TAKE_TENSORS = {
    "add", "sub", "rsub", "mul", "div", "multiply", "divide", "true_divide", "subtract", "pow", "lerp", "where",
    "clamp", "clamp_min", "clamp_max", "clip", "lt", "le", "gt", "ge", "eq", "ne",
}  # fmt: skip


class NumberInputs:
    def __init__(self, dims: Collection[int]) -> None:
        self.dims = dims  # the symbols that are sizes of the call's tensors
        self.inputs: dict[tuple[str, torch.dtype], Value] = {}

    def rewrite(self, layer: Layer) -> list[Layer]:
        names = [name for name, item in layer.arguments.items() if self._is_number(item)]
        op, dtype = with_tensors(layer.op, names) if names else None, working_dtype(layer, names)
        if op is None or dtype is None:
            return [layer]
        layers, (result,) = list[Layer](), layer.results

        def cast(value: Value, target: Value) -> Value:
            layers.append(replace(layer, autocast=None))
            restate(layers[-1], operators.cast, {"input": value, "dtype": target.dtype, "device": None}, target)
            return target

        def operand(name: str, item: Any) -> Any:
            if isinstance(item, Operand):
                value = layer.operands[item.index]
                return value if value.dtype == dtype or name == "condition" else cast(value, like(value, dtype))
            return self._input(text_of(item), dtype) if name in tensor_names(op) and item is not None else item

        arguments = {name: operand(name, item) for name, item in layer.arguments.items()}
        layers.append(replace(layer, autocast=None))
        wide = result if result.dtype in (dtype, torch.bool) else like(result, dtype)
        restate(layers[-1], op, arguments, wide)
        if wide is not result:
            cast(wide, result)
        return layers

    def _is_number(self, item: object) -> bool:
        """The compiler takes sizes as they are."""
        return isinstance(item, Formula) and (isinstance(item, float) or not symbols_in(item.formula) <= {*self.dims})

    def _input(self, formula: str, dtype: torch.dtype) -> Value:
        formula = f"float('{formula}')" if formula in ("inf", "-inf", "nan") else formula
        return self.inputs.setdefault((formula, dtype), Value("input", f"the number {formula}", (), dtype, ()))


def like(value: Value, dtype: torch.dtype) -> Value:
    return Value("result", "", value.shape, dtype, value.order)


def working_dtype(layer: Layer, names: list[str]) -> torch.dtype | None:
    if not names or not layer.operands or any(value.name.startswith("cpu") for value in layer.results):
        return None
    dtype = layer.results[0].dtype
    if dtype == torch.bool:  # a comparison
        dtype = layer.operands[0].dtype
    elif dtype.is_floating_point:
        return torch.promote_types(dtype, torch.float32)
    whole = dtype == torch.int64 and all(isinstance(layer.arguments[name], int) for name in names)
    return dtype if whole or dtype.is_floating_point else None


def tensor_names(op: Any) -> set[str]:
    return {argument.name for argument in _torch.schema(op).arguments if "Tensor" in str(argument.type)}


def with_tensors(op: Callable[..., Any], names: list[str]) -> Any:
    """The overload of `op` that takes a tensor for these arguments, and wherever `op` does."""
    if not isinstance(op, _torch.OpOverload) or op.namespace != "aten" or operator_name(op) not in TAKE_TENSORS:
        return None
    packet, wanted = op.overloadpacket, tensor_names(op).union(names)
    for other in (getattr(packet, name) for name in packet.overloads()):
        alike = [own[0] for own in operators.parameters_of(other)] == [own[0] for own in operators.parameters_of(op)]
        if alike and wanted <= tensor_names(other):
            return other
    return None
