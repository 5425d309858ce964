"""Which splits of a layer are legal, and how users read and write them."""

import itertools
from collections.abc import Iterator, Sequence

from layerwise.bounded import bounded_cache
from layerwise.graph.factors import LABELS, ONCE, REPLICA
from layerwise.graph.ir import Layer
from layerwise.graph.layout import replica_axes
from layerwise.graph.local import Split
from layerwise.mesh import Mesh, chunks

Labels = tuple[str | None, ...]  # a split as plans store it: `sample` stands for the replica too


def factors_of(layer: Layer) -> tuple[str | None, ...]:
    """What an axis can be given to."""
    own = (factor for factor, size in layer.rule.sizes.items() if size > 1 and factor in LABELS)
    return tuple(dict.fromkeys(("sample", *own, None)))


@bounded_cache
def _resolve(labels: Labels, mesh: Mesh, replicas: int, random: bool) -> Split:
    split: list[str | None] = []
    for label, size in zip(labels, mesh.sizes, strict=True):
        if label == "sample" and replicas % size == 0:
            label, replicas = REPLICA, replicas // size
        split.append(ONCE if label is None and random else label)
    return tuple(split)


@bounded_cache
def parts_of(split: Split, mesh: Mesh) -> dict[str, tuple[int, ...]]:
    factors = (factor for factor in dict.fromkeys(split) if factor not in (None, REPLICA, ONCE))
    return {f: tuple(size for size, own in zip(mesh.sizes, split, strict=True) if own == f) for f in factors if f}


@bounded_cache
def fills(size: int, parts: tuple[int, ...]) -> bool:
    """Whether no chunk is empty."""
    return all(stop > start for start, stop in chunks(size, parts))


def resolve(layer: Layer, labels: Labels, mesh: Mesh, replicas: int) -> Split | None:
    """The split that `labels` mean for `layer`, if it is legal. `sample` goes to the replicas first."""
    if layer.shared:
        return (None,) * len(mesh.sizes)
    split, rule = _resolve(labels, mesh, replicas, layer.random), layer.rule
    parts = parts_of(split, mesh)
    if not all(factor in rule.sizes and fills(rule.sizes[factor], own) for factor, own in parts.items()):
        return None
    if rule.legal is not None and parts:
        ranges = {rule.names.get(f, f): chunks(rule.sizes[f], own) for f, own in parts.items()}
        return split if rule.legal(ranges) else None
    return split


def at_home(layer: Layer, mesh: Mesh, replicas: int) -> Split:
    """Each rank computes its own replica, whole. It is legal for every layer."""
    outer = len(replica_axes(mesh, replicas))
    split = resolve(layer, tuple("sample" if axis < outer else None for axis in mesh.axes), mesh, replicas)
    assert split is not None
    return split


@bounded_cache
def to_labels(split: Split) -> Labels:
    return tuple({REPLICA: "sample", ONCE: None}.get(factor or "", factor) for factor in split)


def degrees(split: Sequence[str | None], mesh: Mesh) -> dict[str, int]:
    found: dict[str, int] = {}
    for label, size in zip(to_labels(tuple(split)), mesh.sizes, strict=True):
        if label is not None:
            found[label] = found.get(label, 1) * size
    return found


def all_splits(layer: Layer, mesh: Mesh, replicas: int) -> Iterator[Split]:
    for labels in itertools.product(factors_of(layer), repeat=len(mesh.sizes)):
        if (split := resolve(layer, labels, mesh, replicas)) is not None:
            yield split
