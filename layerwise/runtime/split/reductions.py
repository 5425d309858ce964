"""Reductions of whole split tensors to a number: each rank reduces its shard, and one exchange completes them."""

import math
from collections.abc import Callable, Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from layerwise.runtime.split import history
from layerwise.runtime.split.tensor import SplitTensor

Combine = Callable[[Tensor], Tensor]  # reduces dim 0, which has a row for each rank


def complete(name: str, tensors: Sequence[SplitTensor], partials: Sequence[Tensor], order: float = 2) -> list[Tensor]:
    """The results of the reduction `name` over `tensors`, from those over their shards. All ranks get equal bits."""
    if not any(tensor.sharding.is_cut for tensor in tensors):
        return list(partials)
    ranks = tensors[0].sharding.ranks
    history.agree(ranks, f"a {name} over {len(tensors)} split tensor(s), the first of shape {tuple(tensors[0].shape)}")
    neutral, combine = _rule(name, order, partials[0].dtype)
    # Every copy of a shard gives the same partial result, and only one of them may count.
    blank = partials[0].new_full((), neutral)
    counted = [p.reshape(()) if t.sharding.is_first_copy else blank for t, p in zip(tensors, partials, strict=True)]
    mine = torch.stack(counted).to(ranks.device, torch.float64 if blank.is_floating_point() else torch.int64)
    rows = mine.new_empty(ranks.world.size * len(mine))
    dist.all_gather(list(rows.chunk(ranks.world.size)), mine)
    totals = combine(rows.view(ranks.world.size, -1)).to(blank.device, blank.dtype)
    return [t.to(p.dtype).view(p.shape) for t, p in zip(totals.unbind(), partials, strict=True)]


def _rule(name: str, order: float, dtype: torch.dtype) -> tuple[float, Combine]:
    """The value that changes nothing, and how partial results combine."""
    if name == "norm" and order != 0:
        return 0 if order > 0 else math.inf, lambda rows: torch.linalg.vector_norm(rows, order, dim=0)
    if name in ("norm", "sum", "count_nonzero"):
        return 0, lambda rows: rows.sum(0)
    low, high = -math.inf, math.inf
    if dtype == torch.bool or name in ("any", "all"):
        low, high = 0, 1
    elif not dtype.is_floating_point:
        low, high = torch.iinfo(dtype).min, torch.iinfo(dtype).max
    if name in ("max", "amax", "any"):
        return low, lambda rows: rows.amax(0)
    return high, lambda rows: rows.amin(0)
