"""Remembers what whole operators give on fake tensors, so that equal blocks cost one evaluation.

torch's own cache sits below composites such as `linear`, and a hit there takes ten times as long as one here.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode

_PLAIN = {type(None), bool, int, float, str, torch.dtype, torch.device, torch.layout, torch.memory_format}
# They choose among kernels, whose results differ in their strides.
_SWITCHES = (
    torch._C._get_cudnn_enabled,
    torch._C._get_mkldnn_enabled,
    torch._C._get_flash_sdp_enabled,
    torch._C._get_mem_efficient_sdp_enabled,
    torch._C._get_cudnn_sdp_enabled,
    torch._C._get_math_sdp_enabled,
)


class FakeForm(NamedTuple):
    shape: Sequence[int]
    strides: Sequence[int]
    offset: int
    dtype: torch.dtype
    device: torch.device


def _new_fake(mode: FakeTensorMode, form: FakeForm, base: Tensor | None) -> Tensor:
    """With a `base` it shares that one's memory."""
    shape, strides, offset, dtype, device = form
    with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
        meta = torch.empty_strided(shape, strides, dtype=dtype, device="meta")
        if base is not None:
            meta.set_(base.untyped_storage(), offset, shape, strides)
        return FakeTensor(mode, meta, device)


def fake_parameter(mode: FakeTensorMode, like: Tensor, device: torch.device) -> Tensor:
    """With the shape and strides of `like`."""
    fake = _new_fake(mode, FakeForm(like.shape, like.stride(), 0, like.dtype, device), None)
    fake._is_param = True  # which is how `Parameter` marks a subclass's tensor
    return fake


def _form(tensor: Any) -> FakeForm:
    """Raises `TypeError` if there is more to know of the tensor."""
    plain = type(tensor) is FakeTensor and tensor.constant is None and torch._C._has_storage(tensor)
    if not plain or tensor.is_conj() or tensor.is_neg():
        raise TypeError
    return FakeForm(tensor.shape, tensor.stride(), tensor.storage_offset(), tensor.dtype, tensor.fake_device)


def _key(item: Any, tensors: list[Tensor]) -> object:
    kind = type(item)
    if kind in _PLAIN:
        return kind, item
    if kind is torch.SymInt:
        return item.node.expr
    if isinstance(item, list | tuple):
        return tuple([_key(each, tensors) for each in item])
    form = _form(item)
    tensors.append(item)
    return _key(form, tensors) if item._has_symbolic_sizes_strides else form, item.requires_grad


class FakeResults:
    """For one capture."""

    def __init__(self, mode: FakeTensorMode, device: torch.device) -> None:
        self.mode, self.kind = mode, device.type
        # What holds the results, and for each the operand that it is, or else its form and the operand that it views.
        self.known: dict[Hashable, tuple[type, list[tuple[FakeForm | None, int | None]]]] = {}

    def of(self, op: Callable[..., Any], arguments: list[Any], run: Callable[[], Any]) -> Any:
        """What `run` gives, which calls `op` with these arguments and without autograd."""
        if not isinstance(op, OpOverload) or op.namespace != "aten" or op._schema.is_mutable:
            return run()
        tensors: list[Tensor] = []
        try:
            given = _key(arguments, tensors)
        except TypeError:
            return run()
        storages = [tensor.untyped_storage()._cdata for tensor in tensors]
        autocast = torch.is_autocast_enabled(self.kind) and torch.get_autocast_dtype(self.kind)
        key = op, given, autocast, torch.get_default_dtype(), *map(storages.index, storages), *[f() for f in _SWITCHES]
        if key not in self.known:
            returned = run()
            self._learn(key, returned, tensors, storages)
            return returned
        holder, recipes = self.known[key]
        bases = [(form, None if index is None else tensors[index]) for form, index in recipes]
        results = [base if form is None else _new_fake(self.mode, form, base) for form, base in bases]
        return results[0] if holder is FakeTensor else holder(results)

    def _learn(self, key: Hashable, returned: Any, tensors: list[Tensor], storages: list[int]) -> None:
        recipes: list[tuple[FakeForm | None, int | None]] = []
        fresh: set[int] = set()
        for result in returned if type(returned) in (list, tuple) else [returned]:
            try:
                form = _form(result)
            except TypeError:
                return
            storage = result.untyped_storage()._cdata
            if storage in storages:
                index = storages.index(storage)
                is_symbolic = result._has_symbolic_sizes_strides or tensors[index]._has_symbolic_sizes_strides
                if storages.count(storage) > 1 or (is_symbolic and result is not tensors[index]):
                    return
                recipes.append((None if result is tensors[index] else form, index))
            elif storage in fresh or form.offset or result.requires_grad:
                return
            else:
                fresh.add(storage)
                recipes.append((form, None))
        self.known[key] = type(returned), recipes
