"""Functional operators that capture records in place of torch's own, and calls by argument name."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from functools import cache, reduce
from typing import Any

import torch
from torch import Tensor

from layerwise import _torch
from layerwise.graph.kernels.packed_mask import PackedDropout


def cast(input: Tensor, dtype: torch.dtype, device: torch.device | None) -> Tensor:
    return input.to(device, dtype)


def filled(shape: Sequence[int], value: Any, dtype: torch.dtype, device: torch.device) -> Tensor:
    number = torch.full((), value, dtype=dtype, device=device)
    return number.expand(*shape) if shape else number


def dropout(input: Tensor, p: float) -> tuple[Tensor, Tensor]:
    """Also gives the mask, from which the output can be recomputed."""
    if not input.numel():  # torch's mask would have the input's dtype
        return input.clone(), torch.empty_like(input, dtype=torch.bool)
    return torch.native_dropout(input, p, True)


def packed_dropout(input: Tensor, p: float) -> Any:
    """The same, with eight of the mask's elements to a byte."""
    return PackedDropout.apply(input, p)


def project(input: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """A linear layer whose weight has the input channels first."""
    return torch.addmm(bias, input.reshape(-1, input.shape[-1]), weight).view(*input.shape[:-1], weight.shape[1])


def batch_norm(
    input: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    momentum: float,
    eps: float,
    across_replicas: bool,
) -> tuple[Tensor, ...]:
    """Training mode. Gives the output, the batch's mean and 1/deviation, and any new running statistics."""
    if running_mean is None or running_var is None:
        return _torch.batch_norm(input, weight, bias, None, None, momentum, eps)
    running = running_mean.clone(), running_var.clone()
    return *_torch.batch_norm(input, weight, bias, *running, momentum, eps), *running


def scaled_dot_product_attention(
    query: Tensor, key: Tensor, value: Tensor, dropout_p: float, scale: float | None,
    keep: Tensor | None, query_groups: Tensor | None, key_groups: Tensor | None, low: int | None, high: int | None,
) -> Tensor:  # fmt: skip
    """With a pattern for a mask: query i sees key j if `low <= j - i <= high`, j is kept, and their groups are equal.

    `keep` and the groups have a row for each sample, or one for all. Several heads of queries may share one of keys.
    """
    masks = [] if keep is None else [keep[:, None, None] != 0]
    if query_groups is not None and key_groups is not None:
        masks.append(query_groups[:, None, :, None] == key_groups[:, None, None])
    is_causal = not masks and (low, high) == (None, 0)
    if (low, high) != (None, None) and not is_causal:
        i, j = (torch.arange(tensor.shape[-2], device=query.device) for tensor in (query, key))
        masks += [j >= i[:, None] + low] if low is not None else []
        masks += [j <= i[:, None] + high] if high is not None else []
    mask = reduce(torch.logical_and, masks) if masks else None
    shared = min(query.ndim, key.ndim, value.ndim) > 2 and bool(query.shape[-3] > min(key.shape[-3], value.shape[-3]))
    return torch.nn.functional.scaled_dot_product_attention(
        query, key, value, mask, dropout_p, is_causal, scale=scale, enable_gqa=shared
    )


def write_box(base: Tensor, new: Tensor, starts: Sequence[int]) -> Tensor:
    """`base` with `new` in place of the elements from `starts` on."""
    result = base.clone()
    result[tuple(slice(start, start + size) for start, size in zip(starts, new.shape, strict=True))] = new
    return result


def write_view(base: Tensor, new: Tensor, strides: Sequence[int], view_strides: Sequence[int], offset: int) -> Tensor:
    """`base` after `new` was written to a view of it. The strides are those that capture saw."""
    result = base.new_empty_strided(base.shape, strides).copy_(base)
    result.as_strided(new.shape, view_strides, offset).copy_(new)
    return result


def silenced(tensor: Tensor) -> Tensor:
    """Zeros, even for infinities, that autograd still traces back, so that every rank has a gradient to send."""
    return torch.where(tensor.new_zeros((), dtype=torch.bool), tensor, tensor.new_zeros(()))


@cache
def parameters_of(op: Callable[..., Any]) -> tuple[tuple[str, bool, Any], ...]:
    """Each parameter's name, whether it is keyword-only, and its default."""
    if isinstance(op, _torch.OpOverload):
        return tuple((a.name, a.kwarg_only, a.default_value) for a in _torch.schema(op).arguments)
    return tuple((name, False, None) for name in inspect.signature(op).parameters)


def bind(op: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    return {
        name: args[index] if index < len(args) else kwargs.get(name, default)
        for index, (name, _, default) in enumerate(parameters_of(op))
    }


def call(op: Callable[..., Any], arguments: Mapping[str, Any]) -> Any:
    names = parameters_of(op)
    return op(
        *(arguments[name] for name, keyword, _ in names if not keyword),
        **{name: arguments[name] for name, keyword, _ in names if keyword},
    )


def invoke(op: Callable[..., Any], arguments: Mapping[str, Any], writes: Sequence[str] = ()) -> list[Tensor]:
    """Calls `op`, on copies of the arguments in `writes`. Gives its tensors, then any other changed copies."""
    copies = {name: arguments[name].clone() for name in writes}
    results = tensors_in(call(op, {**arguments, **copies}))
    return results + [copy for copy in copies.values() if not any(copy is result for result in results)]


def tensors_in(value: Any) -> list[Tensor]:
    if isinstance(value, Tensor):
        return [value]
    return [tensor for item in value for tensor in tensors_in(item)] if isinstance(value, list | tuple) else []


def substitute(arguments: Mapping[str, Any], kind: type, replace: Callable[[Any], Any]) -> dict[str, Any]:
    """Replaces every `kind` among the arguments, and in the lists among them."""
    return {name: substituted(value, kind, replace) for name, value in arguments.items()}


def substituted(value: Any, kind: type, replace: Callable[[Any], Any]) -> Any:
    """Not nested in `substitute`: a closure that calls itself would keep every operand until the collector runs."""
    if isinstance(value, kind):
        return replace(value)
    return [substituted(item, kind, replace) for item in value] if isinstance(value, list | tuple) else value
