"""The collectives that turn one layout of a tensor into another."""

import math
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from layerwise.bounded import bounded_cache
from layerwise.graph.layout import Cut, Layout
from layerwise.mesh import Axes, Mesh

HopKind = Literal["local", "all_reduce", "all_gather", "reduce_scatter", "all_to_all"]


class Hop(NamedTuple):
    kind: HopKind
    axes: Axes  # of the group that takes part
    source: Layout
    target: Layout
    elements: float  # the collective's size as nccl-tests counts it


class Meeting(NamedTuple):
    """How two cuts of one dim relate. Lengths are means over the ranks."""

    axes: Axes  # along which a rank needs elements that others hold
    held: float  # what a rank needs and has
    needed: float  # what it needs; an element counts once for each rank that holds a term of it
    longest: int  # the most that one rank needs from one other


@bounded_cache
def positions(mesh: Mesh, axes: Axes) -> NDArray[np.int64]:
    """Every rank's position along `axes`."""
    ranks, found = np.arange(mesh.ranks), np.zeros(mesh.ranks, np.int64)
    for axis in axes:
        found = found * mesh.sizes[axis] + ranks // mesh.stride(axis) % mesh.sizes[axis]
    return found


@bounded_cache
def coordinates(mesh: Mesh, axes: Axes) -> tuple[NDArray[np.int64], list[tuple[int, int, int]]]:
    """Each position along `axes` with a field of bits for each axis; and each axis with its bits and its lowest bit."""
    codes, unit = np.zeros(1, np.int64), 1
    fields: list[tuple[int, int, int]] = []
    for axis in reversed(axes):
        span = 1 << (mesh.sizes[axis] - 1).bit_length()
        codes = np.add.outer(np.arange(mesh.sizes[axis]) * unit, codes).reshape(-1)
        fields.insert(0, (axis, (span - 1) * unit, unit))
        unit *= span
    return codes, fields


@bounded_cache
def meet(source: Cut, target: Cut, mesh: Mesh) -> Meeting:
    longest = min(source.longest, target.longest)
    starts, stops = source.bounds
    if source is target:
        mean = int((stops - starts).sum()) / len(starts)
        return Meeting((), mean, mean, longest)
    both = tuple(sorted({*source.axes, *target.axes}))  # along any other, all ranks fare alike
    group = Mesh(mesh.parts(both))
    own, wanting = (positions(group, tuple(map(both.index, cut.axes))) for cut in (source, target))
    low, high = target.bounds.take(wanting, axis=1)
    held = int(np.maximum(np.minimum(high, stops[own]) - np.maximum(low, starts[own]), 0).sum()) / len(own)
    # Ranges ascend, so the pieces that reach into [low, high) are those from `first` to `last`.
    first, last = stops.searchsorted(low, "right"), starts.searchsorted(high, "left") - 1
    wanted = (high > low) & (first <= last)
    codes, fields = coordinates(mesh, source.axes)
    first, last, own = (codes[index[wanted]] for index in (first, last, own))
    # An axis is crossed if the first piece lies elsewhere along it, or the pieces span it or one outside it.
    elsewhere, spanned = (int(np.bitwise_or.reduce(first ^ other)) for other in (own, last))
    axes = tuple(axis for axis, bits, unit in fields if elsewhere & bits or spanned >= unit)
    if not axes:
        return Meeting((), held, held, longest)
    terms = int((stops - starts).sum()) / max(target.ranges[-1][1], source.ranges[-1][1], 1)
    return Meeting(axes, held, max(int((high - low).sum()) / group.ranks * terms, held), longest)


@bounded_cache
def route(source: Layout, target: Layout, mesh: Mesh) -> tuple[Hop, ...]:
    """Partial sums that the target wants copies of are all-reduced, on whichever side is smaller.

    Ranges that overlap are terms in a source, as in a halo's gradient, and copies in a target. No rule's results
    overlap, so equal layouts always mean equal tensors.
    """
    if source == target:
        return ()
    summed = tuple(axis for axis in source.partial if axis not in target.cut_axes)
    if not summed:
        return (exchange(source, target, mesh),)
    if source.elements <= target.elements:
        middle = Layout(source.cuts, tuple(axis for axis in source.partial if axis not in summed))
        return Hop("all_reduce", summed, source, middle, source.elements), *route(middle, target, mesh)
    middle = Layout(target.cuts, summed)
    return exchange(source, middle, mesh), Hop("all_reduce", summed, middle, target, target.elements)


def exchange(source: Layout, target: Layout, mesh: Mesh) -> Hop:
    meetings = [meet(a, b, mesh) for a, b in zip(source.cuts, target.cuts, strict=True)]
    partial = tuple(axis for axis in source.partial if axis not in target.partial)
    axes = tuple(sorted({*partial, *(axis for meeting in meetings for axis in meeting.axes)}))
    ranks = mesh.degree(axes)
    if not axes:
        return Hop("local", (), source, target, 0)
    piece = math.prod(meeting.longest for meeting in meetings)
    if axes == partial:
        return Hop("reduce_scatter", axes, source, target, piece * ranks)
    if not partial and not target.cut_axes.intersection(axes):
        return Hop("all_gather", axes, source, target, piece * ranks)
    received = math.prod(m.needed for m in meetings) * mesh.degree(partial) - math.prod(m.held for m in meetings)
    return Hop("all_to_all", axes, source, target, received * ranks / (ranks - 1))
