"""The cost of moving a tensor between every pair of candidate layouts. It is `routes.route`, vectorised."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from layerwise.bounded import bounded_cache
from layerwise.cost_model.simulate.links import KINDS, Floats, Integers, LinkModel, mask_of
from layerwise.graph.layout import Cut
from layerwise.mesh import Mesh
from layerwise.program.routes import meet
from layerwise.program.transfers import BUCKET_BYTES

ALL_REDUCE, ALL_GATHER, REDUCE_SCATTER, ALL_TO_ALL = range(len(KINDS))


@dataclass(eq=False)
class Side:
    """A tensor's layout under each candidate of a layer or parameter."""

    cuts: Sequence[tuple[tuple[Cut, ...], Integers]]  # for each dim: its distinct cuts, and each candidate's
    busy: Integers  # the axes along which the layer does not repeat its work

    def __post_init__(self) -> None:
        self.mask, self.elements = np.zeros(len(self.busy), np.int64), np.ones(len(self.busy))
        for cuts, index in self.cuts:
            self.mask |= np.array([mask_of(cut.axes) for cut in cuts])[index]
            self.elements *= np.array([cut.longest for cut in cuts])[index]
        self.partial = self.busy & ~self.mask

    @cached_property
    def complete(self) -> "Side":
        """The same cuts with no partial sums, as an operand has them where its gradient has some."""
        return Side(self.cuts, self.mask)


class Cost(NamedTuple):
    link_seconds: Floats
    copy_bytes: Floats  # read and written on the rank, to pack and unpack
    sent_bytes: Floats


@bounded_cache
def meetings(sources: tuple[Cut, ...], targets: tuple[Cut, ...], mesh: Mesh) -> tuple[Integers, Floats]:
    found = [[meet(source, target, mesh) for target in targets] for source in sources]
    masks = np.array([[mask_of(meeting.axes) for meeting in row] for row in found])
    return masks, np.array([[meeting[1:] for meeting in row] for row in found], dtype=np.float64)


def transfer(source: Side, target: Side, itemsize: int, links: LinkModel, bucketed: bool = False) -> Cost:
    """From each of the source's layouts, partial sums included, to each of the target's.

    A `bucketed` tensor travels with others, and pays for its share of a full bucket.
    """
    shape = len(source.busy), len(target.busy)
    moved, lengths = np.zeros(shape, np.int64), np.ones((*shape, 3))
    for (sources, rows), (targets, columns) in zip(source.cuts, target.cuts, strict=True):
        masks, own = meetings(sources, targets, links.mesh)
        if own.shape[:2] == (1, 1):
            moved, lengths = moved | masks[0, 0], lengths * own[0, 0]
        else:
            moved |= masks.take(rows, 0).take(columns, 1)
            lengths *= own.take(rows, 0).take(columns, 1)
    held, needed, piece = lengths[..., 0], lengths[..., 1], lengths[..., 2]
    source_elements, target_elements = source.elements[:, None], target.elements[None, :]
    scattered, summed = source.partial[:, None] & target.mask, source.partial[:, None] & ~target.mask
    axes = moved | scattered
    ranks = links.ranks[axes]
    kind = np.where(
        moved == 0, REDUCE_SCATTER, np.where((scattered == 0) & (target.mask & axes == 0), ALL_GATHER, ALL_TO_ALL)
    )
    received = (needed * links.ranks[scattered] - held) * ranks / np.maximum(ranks - 1, 1)
    exchanged = np.where(kind == ALL_TO_ALL, received, piece * ranks) * (itemsize * (axes != 0))
    reduced = np.minimum(source_elements, target_elements) * (itemsize * (summed != 0))

    def seconds(kind: Integers | int, mask: Integers, size: Floats) -> Floats:
        if bucketed:
            return links.seconds(kind, mask, np.maximum(size, BUCKET_BYTES)) * np.minimum(size / BUCKET_BYTES, 1)
        return links.seconds(kind, mask, size)

    link_seconds, sent = seconds(kind, axes, exchanged), links.bytes_sent(kind, axes, exchanged)
    if summed.any():
        link_seconds = link_seconds + seconds(ALL_REDUCE, summed, reduced)
        sent = sent + links.bytes_sent(ALL_REDUCE, summed, reduced)
    differs = (axes != 0) | (source_elements != target_elements)
    copied = differs * (2 * itemsize) * (target_elements + (axes != 0) * source_elements) + 2 * reduced
    return Cost(link_seconds, copied, sent)
