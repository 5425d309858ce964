"""The splits and storages that the search considers, best bets first."""

import itertools
from collections.abc import Iterable, Iterator, Mapping

from layerwise.bounded import bounded_cache
from layerwise.graph.ir import Layer, Value
from layerwise.graph.layout import Storage, replica_axes
from layerwise.graph.local import Spans, Split
from layerwise.graph.splits import Labels, at_home, factors_of, fills, resolve
from layerwise.mesh import Mesh

MOST_SPLITS = 100  # for a layer. Where there are no more than this, all are kept.


@bounded_cache
def patterns(factors: tuple[str | None, ...], axes: int, inner: int) -> list[Labels]:
    """Ways to give runs of axes to `factors`, simplest first. The last `inner` axes lie inside a node.

    Neighbouring layers draw on the same list, so that what is kept of each still fits together.
    """
    others = [factor for factor in factors if factor != "sample"]
    # Degrees that fit a node come first, then larger ones.
    counts = sorted(range(1, axes + 1), key=lambda count: (count not in (inner, axes), count))

    def runs(*parts: tuple[str | None, int]) -> Labels:
        return tuple(label for label, count in parts for _ in range(count))

    found = [runs(("sample", axes))]
    found += [runs(("sample", axes - n), (factor, n)) for n in counts for factor in others]
    outer = axes - inner
    edges = [n for n in dict.fromkeys((outer, *range(1, axes))) if 0 < n < axes]
    found += [runs((factor, edges[0]), ("sample", axes - edges[0])) for factor in others if edges]
    pairs = list(itertools.permutations(others, 2))
    for n in counts:
        found += [runs(("sample", axes - n), (a, n // 2), (b, n - n // 2)) for a, b in pairs if n > 1]
    found += [runs((factor, n), ("sample", axes - n)) for n in edges for factor in others]
    for n in counts:
        found += [runs(("sample", axes - n), (a, m), (b, n - m)) for m in range(1, n) for a, b in pairs]
    return list(dict.fromkeys(found))


def pinned_patterns(factors: tuple[str | None, ...], mesh: Mesh, pin: Mapping[str, int]) -> Iterator[Labels]:
    """The pinned degrees on the innermost axes that give them, or the outermost, with one factor on the rest."""
    for axes in (mesh.axes[::-1], mesh.axes):
        labels: dict[int, str] = {}
        for factor, degree in sorted(pin.items(), key=lambda item: (item[0] == "sample") == (axes != mesh.axes)):
            for axis in axes:
                if axis not in labels and degree % mesh.sizes[axis] == 0:
                    labels[axis], degree = factor, degree // mesh.sizes[axis]
        for rest in (factor for factor in factors if factor not in pin):
            yield tuple(labels.get(axis, rest) for axis in mesh.axes)


def greedy(layer: Layer, mesh: Mesh, replicas: int, first: str) -> Split:
    """As many axes as are legal go to `first`, from the innermost out. The rest go to the sample, if they can."""
    outer = len(replica_axes(mesh, replicas))
    labels: Labels = tuple("sample" if axis < outer else None for axis in mesh.axes)
    for factor, axis in itertools.product((first, "sample"), reversed(mesh.axes)):
        wish = (*labels[:axis], factor, *labels[axis + 1 :])
        if labels[axis] != first and resolve(layer, wish, mesh, replicas) is not None:
            labels = wish
    return resolve(layer, labels, mesh, replicas) or at_home(layer, mesh, replicas)


def splits_of(layer: Layer, mesh: Mesh, replicas: int, inner: int, pin: Mapping[str, int], most: int) -> list[Split]:
    """Data parallelism's split is the first, and the other baselines' are always among them."""
    factors = factors_of(layer)
    found = dict.fromkeys(
        [
            greedy(layer, mesh, replicas, "sample"),
            greedy(layer, mesh, replicas, "channel"),
            at_home(layer, mesh, replicas),
        ]
    )
    if replicas == mesh.ranks == 1 or layer.shared:
        return list(found)
    wishes: Iterable[Labels] = itertools.chain(
        pinned_patterns(factors, mesh, pin) if pin else (),
        patterns(factors, len(mesh.sizes), inner),
        itertools.product(factors, repeat=len(mesh.sizes)) if len(factors) ** len(mesh.sizes) <= 4 * most else (),
    )
    for labels in dict.fromkeys(wishes):
        if (split := resolve(layer, labels, mesh, replicas)) is not None:
            found[split] = None
            if len(found) >= most:
                break
    return list(found)


def natural_storage(value: Value, spans: Spans, split: Split, mesh: Mesh) -> Storage:
    """As the layer computes with it, where DTensor's chunks allow."""
    dims = {span.factor: dim for dim, span in enumerate(spans[1:]) if span is not None}
    storage = tuple(dims.get(factor or "") for factor in split)
    return storage if holds(value.shape, storage, mesh) else (None,) * len(split)


@bounded_cache
def holds(shape: tuple[int, ...], storage: Storage, mesh: Mesh) -> bool:
    """Whether no shard is empty, as every shard of an empty tensor would be."""
    cuts = (
        (dim, tuple(size for size, own in zip(mesh.sizes, storage, strict=True) if own == dim)) for dim in set(storage)
    )
    return all(0 not in shape and fills(shape[dim], parts) for dim, parts in cuts if dim is not None)


@bounded_cache
def sharded(shape: tuple[int, ...], storage: Storage, mesh: Mesh, inner: int) -> Storage:
    """`storage`, also cut along those of the last `inner` axes on which it has copies."""
    natural = storage
    for axis in mesh.axes[len(mesh.sizes) - inner :]:
        # Cutting a dim outside an existing cut would move the elements that the rank computes with.
        for dim in sorted(range(len(shape)), key=lambda dim: dim in natural[axis:]) if storage[axis] is None else ():
            wish = (*storage[:axis], dim, *storage[axis + 1 :])
            if holds(shape, wish, mesh):
                storage = wish
                break
    return storage
