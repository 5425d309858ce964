"""Restates a traced call as a functional one that does not depend on strides or on shape-only operands."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any

import torch
from torch import Tensor

from layerwise import _torch
from layerwise.errors import CaptureError
from layerwise.graph import operators
from layerwise.graph.ir import operator_name

aten = torch.ops.aten

RESHAPES = {
    "view", "_unsafe_view", "reshape", "view_as", "reshape_as", "flatten", "unflatten", "squeeze", "unsqueeze", "ravel",
}  # fmt: skip
FILLS = {"zeros": 0, "empty": 0, "ones": 1, "full": None}
UNSUPPORTED = {
    "as_strided", "as_strided_", "as_strided_copy", "as_strided_scatter", "_reshape_alias", "_reshape_alias_copy",
    "set", "set_", "resize", "resize_", "resize_as", "resize_as_", "is_set_to", "record_stream",
}  # fmt: skip
# They update running statistics, though their schemas do not say so.
HIDDEN_WRITERS = {
    "instance_norm", "native_batch_norm", "cudnn_batch_norm", "miopen_batch_norm", "_batch_norm_impl_index",
    "batch_norm_update_stats", "batch_norm_gather_stats", "batch_norm_gather_stats_with_counts",
}  # fmt: skip
DROPOUT_ARGUMENTS = ("dropout_p", "dropout")


@dataclass
class OpCall:
    op: Callable[..., Any]
    arguments: dict[str, Any]
    results: list[Tensor]
    targets: list[Tensor | None] = field(default_factory=list)  # for each result, the tensor it overwrites
    writes: tuple[str, ...] = ()
    random: bool = False
    statistics: bool = False  # autograd follows the first result only

    def __post_init__(self) -> None:
        self.targets = self.targets or [None] * len(self.results)


def refuse_unsupported(op: _torch.OpOverload) -> None:
    if "c10d" in op.namespace:
        raise CaptureError("it communicates with other ranks itself")
    if operator_name(op) in UNSUPPORTED:
        raise CaptureError(f"it calls {operator_name(op)}, whose result depends on where elements lie in memory")


def inner_autocast(op: _torch.OpOverload, device: torch.device) -> torch.dtype | None:
    """The autocast precision, if `op` is made of other operators that autocast has yet to see."""
    if torch.is_autocast_enabled(device.type) and _torch.autocasts_inside(op, device.type):
        return torch.get_autocast_dtype(device.type)
    return None


@cache
def out_of_place(op: _torch.OpOverload) -> _torch.OpOverload | None:
    name = operator_name(op)
    packet = getattr(aten, name[:-1], None) if name.endswith("_") and op.namespace == "aten" else None
    if packet is None or name in ("copy_", "fill_", "zero_") or torch.Tag.nondeterministic_seeded in op.tags:
        return None

    def form(overload: _torch.OpOverload) -> list[tuple[str, str]]:
        return [(a.name, str(a.type)) for a in _torch.schema(overload).arguments]

    overloads = (getattr(packet, overload) for overload in packet.overloads())
    return next((other for other in overloads if form(other) == form(op)), None)


@cache
def written(op: _torch.OpOverload) -> tuple[str, ...]:
    return tuple(a.name for a in _torch.schema(op).arguments if a.alias_info is not None and a.alias_info.is_write)


def is_random(op: _torch.OpOverload, arguments: dict[str, Any]) -> bool:
    if torch.Tag.nondeterministic_seeded not in op.tags:
        return False
    if arguments.get("generator") is not None:
        raise CaptureError("it draws from a generator of its own")
    off = any(arguments.get(name) == 0 for name in DROPOUT_ARGUMENTS)
    return not off and arguments.get("train", arguments.get("training")) is not False


def functional(op: _torch.OpOverload, a: dict[str, Any], results: list[Tensor], across_replicas: bool) -> OpCall | None:
    """None if the call changed nothing and made nothing."""
    name = operator_name(op) if op.namespace == "aten" else ""
    if a.get("sparse") is True or a.get("sparse_grad") is True:
        raise CaptureError(f"its {name} has a sparse gradient")
    if name == "multilabel_margin_loss" and a["self"].ndim < 2 and results[0].ndim:
        raise CaptureError(f"torch misstates the shape of an unreduced {name} of one sample")
    if name in ("dropout", "dropout_") and a["train"] and 0 < a["p"] < 1:
        source = a["input" if name == "dropout" else "self"]
        arguments = {"input": source, "p": a["p"]}
        targets = [source if name == "dropout_" else None, None]
        return OpCall(
            operators.dropout, arguments, [results[0], torch.empty_like(source, dtype=torch.bool)], targets, random=True
        )
    if name == "dropout_" and not (a["train"] and a["p"]):
        return None
    if writes := written(op):
        return mutation(op, a, results, writes)
    if {id(result) for result in results} <= {id(tensor) for tensor in operators.tensors_in(list(a.values()))}:
        return None
    result = results[0]
    if name == "batch_norm" and a["training"] and result.numel():  # an empty batch leaves the statistics alone
        return batch_norm(a, result, across_replicas)
    if name in HIDDEN_WRITERS and a["running_mean"] is not None:
        if a.get("use_input_stats", a.get("training", True)):
            return replace(mutation(op, a, results, ("running_mean", "running_var")), statistics=True)
    elif name in ("to", "_to_copy", "type_as"):
        source = a["self"]
        if source.dtype == result.dtype and source.device == result.device:
            form = torch.channels_last if result.ndim == 4 and result.stride(1) == 1 else torch.contiguous_format
            return OpCall(aten.clone.default, {"self": source, "memory_format": form}, results)
        device = None if source.device == result.device else result.device
        return OpCall(operators.cast, {"input": source, "dtype": result.dtype, "device": device}, results)
    elif name in RESHAPES and op is not aten.view.dtype:
        return OpCall(aten.reshape.default, {"self": a["self"], "shape": list(result.shape)}, results)
    elif name in ("expand", "expand_as", "broadcast_to"):
        return OpCall(aten.expand.default, {"self": a["self"], "size": list(result.shape), "implicit": False}, results)
    elif (fill := name.removeprefix("new_").removesuffix("_like")) in FILLS:
        value = a.get("fill_value", FILLS[fill])
        arguments = {"shape": list(result.shape), "value": value, "dtype": result.dtype, "device": result.device}
        return OpCall(operators.filled, arguments, results)
    return OpCall(op, a, results, random=is_random(op, a))


def mutation(op: _torch.OpOverload, a: dict[str, Any], results: list[Tensor], writes: tuple[str, ...]) -> OpCall:
    writes = tuple(name for name in writes if a[name] is not None)
    changed = [a[name] for name in writes]
    if not all(isinstance(tensor, Tensor) for tensor in changed):
        raise CaptureError(f"it calls {operator_name(op)}, which changes a list of tensors")
    pure = out_of_place(op)
    if pure is not None:
        return OpCall(pure, a, operators.invoke(pure, a), changed)
    results = results + [tensor for tensor in changed if not any(tensor is result for result in results)]
    targets = [result if any(result is tensor for tensor in changed) else None for result in results]
    return OpCall(op, a, results, targets, writes, is_random(op, a))


def batch_norm(a: dict[str, Any], result: Tensor, across_replicas: bool) -> OpCall:
    names = ("input", "weight", "bias", "running_mean", "running_var", "momentum", "eps")
    arguments = {name: a[name] for name in names} | {"across_replicas": across_replicas}
    results = [result, *operators.invoke(operators.batch_norm, arguments)[1:]]
    targets = [None, None, None, a["running_mean"], a["running_var"]][: len(results)]
    return OpCall(operators.batch_norm, arguments, results, targets, statistics=True)


def box_of(view: Tensor, base: Tensor) -> tuple[list[int], tuple[int, ...]] | None:
    """Where `view` starts in each dim of `base`, and its length there, if it is plain slices of the dims in order."""
    offset: Any = view.storage_offset()
    starts, lengths = [0] * base.ndim, [1] * base.ndim
    long_dims = [dim for dim, size in enumerate(base.shape) if size > 1]
    for dim in sorted(long_dims, key=base.stride, reverse=True):
        starts[dim], offset = offset // base.stride(dim), offset % base.stride(dim)
    remaining = iter(long_dims)
    for size, stride in zip(view.shape, view.stride(), strict=True):
        if size != 1:
            match = next((dim for dim in remaining if base.stride(dim) == stride), None)
            if match is None or starts[match] + size > base.shape[match]:
                return None
            lengths[match] = size
    return None if offset else (starts, tuple(lengths))
