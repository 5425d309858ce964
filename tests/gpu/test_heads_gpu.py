"""A chunked head on a GPU is as close to float64 as the plain model is, fused and from CUDA graphs."""

import copy
import warnings

import pytest
import torch
import torch.nn.functional as F
from same_as_ddp import Lambda
from torch import nn

import layerwise

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
CLASSES, HIDDEN, ROWS = 50_257, 64, 3000  # two chunks in 16 bits, of unequal length


def mean(m, x, y):
    return (F.cross_entropy(m.head(x).to(m.weights.dtype), y),)


def capped_rows(m, x, y):
    scores = (x @ m.head.weight.T + m.head.bias).div(5).tanh() * 5
    return (F.cross_entropy(scores, y, m.weights, reduction="none", label_smoothing=0.1),)


def few_rows(m, x, y):
    return mean(m, x[:50], y[:50])


def with_logits(m, x, y):
    return F.cross_entropy(logits := m.head(x), y, label_smoothing=0.1), logits


def results(model, x, y, dtype):
    x = x.clone().requires_grad_()
    model.zero_grad()
    with torch.autocast("cuda", dtype, enabled=dtype is not None):
        loss, *logits = model(x, y)
    (1000 * (loss.mean() + sum(own[:, :9].float().square().mean() for own in logits))).backward()
    found = loss, *(own[::7] for own in logits), x.grad, *(p.grad for p in model.parameters())
    return [tensor.detach().double().clone() for tensor in found]


@pytest.mark.parametrize(
    ("forward", "dtype"),
    [
        (mean, torch.bfloat16),
        (mean, None),
        (few_rows, torch.bfloat16),
        (capped_rows, torch.float16),
        (with_logits, torch.bfloat16),
    ],
)
def test_as_exact_as_the_plain_model(forward, dtype):
    torch.manual_seed(0)
    plain = Lambda(forward, head=nn.Linear(HIDDEN, CLASSES))
    plain.register_buffer("weights", torch.rand(CLASSES) + 0.5)
    plain, x, y = plain.cuda(), 4 * torch.randn(ROWS, HIDDEN).cuda(), torch.randint(CLASSES, (ROWS,)).cuda()
    y[::5] = -100
    exact, rounded = results(copy.deepcopy(plain).double(), x.double(), y, None), results(plain, x, y, dtype)
    with warnings.catch_warnings():
        warnings.simplefilter("error", layerwise.FallbackWarning)
        with torch.autocast("cuda", dtype, enabled=dtype is not None):
            model = layerwise.parallelize(plain, (x.clone().requires_grad_(), y), cluster="h100:1")
        assert "head_loss" in [layer["op"] for layer in model.plan.layers]
        # A float32 bias's gradient is summed in 16 bits, as it is inside a linear layer.
        floor = torch.finfo(dtype).eps / 2 if dtype else 1e-5
        for _ in range(2):
            for got, theirs, want in zip(results(model, x, y, dtype), rounded, exact, strict=True):
                assert (got - want).norm() <= 3 * (theirs - want).norm() + floor * want.norm()
    assert model.measurements()
