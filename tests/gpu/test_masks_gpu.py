"""Attention under each pattern equals the plain model's on a GPU: unfused, fused and replayed from CUDA graphs."""

import copy
import warnings

import pytest
import torch
from masked import PATTERNS, Attends, example, run
from same_as_ddp import Lambda, assert_close, assert_same_gradients
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

import layerwise
from layerwise.graph.capture import capture
from layerwise.graph.kernels.attention import attend, runs_tiles

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
CUDA = torch.device("cuda", 0)
MASKS = {name: make for name, (make, _) in PATTERNS.items()}
ROUNDING = {torch.bfloat16: 8e-3, torch.float16: 1e-3, torch.float32: 1e-5}


@pytest.fixture(autouse=True)
def strict():
    torch.manual_seed(0)
    with warnings.catch_warnings(action="error", category=layerwise.FallbackWarning):
        yield


def on_gpu(length, width, dtype):
    return [x.to(CUDA, dtype) if x.is_floating_point() else x.to(CUDA) for x in example(3, length, width)]


def with_gradients(function, args, seed):
    args = [x.detach().requires_grad_(x.is_floating_point()) for x in args]
    output = function(*args)
    return output, *torch.autograd.grad(output, args[:3], seed.to(output.dtype))


@pytest.mark.parametrize(
    ("name", "length", "width", "dtype"),
    [
        ("causal", 200, 64, torch.bfloat16),
        ("padded causal", 333, 64, torch.bfloat16),
        ("padded causal", 2, 64, torch.bfloat16),
        ("padded causal", 77, 64, torch.float32),
        ("padded", 1100, 40, torch.float16),
        ("strict", 129, 16, torch.bfloat16),
        ("both sides", 150, 128, torch.bfloat16),
        ("packed", 1500, 64, torch.bfloat16),
        ("packed window", 64, 256, torch.bfloat16),
        ("scattered", 130, 80, torch.float16),
    ],
)
def test_every_row_equals_the_plain_models(name, length, width, dtype):
    model, args = Attends(MASKS[name]), on_gpu(length, width, dtype)
    graph, seed = capture(model, args, {}, CUDA), torch.randn_like(args[0])
    ours = with_gradients(lambda *given: run(graph, model, given)[0], args, seed)
    theirs = with_gradients(model, [x.double() if x.is_floating_point() else x for x in args], seed)
    for what, got, want in zip(("output", "to queries", "to keys", "to values"), ours, theirs, strict=True):
        assert_close(got, want, what, ROUNDING[dtype])
        assert (got - want).abs().max() <= 4 * ROUNDING[dtype] * want.abs().max(), what
    assert not ours[0][theirs[0] == 0].any()  # queries that see no key


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("causal", {"fuse": True}),
        ("padded causal", {"fuse": True}),
        ("packed", {"fuse": False, "memory_policy": "recompute_all"}),
    ],
)
def test_graphs_follow_each_calls_own_mask(name, options):
    def forward(m, query, key, value, keep, positions):
        return m.attention(m.turn(query), m.turn(key), m.turn(value), keep, positions)

    plain = Lambda(forward, turn=nn.Linear(64, 64), attention=Attends(MASKS[name])).cuda()
    with torch.autocast("cuda", torch.bfloat16):
        model = layerwise.parallelize(copy.deepcopy(plain), on_gpu(150, 64, torch.float32), cluster="h100:1", **options)
    for _ in range(4):
        args = on_gpu(150, 64, torch.float32)
        with torch.autocast("cuda", torch.bfloat16):
            ours = model(*args)
        with sdpa_kernel(SDPBackend.MATH):
            theirs = plain(*args)
        for output in (ours, theirs):
            (output * args[0]).sum().backward()
        assert_close(ours, theirs, "output", 2e-2)
        assert_same_gradients(model, plain, 2e-2)
    kernels = [name for name, _ in model.measurements()["kernels"]]
    assert any("tiled_attention" in kernel for kernel in kernels) == (name != "causal" and runs_tiles(CUDA))


def dropped(query, key, value, keep, p=0.25):
    torch.manual_seed(1)
    return attend(query, key, value, p, None, keep, None, None, None, None)


def test_dropout_draws_each_score_alone_and_backward_sees_the_same():
    """With the identity for values, the output shows the weights that were left."""
    query, seed = torch.randn(2, 32, 4, 200, 64, device=CUDA).half()
    key, value = torch.randn(2, 32, 2, 64, 64, device=CUDA).half()
    keep = torch.ones(32, 64, dtype=torch.int32, device=CUDA)
    left = dropped(query * 0, key, torch.eye(64, device=CUDA).half().expand_as(key), keep) != 0
    centred = (left.double() - 0.75) / (0.75 * 0.25) ** 0.5
    bound = 5 / left.numel() ** 0.5
    assert centred.mean().abs() < bound
    for dim, shift in ((0, 1), (1, 1), (2, 1), (3, 1), (3, 2), (3, 13)):
        assert (centred * centred.roll(shift, dim)).mean().abs() < bound
    assert float(centred.sum(-1).var()) == pytest.approx(64, rel=0.05)

    def plain(query, key, value):
        weights = (query @ key.repeat_interleave(2, 1).mT / 8).softmax(-1) * left / 0.75
        return weights @ value.repeat_interleave(2, 1)

    ours = with_gradients(lambda *given: dropped(*given, keep), (query, key, value), seed)
    for got, want in zip(
        ours, with_gradients(plain, (query.double(), key.double(), value.double()), seed), strict=True
    ):
        assert_close(got, want, "under dropout", 1e-3)


def test_each_replay_draws_anew():
    def forward(m, query, key, value, keep, positions):
        return m.attention(m.turn(query), key, value, keep, positions)

    attention = Attends(MASKS["padded"], dropout=0.5)
    plain, args = Lambda(forward, turn=nn.Linear(64, 64), attention=attention), on_gpu(20, 64, torch.bfloat16)
    model, outputs = layerwise.parallelize(plain.to(CUDA, torch.bfloat16), args, cluster="h100:1", fuse=True), []
    for seed in (0, 1, *range(200)):
        torch.manual_seed(seed)
        (output := model(*args)).sum().backward()
        outputs.append(output.detach().float())
    assert torch.equal(outputs[1], outputs[3]) and not torch.equal(outputs[2], outputs[3])
    with sdpa_kernel(SDPBackend.MATH):
        mean = Attends(attention.make)(plain.turn(args[0]), *args[1:])
    assert_close(torch.stack(outputs[2:]).mean(0), mean, "the mean over draws", 0.1)
