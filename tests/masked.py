"""Attention under masks as models write them, and a plain run of a graph's layers."""

import math

import torch
import torch.nn.functional as F
from torch import nn

from layerwise.graph.local import Placed
from layerwise.mesh import Mesh


def repeated(x):
    samples, heads, length, width = x.shape
    return x[:, :, None].expand(samples, heads, 2, length, width).reshape(samples, 2 * heads, length, width)


class Attends(nn.Module):
    """`make` gets the queries' positions as a column, the keys' as a row, the padding and the tokens' positions."""

    def __init__(self, make, repeat=repeated, dropout=0.0):
        super().__init__()
        self.make, self.repeat, self.dropout = make, repeat, dropout

    def forward(self, query, key, value, keep, positions):
        i = torch.arange(query.shape[2], device=query.device)
        mask = self.make(i[:, None], i[None], keep, positions)
        mask = mask.to(query.dtype) if mask.is_floating_point() else mask
        return F.scaled_dot_product_attention(query, self.repeat(key), self.repeat(value), mask, self.dropout)


def example(samples, length, width=6):
    """The first sample is padded on the left, and the second is all padding. All have holes and several documents."""
    keep = (torch.rand(samples, length) < 0.8).long()
    keep[0, : length // 3], keep[1:2] = 0, 0
    index = torch.arange(length)
    starts = torch.where(torch.rand(samples, length) < 3 / length, index, 0).cummax(1).values
    tensors = (torch.randn(samples, heads, length, width, dtype=torch.float64) for heads in (4, 2, 2))
    return *tensors, keep, index - starts


def keys(row):
    return row[:, None, None]


def queries(row):
    return row[:, None, :, None]


def documents(positions, step=1):
    groups = (torch.diff(positions, prepend=positions[:, :1] - 1, dim=-1) != step).cumsum(-1)
    return queries(groups) == keys(groups)


def by_positions(positions, step=1):
    return (keys(positions) <= queries(positions)) & documents(positions, step)


def square(i, number, dtype=torch.float64):
    return torch.full((i.shape[0], i.shape[0]), number, dtype=dtype, device=i.device)


def added(seen, number=-math.inf):
    return torch.zeros_like(seen, dtype=torch.float64).masked_fill(~seen, number)


LOWEST = torch.finfo(torch.float64).min
# Each with the least and the most that a key's position may exceed its query's, and what else hides keys.
PATTERNS = {
    "causal": (lambda i, j, keep, at: j <= i, (None, 0, "")),
    "tril": (lambda i, j, keep, at: square(i, 1).tril().bool(), (None, 0, "")),
    "not triu": (lambda i, j, keep, at: ~square(i, True, torch.bool).triu(1), (None, 0, "")),
    "infinities": (lambda i, j, keep, at: square(i, -math.inf).triu(1), (None, 0, "")),
    "lowest": (lambda i, j, keep, at: (1 - square(i, 1).tril()) * LOWEST, (None, 0, "")),
    "from plain positions": (lambda i, j, keep, at: by_positions((j + 2).expand_as(at)), (None, 0, "")),
    "everything": (lambda i, j, keep, at: (i >= 0) & keys(torch.ones_like(keep)).bool(), (None, None, "")),
    "strict": (lambda i, j, keep, at: j < i, (None, -1, "")),
    "future": (lambda i, j, keep, at: j >= i, (0, None, "")),
    "window": (lambda i, j, keep, at: (j <= i) & (j > i - 4), (-3, 0, "")),
    "long window": (lambda i, j, keep, at: ~((j > i) | (i - j >= 20)), (-19, 0, "")),
    "both sides": (lambda i, j, keep, at: (i - j).abs() <= 2, (-2, 2, "")),
    "padded": (lambda i, j, keep, at: keys(keep).bool(), (None, None, "padded")),
    "padded causal": (lambda i, j, keep, at: (j <= i) & keys(keep != 0), (None, 0, "padded")),
    "padded twice": (lambda i, j, keep, at: (j <= i) & ~(keys(keep == 0) | (j >= 9)), (None, 0, "padded")),
    "padded by sums": (lambda i, j, keep, at: added(j <= i) + added(keys(keep > 0)), (None, 0, "padded")),
    "packed": (lambda i, j, keep, at: by_positions(at), (None, 0, "packed")),
    "packed window": (lambda i, j, keep, at: by_positions(at) & (keys(at) > queries(at) - 3), (-2, 0, "packed")),
    "scattered": (lambda i, j, keep, at: (queries(at) == keys(at)) & keys(keep > 0), (None, None, "padded packed")),
    "chunks": (lambda i, j, keep, at: (j <= i) & (i // 4 == j // 4), (None, 0, "packed")),
}  # fmt: skip
# The first ones are causal at a length of 11.
DENSE = {
    "far keys return": lambda i, j, keep, at: (j <= i) | (j - i > 20),
    "late queries see nothing": lambda i, j, keep, at: (j <= i) & (i < 20),
    "positions wrap": lambda i, j, keep, at: j % 20 <= i % 20,
    "narrow positions": lambda i, j, keep, at: j.to(torch.int8) <= i.to(torch.int8),
    "a finite penalty": lambda i, j, keep, at: added(j <= i, -1e4),
    "lowest on every key": lambda i, j, keep, at: added((j <= i) & keys(keep > 0), LOWEST),
    "lowest on the diagonal": lambda i, j, keep, at: added(j < i, LOWEST),
    "given positions": lambda i, j, keep, at: keys(at) <= queries(at),
    "positions that stand still": lambda i, j, keep, at: by_positions(at // 3, 0),
    "another's documents": lambda i, j, keep, at: (keys(keep) <= queries(keep)) & documents(at),
    "flipped": lambda i, j, keep, at: (j <= i).flip(0),
    "from the end": lambda i, j, keep, at: (j <= i)[i, j - 1],
    "steeper": lambda i, j, keep, at: j + j <= i,
    "padded queries": lambda i, j, keep, at: (j <= i) & queries(keep > 0),
    "a bias": lambda i, j, keep, at: added(j <= i) + (j - i) / 8,
}


def run(graph, model, args, sizes=None):
    """The graph's outputs on one rank, with torch's autograd."""
    state = {**dict(model.named_parameters()), **dict(model.named_buffers())}
    known = dict(zip(graph.inputs, args, strict=True)) | {v: state[v.name] for v in graph.parameters + graph.buffers}
    for layer in graph.constants + graph.layers:
        placed = Placed(layer, (), Mesh(()), 1)
        function = (placed.at(sizes) if sizes else placed).function(0, graph.device)
        given = [v.data if v.data is not None else known[v.stored].to(v.dtype) for v in layer.operands]
        with torch.set_grad_enabled(layer.grad_enabled):
            known.update(zip(layer.results, function(given), strict=True))
    return [known[value] for value in graph.outputs]
