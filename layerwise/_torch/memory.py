"""Storages, workspaces and CUDA's allocator."""

import contextlib
import os
from collections.abc import Callable, Iterable, Iterator
from typing import Any, cast

import torch
from torch.multiprocessing.reductions import StorageWeakRef

PoolHandle = torch.cuda._POOL_HANDLE
storage_at: Callable[[int, torch.device, int], Any] = torch._C._construct_storage_from_data_pointer  # address, bytes
take_matmul_workspace: Callable[[], object] = torch.cuda.current_blas_handle  # for the current stream


def storage_key(tensor: torch.Tensor) -> int:
    """Equal for tensors that share memory, for as long as one of them lives."""
    return tensor.untyped_storage()._cdata  # type: ignore[no-any-return]


def weak_storage(tensor: torch.Tensor) -> object:
    """While this lives, no other storage gets the tensor's `storage_key`."""
    return StorageWeakRef(tensor.untyped_storage())


def storage_users(storages: Iterable[torch.UntypedStorage]) -> list[int]:
    return [torch._C._storage_Use_Count(storage._cdata) for storage in storages]


def borrow_storage(storage: torch.UntypedStorage) -> torch.UntypedStorage:
    """The same memory, without owning it."""
    return cast(torch.UntypedStorage, storage_at(storage.data_ptr(), storage.device, storage.nbytes()))


def overlaps_itself(tensor: torch.Tensor) -> bool:
    return torch._debug_has_internal_overlap(tensor) == 1


def free_matmul_workspaces() -> None:
    """cuBLAS keeps one for each stream. One made during a capture would pin the graph's memory for good."""
    torch._C._cuda_clearCublasWorkspaces()


def allocator_settings() -> str:
    return os.environ.get("PYTORCH_ALLOC_CONF") or os.environ.get("PYTORCH_CUDA_ALLOC_CONF") or ""


@contextlib.contextmanager
def without_holes() -> Iterator[None]:
    """The allocator maps new memory page by page, so that short of memory it can give back every page that is free."""
    before = allocator_settings()
    ours = "backend" not in before and "expandable_segments:True" not in before.replace(" ", "")
    if ours:
        torch._C._accelerator_setAllocatorSettings(f"{before},expandable_segments:True".lstrip(","))
    try:
        yield
    finally:
        if ours:
            torch._C._accelerator_setAllocatorSettings(f"{before},expandable_segments:False".lstrip(","))
