"""Where a tensor's elements lie on the mesh. Dim 0 of a layout is the replica."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple
from weakref import WeakValueDictionary

import numpy as np
from numpy.typing import NDArray

from layerwise.bounded import bounded_cache
from layerwise.graph.factors import PerShard, Range, Span
from layerwise.graph.ir import Value
from layerwise.mesh import Axes, Mesh, chunks

Box = tuple[Range, ...]
Storage = tuple[int | None, ...]  # for each axis, the dim of a parameter that it cuts


@dataclass(frozen=True, eq=False)
class Cut:
    """One dim's ranges, by a rank's position along `axes`. Equal cuts are one object."""

    axes: Axes
    ranges: tuple[Range, ...]

    @cached_property
    def bounds(self) -> NDArray[np.int64]:
        return np.array(self.ranges, dtype=np.int64).T

    @cached_property
    def longest(self) -> int:
        return max(stop - start for start, stop in self.ranges)


_cuts: WeakValueDictionary[tuple[Axes, tuple[Range, ...]], Cut] = WeakValueDictionary()


def intern(axes: Axes, ranges: tuple[Range, ...]) -> Cut:
    """Cuts compare by identity, so each is kept for exactly as long as something holds it."""
    return _cuts.get((axes, ranges)) or _cuts.setdefault((axes, ranges), Cut(axes, ranges))


@bounded_cache
def cut(size: int, mesh: Mesh | None = None, axes: Axes = (), span: Span | None = None, positions: int = 0) -> Cut:
    """Cuts a dim of `size` along `axes`: directly, or as `span` follows a factor of so many `positions`."""
    if mesh is None or not axes:
        return intern((), ((0, size),))
    if span is None or isinstance(span, PerShard):
        return intern(axes, chunks(size, mesh.parts(axes)))
    return intern(axes, tuple(span.within(*chunk, size) for chunk in chunks(positions, mesh.parts(axes))))


class Layout(NamedTuple):
    """The tensor is the sum of the ranks' boxes. Along an axis that is in no cut and not partial, they are copies."""

    cuts: tuple[Cut, ...]
    partial: Axes = ()

    def box(self, mesh: Mesh, rank: int) -> Box:
        return tuple(c.ranges[mesh.index(rank, c.axes)] for c in self.cuts)

    def shape(self, mesh: Mesh, rank: int) -> tuple[int, ...]:
        """Of the local tensor, which has a replica dim only where it holds several."""
        replicas, *lengths = (stop - start for start, stop in self.box(mesh, rank))
        return (replicas, *lengths) if replicas > 1 else tuple(lengths)

    @property
    def elements(self) -> int:
        """Of the largest box."""
        return math.prod(c.longest for c in self.cuts)

    @property
    def cut_axes(self) -> set[int]:
        return {axis for c in self.cuts for axis in c.axes}

    def copy_axes(self, mesh: Mesh) -> Axes:
        taken = self.cut_axes.union(self.partial)
        return tuple(axis for axis in mesh.axes if axis not in taken)


def replica_axes(mesh: Mesh, replicas: int) -> Axes:
    return next(mesh.axes[:count] for count in range(len(mesh.sizes) + 1) if mesh.degree(mesh.axes[:count]) == replicas)


def home(value: Value, mesh: Mesh, replicas: int) -> Layout:
    """As the user passes and gets it: whole, on each rank of its replica."""
    first = cut(1) if value.shared else cut(replicas, mesh, replica_axes(mesh, replicas))
    return Layout((first, *(cut(size) for size in value.shape)))


def stored(value: Value, mesh: Mesh, storage: Storage) -> Layout:
    axes = [tuple(axis for axis, owner in enumerate(storage) if owner == dim) for dim in range(len(value.shape))]
    return Layout((cut(1), *(cut(size, mesh, own) for size, own in zip(value.shape, axes, strict=True))))
