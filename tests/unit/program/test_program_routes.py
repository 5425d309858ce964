"""The search's cost tables agree with the routes between random layouts."""

import random

import numpy as np
import pytest

from layerwise.cost_model.cluster.file import load_cluster
from layerwise.cost_model.simulate.edges import Side, transfer
from layerwise.cost_model.simulate.links import KINDS, LinkModel, mask_of
from layerwise.graph.factors import Span
from layerwise.graph.layout import Layout, cut
from layerwise.graph.splits import fills
from layerwise.mesh import Mesh
from layerwise.program.routes import route

CLUSTERS = ("cpu:2", "cpu:3", "h100:4", "cpu:3x2", "p100:2x4", "h100:2x6")
HALO = Span("height", first=-1, last=2)


def mesh_of(cluster):
    return Mesh.of(cluster.ranks, cluster.nodes)


def random_layout(generator, mesh, shape, partial, halo=True):
    """Each axis cuts a dim, or holds copies or partial sums. The last dim may have a halo."""
    while True:
        owners = [generator.choice([*range(len(shape)), "copies", *["sums"] * partial]) for _ in mesh.axes]
        axes = {own: tuple(a for a in mesh.axes if owners[a] == own) for own in (*range(len(shape)), "sums")}
        if all(fills(size, mesh.parts(axes[dim])) for dim, size in enumerate(shape)):
            spans = [None] * (len(shape) - 1) + [generator.choice([None, HALO]) if halo else None]
            cuts = (cut(size, mesh, axes[dim], spans[dim], size) for dim, size in enumerate(shape))
            return Layout(tuple(cuts), axes["sums"])


def side_of(layouts):
    cuts = []
    for column in zip(*(layout.cuts for layout in layouts), strict=True):
        distinct = tuple(dict.fromkeys(column))
        cuts.append((distinct, np.array([distinct.index(own) for own in column])))
    return Side(cuts, np.array([mask_of((*layout.cut_axes, *layout.partial)) for layout in layouts]))


@pytest.mark.parametrize("name", CLUSTERS)
def test_cost_tables_agree_with_routes(name):
    cluster, generator = load_cluster(name), random.Random(0)
    mesh, shape = mesh_of(cluster), (cluster.ranks, 1000, 7, 29)
    links = LinkModel(cluster, mesh)
    sources, targets = ([random_layout(generator, mesh, shape, sums) for _ in range(25)] for sums in (True, False))
    table = transfer(side_of(sources), side_of(targets), 4, links)
    for row, column in np.ndindex(table.link_seconds.shape):
        hops = [hop for hop in route(sources[row], targets[column], mesh) if hop.kind != "local"]
        cases = [(KINDS.index(hop.kind), mask_of(hop.axes), 4 * hop.elements) for hop in hops]
        assert table.link_seconds[row, column] == pytest.approx(sum(links.seconds(*case) for case in cases))
        assert table.sent_bytes[row, column] == pytest.approx(sum(links.bytes_sent(*case) for case in cases))
