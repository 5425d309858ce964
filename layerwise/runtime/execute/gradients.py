"""The memory of the parameters' gradients. The model owns it, and every program of the model stores into it.

A gradient is lent to the user as a view of its bucket. Before a bucket is overwritten, whoever still holds a view is
moved out, so a lent gradient behaves as any other tensor does.
"""

import importlib
import weakref
from collections import Counter
from collections.abc import Hashable, Mapping, Sequence

import torch
from torch import Tensor

from layerwise import _torch
from layerwise._torch import OWN_SEGMENT_BYTES, SMALL_BLOCK_BYTES
from layerwise.graph.ir import Value
from layerwise.program.tasks import Program, Slot, Store
from layerwise.runtime.execute.products import Product
from layerwise.runtime.split.tensor import local

ALIGNMENT_BYTES = 16  # for vector loads
KEPT_SHARE = 0.9  # of a tensor, what gradients must fill for it to be kept with them
LARGE_BYTES = 2**22  # of a gradient whose traffic outlasts the launch of a kernel of our own


def padded_bytes(size_bytes: int) -> int:
    """What a bucket asks of a GPU's allocator."""
    return OWN_SEGMENT_BYTES if SMALL_BLOCK_BYTES < size_bytes < OWN_SEGMENT_BYTES else max(size_bytes, 1)


class Bucket:
    """One allocation, with a gradient for each of `parameters` that is laid out as its shard is."""

    def __init__(self, parameters: Sequence[Tensor]) -> None:
        forms = [torch.empty_like(local(parameter), device="meta") for parameter in parameters]
        self.owners = parameters
        self.device, self.dtype = local(parameters[0]).device, forms[0].dtype
        self.forms, self.offsets = [(form.shape, form.stride()) for form in forms], [0]
        for form in forms:
            self.offsets.append(self.offsets[-1] + (form.nbytes + -form.nbytes % ALIGNMENT_BYTES) // form.itemsize)
        self.size_bytes = self.offsets[-1] * self.dtype.itemsize
        on_gpu = self.device.type == "cuda"
        # CUDA graphs hold the address, so it must stay ours when the holders are moved out.
        self.reserved = _torch.ReservedMemory(self.device) if on_gpu and _torch.has_own_allocator() else None
        self.lends = not on_gpu or self.reserved is not None
        self._settle(self._allocate())

    def _allocate(self) -> torch.UntypedStorage:
        if self.reserved is not None:
            return self.reserved.take(padded_bytes(self.size_bytes)).untyped_storage()
        return torch.empty(self.size_bytes, dtype=torch.uint8, device=self.device).untyped_storage()

    def _settle(self, storage: torch.UntypedStorage) -> None:
        def views(storage: torch.UntypedStorage) -> list[Tensor]:
            """One for each parameter, then one of all."""
            places = [*zip(self.offsets, self.forms, strict=False), (0, ((self.offsets[-1],), (1,)))]
            return [
                torch.empty(0, dtype=self.dtype, device=self.device).set_(storage, at, *form) for at, form in places
            ]

        with torch.inference_mode(False):
            self.storage, self._lendable = storage, views(storage)
            *self.targets, self.flat = views(_torch.borrow_storage(storage)) if self.reserved else self._lendable
        (self._own_users,) = _torch.storage_users([storage])

    @property
    def lent(self) -> int:
        """How many of its views others have."""
        return _torch.storage_users([self.storage])[0] - self._own_users

    def lend(self, index: int) -> Tensor:
        return self._lendable[index].data if self.lends else self._lendable[index].clone()

    def holds(self, index: int, gradient: Tensor | None) -> bool:
        """Whether `gradient` is the very memory of that parameter's."""
        if gradient is None or gradient.layout != torch.strided:
            return False
        shard, own = local(gradient), self.targets[index]
        return type(shard) is Tensor and shard.data_ptr() == own.data_ptr() and shard.stride() == own.stride()

    def lent_as_gradients(self) -> int:
        """How many of its views are the `.grad` of their own parameter."""
        return sum(self.holds(index, owner.grad) for index, owner in enumerate(self.owners))

    def vacate(self) -> None:
        """Leaves all that was lent with memory of its own."""
        if self.reserved is None:
            self._settle(self._allocate())
            return
        address = self.storage.data_ptr()
        self.storage.resize_(self.storage.nbytes())  # copies it to new memory, for every tensor that uses it
        tries = [self._allocate()]
        while tries[-1].data_ptr() != address:  # the allocator is waiting for another stream that used it
            torch.cuda.empty_cache()
            tries.append(self._allocate())
        self._settle(tries[-1])


class Destination:
    """Where one store writes. That is one whole bucket, unless another program has grouped the parameters before."""

    def __init__(self, places: list[tuple[Bucket, int]]) -> None:
        self.places = places
        self._runs: list[tuple[Bucket, int, int]] = []
        for bucket, index in places:
            joins = bool(self._runs) and self._runs[-1][::2] == (bucket, index)
            self._runs.append((bucket, self._runs.pop()[1] if joins else index, index + 1))

    @property
    def targets(self) -> list[Tensor]:
        return [bucket.targets[index] for bucket, index in self.places]

    @property
    def runs(self) -> list[Tensor]:
        """Flat views that together cover the targets."""
        return [bucket.flat[bucket.offsets[start] : bucket.offsets[stop]] for bucket, start, stop in self._runs]


Destinations = Mapping[Slot, Destination]


class GradientMemory:
    """Each parameter has one place, for as long as some program needs its bucket."""

    def __init__(self) -> None:
        self._buckets: weakref.WeakKeyDictionary[Bucket, dict[Hashable, int]] = weakref.WeakKeyDictionary()

    def destinations(self, program: Program, parameters: Mapping[Value, Tensor]) -> Destinations:
        places = {key: (bucket, index) for bucket, own in self._buckets.items() for key, index in own.items()}
        found = {}
        for task in program.tasks:
            if isinstance(task, Store):
                members = {identity(parameters[value]): parameters[value] for value in task.parameters}
                if new := {key: parameter for key, parameter in members.items() if key not in places}:
                    bucket = Bucket(list(new.values()))
                    self._buckets[bucket] = {key: index for index, key in enumerate(new)}
                    places |= {key: (bucket, index) for index, key in enumerate(new)}
                found[task.writes[0]] = Destination([places[key] for key in members])
        return found


def identity(parameter: Tensor) -> Hashable:
    shard = local(parameter)
    return id(parameter), shard.shape, shard.stride(), shard.dtype, shard.device


def lies_as(tensor: Tensor, shard: Tensor) -> bool:
    if tensor.layout != torch.strided or tensor.shape != shard.shape:
        return False
    dims = zip(shard.shape, tensor.stride(), shard.stride(), strict=True)
    return not shard.numel() or all(size == 1 or a == b for size, a, b in dims)


def fit_to_keep(gradients: Sequence[Tensor | None], shards: Sequence[Tensor]) -> list[Tensor]:
    """Copies those that are not laid out as their shards, or would keep a larger tensor alive."""
    used: Counter[int] = Counter()
    for gradient in gradients:
        if gradient is not None:
            used[_torch.storage_key(gradient)] += gradient.nbytes

    def fit(gradient: Tensor | None, shard: Tensor) -> Tensor:
        if gradient is None:
            return torch.zeros_like(shard)
        is_most = used[_torch.storage_key(gradient)] >= KEPT_SHARE * gradient.untyped_storage().nbytes()
        if is_most and lies_as(gradient, shard) and gradient.itemsize <= shard.itemsize:
            return gradient
        narrower = min(shard.dtype, gradient.dtype, key=lambda dtype: dtype.itemsize)
        return torch.empty_like(shard, dtype=narrower).copy_(gradient)

    return list(map(fit, gradients, shards))


def write(targets: Sequence[Tensor], gradients: Sequence[Tensor | Product | None], adds: bool) -> None:
    """In few kernels. torch's own for lists of tensors cast when they copy, but not when they add."""
    by_dtype: dict[torch.dtype | None, tuple[list[Tensor], list[Tensor]]] = {}
    for target, gradient in zip(targets, gradients, strict=True):
        if isinstance(gradient, Product):
            target.addmm_(*gradient, beta=int(adds))
            continue
        own, sources = by_dtype.setdefault(None if gradient is None else gradient.dtype, ([], []))
        own.append(target)
        sources += [] if gradient is None else [gradient]
    for own, sources in by_dtype.values():
        if not sources:
            if not adds:
                _torch.zero_all(own)
        elif adds:
            _torch.add_to_all(own, sources)
        else:
            _torch.copy_all(own, sources)


def write_fused(targets: Sequence[Tensor], gradients: Sequence[Tensor | Product | None], adds: bool) -> None:
    """On a GPU that has a compiler."""
    rest: tuple[list[Tensor], list[Tensor | Product | None]] = [], []
    for target, gradient in zip(targets, gradients, strict=True):
        suits = adds and target.dtype == torch.float32 and target.nbytes >= LARGE_BYTES
        if suits and isinstance(gradient, Tensor) and gradient.itemsize == 2 and lies_as(gradient, target):
            importlib.import_module("layerwise.runtime.execute.gpu_add").add(target, gradient)
        else:
            rest[0].append(target)
            rest[1].append(gradient)
    write(*rest, adds)
