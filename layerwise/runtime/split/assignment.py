"""`tensor.data = value`, where one of the two is split and the other plain.

A split tensor cannot share a plain one's memory, as `vector_to_parameters` means it to. So for as long as the loop
holds that memory, each takes what was written to the other: after an optimizer's step, and before any call that the
ranks make together.
"""

import weakref
from collections import Counter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from layerwise import _torch
from layerwise.runtime.ranks.groups import Ranks
from layerwise.runtime.split.shards import Sharding


class Twins(NamedTuple):
    shard: "weakref.ref[Tensor]"
    sharding: Sharding
    plain: Tensor
    seen: Tensor  # this rank's part, when the two were last alike


_twins: "weakref.WeakKeyDictionary[Ranks, list[Twins]]" = weakref.WeakKeyDictionary()


def after_step(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    stepped = (getattr(p, "sharding", None) for group in optimizer.param_groups for p in group["params"])
    for ranks in dict.fromkeys(each.ranks for each in stepped if isinstance(each, Sharding)) if _twins else ():
        reconcile(ranks)


def pair(shard: Tensor, sharding: Sharding, plain: Tensor) -> None:
    """`shard` is a copy of this rank's part of `plain`."""
    _twins.setdefault(sharding.ranks, []).append(Twins(weakref.ref(shard), sharding, plain.detach(), shard.clone()))


@torch.inference_mode()
def reconcile(ranks: Ranks) -> None:
    """Collective, while there are any twins."""
    if not (twins := _twins.get(ranks)):
        return
    ours = Counter(_torch.storage_key(each.plain) for each in twins)
    shards, mine = [each.shard() for each in twins], []
    for (_, sharding, plain, seen), shard in zip(twins, shards, strict=True):
        (users,) = _torch.storage_users([plain.untyped_storage()])  # the storage's Python object is one
        changed = shard is not None and not is_same(shard, seen)
        if shard is not None and not is_same(part := sharding.take(plain), seen):
            shard.add_(part - seen) if changed and not is_same(shard, part) else shard.copy_(part)
        mine.append((shard is not None, users > ours[_torch.storage_key(plain)] + 1, changed))
    rows, kept = ranks.world.exchange("a write to a tensor that was assigned to a parameter's `data`", mine), []
    for each, shard, *states in zip(twins, shards, *rows, strict=False):
        in_use, held, written = zip(*states, strict=True)
        if shard is not None and all(in_use) and any(held):
            kept.append(each)
            each.seen.copy_(shard)
            if any(written) and not _torch.overlaps_itself(each.plain):
                each.plain.copy_(each.sharding.gather(shard))
    twins[:] = kept
    if not kept:
        del _twins[ranks]


def is_same(one: Tensor, other: Tensor) -> bool:
    return torch.allclose(one, other, 0, 0, equal_nan=True)
