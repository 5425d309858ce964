"""The job's process group from start to shutdown, and the groups along a mesh's axes."""

import atexit
import contextlib
import faulthandler
import inspect
import math
import os
import sys
import time
import weakref
from collections.abc import Callable
from datetime import timedelta
from functools import cache, cached_property

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from layerwise._torch import abort_groups, group_timeout, lazy_device_mesh, patches
from layerwise.errors import LayerwiseError
from layerwise.mesh import Axes, Mesh
from layerwise.runtime.ranks import nccl, restarts
from layerwise.runtime.ranks.agreement import World

_FAILED_EXIT_SECONDS = 20
_SETTLE_SECONDS = 0.1

_world: World | None = None
_created: "weakref.WeakSet[dist.ProcessGroup]" = weakref.WeakSet()  # default groups that `join` made
_callbacks: list[Callable[[], Callable[[], object] | None]] = []


def join(device: torch.device | None = None) -> torch.device:
    """Joins torchrun's process group if nobody has, and returns this rank's device."""
    launched = "RANK" in os.environ and "WORLD_SIZE" in os.environ
    if device is None:
        cpu_only = dist.is_initialized() and "nccl" not in dist.get_backend_config()
        device = torch.device("cuda" if torch.cuda.is_available() and not cpu_only else "cpu")
    if device.type == "cuda":
        device = _select_gpu(device)
        nccl.leave_buffers_unregistered()
    patches.after_rendezvous(restarts.separate)
    if launched and not dist.is_initialized():
        _create_group(device)
    _watch_shutdown()
    return device


def _select_gpu(device: torch.device) -> torch.device:
    if not torch.cuda.is_available():
        raise LayerwiseError("A CUDA device was asked for, but torch sees none. Run on the CPU, or check the driver.")
    index = device.index
    if index is None:
        index = torch.cuda.current_device() or int(os.environ.get("LOCAL_RANK", 0)) % torch.cuda.device_count()
    torch.cuda.set_device(index)
    return torch.device("cuda", index)


def _create_group(device: torch.device) -> None:
    try:
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo", timeout=_chosen_timeout())
        assert dist.group.WORLD is not None
        _created.add(dist.group.WORLD)
        if device.type == "cuda":  # NCCL starts at the first collective
            nccl.allow_shared_gpus(dist.group.WORLD.get_group_store(), dist.get_rank(), dist.get_world_size(), device)
    except (RuntimeError, ValueError) as error:
        raise LayerwiseError(
            f"Rank {os.environ['RANK']} could not join the other ranks: {error}. Start every rank with torchrun."
        ) from error


def _chosen_timeout() -> timedelta | None:
    text = os.environ.get("LAYERWISE_TIMEOUT")
    if not text:
        return None
    try:
        seconds = float(text)
    except ValueError:
        seconds = math.nan
    if not 0.001 <= seconds < 1e9:
        raise LayerwiseError(f"LAYERWISE_TIMEOUT is {text!r}. Set it to a positive number of seconds.")
    return timedelta(seconds=seconds)


def world() -> World:
    """The default process group's World. The first call for each group is collective."""
    global _world
    group = dist.group.WORLD if dist.is_initialized() else None
    if _world is None or _world.group is not group:
        timeout = _chosen_timeout() or (dist.default_pg_timeout if group is None else group_timeout(group))
        _world = World(group, timeout)
        _watch_shutdown()
    return _world


def on_shutdown(callback: Callable[[], object]) -> None:
    """Runs `callback` once before the process group is destroyed, or at exit. It is held weakly."""
    _callbacks[:] = [reference for reference in _callbacks if reference() is not None]
    _callbacks.append(weakref.WeakMethod(callback) if inspect.ismethod(callback) else weakref.ref(callback))
    _watch_shutdown()


def _run_callbacks() -> None:
    with contextlib.ExitStack() as stack:  # all run even if one fails: NCCL waits for every graph to go
        for callback in filter(None, [reference() for reference in _callbacks]):
            stack.callback(callback)
        _callbacks.clear()


def abandon() -> None:
    """After Ctrl-C or a crash, this GPU may be waiting in a collective that a peer will never join."""
    if dist.is_initialized() and "nccl" in dist.get_backend_config():
        _run_callbacks()
        abort_groups()


@cache
def _watch_shutdown() -> None:
    patches.before_shutdown(_release)
    atexit.register(_leave, os.getpid())


def _release(group: dist.ProcessGroup) -> None:
    if isinstance(sys.exception(), KeyboardInterrupt):  # as in `finally: destroy_process_group()`
        abandon()
    if group is dist.group.WORLD or (_world is not None and group in _world.subgroups.values()):
        _run_callbacks()


def _leave(pid: int) -> None:
    global _world
    if pid != os.getpid():  # a forked child does not own the group
        return
    crashed = hasattr(sys, "last_value") and not hasattr(sys, "ps1")
    if _world is not None and _world.size > 1 and (crashed or _world.fault):
        # A collective whose peer never comes would block the clean-up, and keep torchrun from stopping the job.
        faulthandler.dump_traceback_later(_FAILED_EXIT_SECONDS, exit=True, file=2)
        abandon()
    _run_callbacks()
    if dist.is_initialized() and dist.group.WORLD in _created:
        dist.destroy_process_group()
    if _world is not None and _world.group is not None:
        # gloo's threads need the GIL to drop their last tensors. One that asks for it later aborts the process.
        time.sleep(_SETTLE_SECONDS)
    _world = None


class Ranks:
    """This rank's place in a mesh."""

    def __init__(self, mesh: Mesh, device: torch.device, among: World | None = None) -> None:
        self.mesh, self.device, self.world = mesh, device, among or world()
        self.rank = self.world.rank
        if mesh.ranks != self.world.size:
            raise LayerwiseError(
                f"The plan is for {mesh.ranks} ranks, but the job has {self.world.size}. Plan again for this job."
            )

    def alone(self) -> "Ranks":
        """For programs that this rank builds and runs without the others."""
        return Ranks(Mesh(()), self.device, World(None, self.world.timeout))

    def __deepcopy__(self, memo: dict[int, object]) -> "Ranks":
        return self

    def __reduce__(self) -> str:
        raise LayerwiseError("A parallel model cannot be pickled. Save `layerwise.full_state_dict(model)` instead.")

    def group(self, axes: Axes) -> dist.ProcessGroup:
        """This rank's group along `axes`. All ranks must first ask for it at the same point."""
        if self.world.group is None:
            raise LayerwiseError("This run is one rank with no process group. Start it with torchrun.")
        if self.mesh.degree(axes) == self.world.size:
            return self.world.group
        members = self.mesh.group(self.rank, axes)
        pattern = tuple(rank - members[0] for rank in members)
        if pattern not in self.world.subgroups:
            self.world.subgroups[pattern] = self.world.split(members, f"along {hash(pattern)}")
        return self.world.subgroups[pattern]

    @cached_property
    def device_mesh(self) -> DeviceMesh:
        """The mesh as DTensor wants it."""
        sizes, axes = self.mesh.sizes or (1,), self.mesh.axes
        with torch.device("cpu"), torch.inference_mode(False):
            ranks = torch.arange(self.mesh.ranks).view(sizes)
            names = tuple(f"axis{axis}" for axis in range(len(sizes)))
            return lazy_device_mesh(self.device.type, ranks, names, lambda axis: self.group(axes[axis : axis + 1]))
