"""Capture evaluates a repeated call once. The graph must be the one that evaluating every call gives."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from layerwise import _torch
from layerwise.graph.capture import capture
from layerwise.graph.capture.fingerprint import fingerprint


def views(x):
    y = x * 2
    for _ in range(3):  # a write shows which results share memory, and where
        for part in (*y.unbind(1), y.reshape(-1), y.t().reshape(-1), y.contiguous(), y.t().contiguous(), y[1:], y[:3]):
            part.add_(1)
    return y


def scalars(x):
    counts = x.long()
    return [counts * factor for _ in range(2) for factor in (1, 1.0, True)] + [x * torch.tensor(n) for n in (2, 3)]


def precisions(x):
    results = []
    for enabled in (True, False) * 2:
        with torch.autocast("cpu", torch.bfloat16, enabled):
            results += [F.linear(x, x), torch.einsum("ab,bc", x, x), torch.linalg.multi_dot([x, x])]
    return results


def strides(x):
    return [(y + 1).max(0) for _ in range(2) for y in (x, x.t(), x[:1].expand(4, 4))]


@pytest.mark.parametrize("forward", [views, scalars, precisions, strides])
def test_remembered_results_give_the_same_graph(forward, monkeypatch):
    def captured():
        graph = capture(model, (torch.ones(4, 4),), {}, torch.device("cpu"))
        return fingerprint(graph), [(v.shape, v.dtype, v.order) for layer in graph.layers for v in layer.results]

    model = nn.Module()
    model.forward = forward
    remembered = captured()
    monkeypatch.setattr(_torch.FakeResults, "of", lambda self, op, arguments, run: run())
    assert remembered == captured()
