"""Operators that eager code runs on split parameters.

A rank may be alone on its branch, so no result is split: the others could not help to gather it. Only views stay
lazy, and autocast's copies, which autograd would otherwise keep whole until backward.
"""

from typing import Any

import torch
from torch import Tensor

from layerwise import _torch
from layerwise.errors import LayerwiseError
from layerwise.graph.capture import rewrites
from layerwise.graph.operators import bind, tensors_in
from layerwise.runtime.split import dispatch
from layerwise.runtime.split.dispatch import Args, Kwargs, base_of
from layerwise.runtime.split.lending import Lender
from layerwise.runtime.split.tensor import SplitTensor, local, whole


def run_eagerly(lender: Lender, op: _torch.OpOverload, args: Args, kwargs: Kwargs) -> Any:
    if dispatch.is_factory(op):
        return op(local(args[0]), *args[1:], **kwargs)
    if op is _torch.TO_COPY and is_autocasts(args[0], kwargs):
        return cast_later(lender, args[0], kwargs["dtype"])
    arguments = bind(op, args, kwargs) if _torch.schema(op).is_mutable else {}
    written = [t for t in tensors_in([arguments[name] for name in rewrites.written(op)]) if type(t) is SplitTensor]
    if any(tensor.is_cast for tensor in written):
        raise LayerwiseError(f"`{op}` writes to a 16-bit copy of a split parameter. Clone the copy first.")
    if any(lender.lends(base_of(tensor)) is not None for tensor in written):
        lender.before_write()
        result = dispatch.run_on_shards(op, args, kwargs)
        lender.forget()
        return result
    if written or not dispatch.computes(op):
        return dispatch.run_on_shards(op, args, kwargs)
    args, kwargs = _torch.pytree.tree_map_only(SplitTensor, whole, (args, kwargs))
    return op(*args, **kwargs)


def is_autocasts(source: SplitTensor, kwargs: Kwargs) -> bool:
    """Whether it is a cast that autocast makes. That switches itself off meanwhile."""
    kind, base = source.device.type, base_of(source)
    inside = _torch.autocast_depth() > 0 and not torch.is_autocast_enabled(kind)
    narrows = base.dtype == source.dtype == torch.float32 != kwargs.get("dtype") == torch.get_autocast_dtype(kind)
    return inside and narrows and base.sharding.is_cut and kwargs.keys() <= {"dtype", "non_blocking"}


def cast_later(lender: Lender, source: SplitTensor, dtype: torch.dtype) -> Tensor:
    parameters = [each for each in [lender.lends(base_of(source))] if each is not None]
    before = _torch.versions(parameters)

    def cast(tensor: Tensor) -> Tensor:
        if _torch.versions(parameters) != before:
            raise LayerwiseError("A parameter changed in place between forward and backward. Change it after.")
        return tensor.to(dtype)

    result: SplitTensor = dispatch.lazy_view(cast, (source,), {})
    result.is_cast = True
    return result
