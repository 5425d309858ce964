"""Collectives that complete `.grad` at the end of a backward, for whatever no bucket has averaged by then."""

import enum
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from layerwise.mesh import Axes
from layerwise.program.transfers import BUCKET_BYTES
from layerwise.runtime.eager.early import EarlyMeans
from layerwise.runtime.ranks.groups import Ranks
from layerwise.runtime.split.tensor import SplitTensor, local, shard_of, whole, wrap_like


class OwnTerm(enum.IntEnum):
    """What a rank has added to a gradient by itself. The highest on any rank counts for all."""

    NONE = 0
    AVERAGED = 1
    SPARSE = 2
    DENSE = 3


@torch.no_grad()
def average_own(parameters: Sequence[Any], own: Collection[int], ranks: Ranks, early: EarlyMeans) -> list[Tensor]:
    """Collective. `own` has the ids of the parameters with such terms here. Returns those with any on some rank."""

    def term(parameter: Tensor) -> OwnTerm:
        if id(parameter) in early.sent:
            return OwnTerm.NONE if id(parameter) in early.made else OwnTerm.AVERAGED
        if id(parameter) not in own or parameter.grad is None:
            return OwnTerm.NONE
        return OwnTerm.SPARSE if parameter.grad.is_sparse else OwnTerm.DENSE

    early.finish()
    world, places = ranks.world, {id(parameter): place for place, parameter in enumerate(parameters)}
    order = [places[key] for key in early.come if key in places and ranks.rank == 0]
    rows = world.exchange("a backward pass", (bytes(map(term, parameters)), order))
    terms, dense = list(map(max, *(own for own, _ in rows))), []
    for parameter, kind in zip(parameters, terms, strict=True):
        if kind == OwnTerm.NONE and id(parameter) in early.made:
            parameter.grad = None
        elif kind >= OwnTerm.SPARSE:
            gradient = local(parameter).new_zeros(parameter.shape) if parameter.grad is None else whole(parameter.grad)
            if kind == OwnTerm.SPARSE and type(parameter) is not SplitTensor:
                parameter.grad = (gradient if gradient.is_sparse else gradient.to_sparse(1)) / world.size
                dist.all_reduce(parameter.grad)
            else:
                parameter.grad = gradient.to_dense().div_(world.size)
                dense.append(parameter)
    for flat in in_buckets([parameter.grad for parameter in dense]):
        dist.all_reduce(flat)
    for parameter in dense:
        if type(parameter) is SplitTensor:
            parameter.grad = wrap_like(parameter, shard_of(parameter, parameter.grad).clone())  # type: ignore[arg-type]
    if order := rows[0][1]:
        come = (parameters[place] for place in order if terms[place] in (OwnTerm.AVERAGED, OwnTerm.DENSE))
        early.learn([p for p in come if torch.empty_like(p, device="meta").stride() == p.stride()])
    early.reset()
    return [parameter for parameter, kind in zip(parameters, terms, strict=True) if kind]


def average_partial(partial: Iterable[tuple[Tensor, Axes]], ranks: Ranks) -> None:
    """Collective."""
    by_axes: dict[Axes, list[Tensor]] = {}
    for parameter, axes in partial:
        if parameter.grad is not None:
            by_axes.setdefault(axes, []).append(local(parameter.grad))
    for axes, gradients in by_axes.items():
        for flat in in_buckets(gradients):
            dist.all_reduce(flat.div_(ranks.mesh.degree(axes)), group=ranks.group(axes))


def in_buckets(tensors: Sequence[Tensor]) -> Iterator[Tensor]:
    """Yields flat copies, and writes each back once the caller has changed it."""
    buckets: list[list[Tensor]] = []
    size_bytes = 0
    for tensor in sorted(tensors, key=lambda tensor: str(tensor.dtype)):
        if not buckets or buckets[-1][0].dtype != tensor.dtype or size_bytes + tensor.nbytes > BUCKET_BYTES:
            buckets.append([])
            size_bytes = 0
        buckets[-1].append(tensor)
        size_bytes += tensor.nbytes
    for bucket in buckets:
        flat = torch.cat([tensor.flatten() for tensor in bucket])
        yield flat
        for tensor, piece in zip(bucket, flat.split([tensor.numel() for tensor in bucket]), strict=True):
            tensor.copy_(piece.view(tensor.shape))
