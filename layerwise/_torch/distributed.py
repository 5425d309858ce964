"""Process groups, DDP and DTensor."""

import contextlib
import operator
from collections.abc import Callable, Iterable, Iterator
from datetime import timedelta
from typing import Any, cast

import torch
from torch.distributed.algorithms.join import _JoinConfig
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor
from torch.distributed.tensor._dtensor_spec import DTensorSpec

from layerwise._torch.modules import patched

StockDdp = torch.nn.parallel.DistributedDataParallel  # `layerwise run` gives that name to another class
DDP_IGNORES = "_ddp_params_and_buffers_to_ignore"
local_tensor: Callable[[Any], torch.Tensor] = operator.attrgetter("_local_tensor")  # of a DTensor
spec_of: Callable[[DTensor], DTensorSpec] = operator.attrgetter("_spec")
abort_groups = torch.distributed.distributed_c10d._abort_process_group  # ends all, and the collectives running in them
tensors_seen_by_ddp: Callable[[object], Iterable[torch.Tensor]] = torch.nn.parallel.distributed._find_tensors


def group_timeout(group: torch.distributed.ProcessGroup) -> timedelta:
    backend: Any = group._get_backend(group._device_types[0])
    timeout: timedelta = getattr(getattr(backend, "options", None), "_timeout", torch.distributed.default_pg_timeout)
    return timeout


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


def inside_ddp() -> bool:
    return StockDdp._get_active_ddp_module() is not None


class DdpInsides:
    """The private members of DDP that scripts and Dynamo use."""

    _active_ddp_module = None  # DDP keeps this on whichever class has its name
    _get_active_ddp_module = StockDdp._get_active_ddp_module
    _set_params_and_buffers_to_ignore_for_model = staticmethod(StockDdp._set_params_and_buffers_to_ignore_for_model)

    def _set_static_graph(self) -> None:
        self.static_graph = True


def join_is_enabled(joinable: Any) -> bool:
    return bool(joinable._join_config.enable)


def join_as(ddp: Any, joinable: Any) -> None:
    """`ddp` takes the part that a `Join` gave to `joinable`, or none."""
    config = _JoinConfig.construct_disabled_join_config() if joinable is None else joinable._join_config
    ddp._join_config = config


def detach_ddp(ddp: Any) -> None:
    ddp._remove_autograd_hooks()


@contextlib.contextmanager
def in_ddps_place(other: type) -> Iterator[None]:
    name = StockDdp.__name__
    with patched(torch.nn.parallel, name, other), patched(torch.nn.parallel.distributed, name, other):
        yield


def set_local_tensor(tensor: DTensor, shard: torch.Tensor) -> None:
    tensor._local_tensor = shard


def mark_parameter(tensor: DTensor, is_parameter: bool) -> None:
    """This is how `isinstance` tells whether a tensor of a subclass is an `nn.Parameter`."""
    tensor._is_param = is_parameter
