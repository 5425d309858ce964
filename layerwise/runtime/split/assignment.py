"""`tensor.data = value`, where one of the two is split and the other plain."""

import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from layerwise import _torch
from layerwise.runtime.ranks import Ranks

# By the id of a shard: it, the part of a plain tensor that it was assigned, and that part as it was last seen.
Sources = dict[int, tuple["weakref.ref[Any]", Tensor, Tensor]]
_sources: "weakref.WeakKeyDictionary[Ranks, Sources]" = weakref.WeakKeyDictionary()


@functools.cache
def let_plain_tensors_take(kind: type, whole: Callable[[Tensor], Tensor]) -> None:
    """torch's setter asks nothing of the value, and would take the null pointer of a split tensor's wrapper."""
    stock: Any = _torch.TensorBase.data

    def set_data(tensor: Tensor, value: Tensor) -> None:
        stock.__set__(tensor, whole(value.detach()) if isinstance(value, kind) else value)

    Tensor.data = property(stock.__get__, set_data)  # type: ignore[assignment]


def follow(ranks: Ranks, shard: Tensor, source: Tensor) -> None:
    """`shard` is a copy of `source`, but was meant to share its memory."""
    _sources.setdefault(ranks, {})[id(shard)] = weakref.ref(shard), source, source.clone()


def catch_up(ranks: Ranks) -> None:
    """Gives the shards what has been written to their sources, and forgets those that nobody else holds."""
    if not (sources := _sources.get(ranks)):
        return
    ours: dict[int, int] = {}
    for _, source, _ in sources.values():
        ours[_torch.storage_key(source)] = ours.get(_torch.storage_key(source), 0) + 1
    for key, (reference, source, seen) in list(sources.items()):
        if (shard := reference()) is not None and not torch.allclose(source, seen, 0, 0, equal_nan=True):
            shard.copy_(seen.copy_(source))
        (users,) = _torch.storage_users([source.untyped_storage()])  # the storage's Python object is one
        if shard is None or users <= ours[_torch.storage_key(source)] + 1:
            ours[_torch.storage_key(source)] -= 1
            del sources[key]
