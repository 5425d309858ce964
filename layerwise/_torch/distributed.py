"""Process groups, DDP and DTensor."""

import functools
import operator
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import Any, cast

import torch
from torch._ops import OpOverload
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor
from torch.distributed.tensor._dtensor_spec import DTensorSpec
from torch.optim.optimizer import _foreach_supported_types as _optimizer_foreach_types
from torch.utils._foreach_utils import _foreach_supported_types as _utility_foreach_types

from layerwise._torch.modules import patched

DDP_IGNORES = "_ddp_params_and_buffers_to_ignore"
local_tensor: Callable[[Any], torch.Tensor] = operator.attrgetter("_local_tensor")  # of a DTensor
spec_of: Callable[[DTensor], DTensorSpec] = operator.attrgetter("_spec")


def group_timeout(group: torch.distributed.ProcessGroup) -> timedelta:
    backend: Any = group._get_backend(group._device_types[0])
    timeout: timedelta = getattr(getattr(backend, "options", None), "_timeout", torch.distributed.default_pg_timeout)
    return timeout


def abort_groups() -> None:
    """Ends every process group, and the collectives that are running in them."""
    torch.distributed.distributed_c10d._abort_process_group()


def after_rendezvous(change: Callable[[Any, int, int], Any]) -> None:
    """`init_process_group`, however it was imported, uses `change(store, rank, size)` for the store that it finds."""
    c10d: Any = torch.distributed.distributed_c10d
    stock = c10d.rendezvous

    def rendezvous(*args: Any, **kwargs: Any) -> Iterator[tuple[Any, int, int]]:
        for store, rank, size in stock(*args, **kwargs):
            yield change(store, rank, size), rank, size

    c10d.rendezvous = rendezvous


def named_group(name: str, members: list[int], timeout: timedelta, backend: str | None) -> Any:
    """A group that only its members make. torch's own names for those depend on what other groups a rank is in."""
    with patched(torch.distributed.distributed_c10d, "_process_group_name", lambda *args, **kwargs: name):
        return torch.distributed.new_group(members, timeout, backend, use_local_synchronization=True)


def lazy_device_mesh(
    device_type: str, ranks: torch.Tensor, names: tuple[str, ...], group: Callable[[int], Any]
) -> DeviceMesh:
    """A mesh that calls `group(axis)` only when DTensor's own collectives need it."""
    mesh = DeviceMesh(device_type, ranks, mesh_dim_names=names, _init_backend=False)

    class GroupNames:
        def __len__(self) -> int:
            return len(names)

        def __getitem__(self, axis: int) -> Any:
            made = group(axis)
            mesh._pg_registry[made.group_name] = made
            return made.group_name

        def copy(self) -> list[Any]:
            return [self[axis] for axis in range(len(self))]

        def __reduce__(self) -> tuple[Any, ...]:
            return list, (self.copy(),)

    mesh._dim_group_names = cast(Any, GroupNames())
    return mesh


def tensors_seen_by_ddp(output: object) -> list[torch.Tensor]:
    return list(torch.nn.parallel.distributed._find_tensors(output))


def inside_ddp() -> bool:
    return torch.nn.parallel.DistributedDataParallel._get_active_ddp_module() is not None


def ignored_by_ddp(module: torch.nn.Module) -> list[str]:
    return list(getattr(module, DDP_IGNORES, ()))


def allow_foreach(tensor_class: Any) -> None:
    """Optimizers and clipping pick their multi-tensor kernels by exact type."""
    _optimizer_foreach_types.append(tensor_class)
    _utility_foreach_types.append(tensor_class)


def ensure_subclass_dispatch(sample: torch.Tensor, run: Callable[[OpOverload, Any, Any], Any]) -> None:
    """torch 2.11 ignores a DTensor subclass's `__torch_dispatch__`. There, claim its operators in DTensor's table."""
    subclass = type(sample)
    if type(sample.detach()) is subclass:
        return
    handlers: dict[Any, Any] = DTensor._op_dispatcher._custom_op_handlers

    def handle(stock: Any, op: OpOverload, args: Any, kwargs: Any) -> Any:
        for value in (*args, *kwargs.values()):
            if type(value) is subclass or (isinstance(value, list | tuple) and subclass in map(type, value)):
                return run(op, args, kwargs)
        if stock is not None:
            return stock(op, args, kwargs)
        ours = handlers.pop(op)
        try:
            return op(*args, **kwargs)
        finally:
            handlers[op] = ours

    for qualified in torch._C._dispatch_get_all_op_names():
        namespace, _, rest = qualified.partition("::")
        name, _, overload = rest.partition(".")
        if namespace in ("aten", "c10d"):
            op = getattr(getattr(getattr(torch.ops, namespace), name, None), overload or "default", None)
            if op is not None:
                handlers[op] = functools.partial(handle, handlers.get(op))


def set_local_tensor(tensor: DTensor, shard: torch.Tensor) -> None:
    tensor._local_tensor = shard


def mark_parameter(tensor: DTensor, is_parameter: bool) -> None:
    """This is how `isinstance` tells whether a tensor of a subclass is an `nn.Parameter`."""
    tensor._is_param = is_parameter
