"""Routes between random layouts: their cost tables, and their pieces, with every rank played in one process."""

import random

import numpy as np
import pytest
import torch

from layerwise.cost_model.cluster.file import load_cluster
from layerwise.cost_model.simulate.edges import Side, transfer
from layerwise.cost_model.simulate.links import KINDS, LinkModel, mask_of
from layerwise.graph.factors import Span
from layerwise.graph.ir import Value
from layerwise.graph.layout import Layout, cut
from layerwise.graph.splits import fills
from layerwise.mesh import Mesh
from layerwise.program.routes import route
from layerwise.program.tasks import Move
from layerwise.runtime.ranks.exchange import Exchange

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


def received(exchanges, flats, group, rank):
    """What the collective gives `rank`."""
    kind, me = exchanges[rank].kind, group.index(rank)
    if kind == "all_to_all":
        return torch.cat([flats[peer].split(exchanges[peer].sent)[me] for peer in group])
    assert len({flats[peer].numel() for peer in group}) == 1
    if kind == "all_gather":
        return torch.cat([flats[peer] for peer in group])
    total = sum(flats[peer] for peer in group)
    return total if kind == "all_reduce" else total.view(len(group), -1)[me]


def play(moves, mesh, held):
    """`held` has each rank's tensor for each move."""
    exchanges = [Exchange(moves, mesh, rank) for rank in range(mesh.ranks)]
    if exchanges[0].kind == "local":
        return [exchange.unpack(own) for exchange, own in zip(exchanges, held, strict=True)]
    flats = [exchange.pack(own)[0] for exchange, own in zip(exchanges, held, strict=True)]
    results = []
    for rank, exchange in enumerate(exchanges):
        flat = received(exchanges, flats, mesh.group(rank, moves[0].hop.axes), rank)
        assert flats[rank].is_contiguous()
        assert flat.shape == exchange.destination(flats[rank]).shape
        results.append(exchange.unpack([flat, *held[rank]]))
    return results


def box_in(whole, layout, mesh, rank):
    return whole[tuple(slice(*own) for own in layout.box(mesh, rank))]


def random_terms(layout, mesh, shape):
    """A tensor for each rank, and the whole that they add up to."""
    whole, terms = torch.zeros(shape), {}
    distinct = tuple(axis for axis in mesh.axes if axis not in layout.copy_axes(mesh))
    for rank in range(mesh.ranks):
        if (position := mesh.index(rank, distinct)) not in terms:
            terms[position] = torch.randint(1, 100, layout.shape(mesh, rank)).float()
            box_in(whole, layout, mesh, rank).add_(terms[position])
    return [terms[mesh.index(rank, distinct)] for rank in range(mesh.ranks)], whole


@pytest.mark.parametrize("name", CLUSTERS)
def test_pieces_arrive_where_the_target_wants_them(name):
    mesh, generator, kinds = mesh_of(load_cluster(name)), random.Random(1), set()
    torch.manual_seed(0)
    for _ in range(60):
        shape = mesh.ranks, *(generator.randint(1, 13) for _ in range(3))
        backward = generator.random() < 0.5  # an operand has a halo, and so has its gradient; a result never
        source, target = (random_layout(generator, mesh, shape, sums, sums == backward) for sums in (True, False))
        # Two tensors, in memory orders of their own, share each collective.
        values = [Value("result", "x", shape[1:], torch.float32, tuple(generator.sample(range(3), 3))) for _ in "ab"]
        terms, wholes = zip(*(random_terms(source, mesh, shape) for _ in values), strict=True)
        held = list(zip(*terms, strict=True))
        for hop in route(source, target, mesh):
            held = play([Move(value, hop) for value in values], mesh, held)
            kinds.add(hop.kind)
        for rank, own in enumerate(held):
            for tensor, whole in zip(own, wholes, strict=True):
                assert torch.equal(tensor, box_in(whole, target, mesh, rank).reshape(target.shape(mesh, rank)))
    assert kinds == {"local", *KINDS}
