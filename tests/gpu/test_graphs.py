"""CUDA graphs, streams, fusion and offloading, on one GPU and on NCCL ranks that share it."""

import copy
import itertools
import random
import warnings

import pytest
import torch
from same_as_ddp import (
    Lambda,
    assert_close,
    assert_same_gradients,
    batch,
    ddp_backward,
    loss_of,
    small_cnn,
    train_both,
    wrap,
)
from torch import nn

import layerwise
from layerwise.runtime.cuda.arenas import Launcher

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
SHAPE = (5, 3, 14, 10)


@pytest.fixture(autouse=True)
def exact(in_float64):
    with warnings.catch_warnings():
        warnings.simplefilter("error", layerwise.FallbackWarning)
        yield


def x(seed):
    return batch(seed, SHAPE, "cuda")


def pair(**options):
    plain = small_cnn().cuda()
    return wrap(copy.deepcopy(plain), x(0), **options), plain


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"streams": 1},
        {"streams": 4, "fragments": 2},
        {"fuse": True},
        {"fuse": True, "memory_policy": "recompute_all"},
    ],
    ids=str,
)
def test_graphs_give_the_plain_result(options):
    assert train_both(small_cnn().cuda(), **options).measurements()["kernels"]


def test_a_fused_loss_gives_the_plain_result():
    def loss(m, x):
        return nn.functional.cross_entropy(m.net(x), torch.arange(len(x), device=x.device), ignore_index=2)

    train_both(Lambda(loss, net=small_cnn()).cuda(), fuse=True)


@pytest.mark.parametrize("fuse", [False, True])
def test_offloaded_tensors_come_back(fuse):
    model = train_both(small_cnn().cuda(), (256, 3, 14, 10), memory_policy="offload_all", fuse=fuse)
    assert "offload" in model.plan.saved.values()
    assert any(name == "prefetch" for name, _ in model.measurements()["kernels"])


@pytest.mark.parametrize("fuse", [False, True])
def test_random_delays_leave_the_one_stream_result(monkeypatch, fuse):
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)
    delays, plain = random.Random(0), small_cnn().cuda()
    monkeypatch.setattr(Launcher, "before_kernel", lambda _: torch.cuda._sleep(delays.choice([0, 0, 10**4, 3 * 10**5])))
    finals = []
    for streams in (1, 8):
        model = wrap(copy.deepcopy(plain), x(0), streams=streams, fragments=2, fuse=fuse)
        optimizer = torch.optim.SGD(model.parameters(), 1e-3, 0.9)
        for step in range(200):
            if step % 20 == 0:  # captures again, with other delays
                model.release_graphs()
            loss_of(model(x(step))).backward()
            optimizer.step()
            optimizer.zero_grad()
        finals.append(model.state_dict())
    torch.testing.assert_close(*finals, rtol=0, atol=0)


def test_a_capture_that_the_gpu_comes_to_late_leaves_the_first_replays_draws_alone(monkeypatch):
    begin = torch.cuda.CUDAGraph.capture_begin

    def late(graph, *args, **kwargs):
        torch.cuda._sleep(5 * 10**8)
        begin(graph, *args, **kwargs)
        torch.cuda._sleep(2 * 10**9)  # in the graph, before its draws

    plain = nn.Sequential(nn.Linear(10, 64), nn.Dropout()).cuda()
    model, outputs = wrap(copy.deepcopy(plain), x(0), streams=1), []
    torch.cuda._sleep(1)
    model(x(0)).sum().backward()  # loading a kernel would wait for the GPU
    model.release_graphs()
    monkeypatch.setattr(torch.cuda.CUDAGraph, "capture_begin", late)
    for each in (model, plain):
        given = x(1)
        torch.manual_seed(1)
        torch.rand(8, device="cuda")  # the reset is to the seed's start
        outputs.append(each(given))
    assert_close(*outputs, "output")


@pytest.mark.parametrize("streams", [1, 4])
def test_large_buffers_lie_where_they_were_planned(streams):
    module = nn.Sequential(small_cnn(), nn.Linear(5, 700), nn.ReLU(), nn.Linear(700, 700)).cuda()
    model = train_both(module, (2048, 3, 14, 10), streams=streams)
    assert model.measurements()["placed"]
    loss_of(model(batch(1, (2048, 3, 14, 10), "cuda").requires_grad_())).backward()
    held, before = module[3].weight.grad, module[3].weight.grad.clone()
    model.zero_grad()
    loss_of(model(batch(2, (2048, 3, 14, 10), "cuda").requires_grad_())).backward()
    assert torch.equal(held, before)


def test_an_error_while_streams_are_forked_comes_through_and_the_next_call_works(monkeypatch):
    model, plain = pair(streams=4)
    launches = itertools.count()

    def fail(_):
        if next(launches) == 5:
            raise ValueError("from a kernel")

    with monkeypatch.context() as patch, pytest.raises(ValueError, match="from a kernel"):
        patch.setattr(Launcher, "before_kernel", fail)
        model(x(1))
    loss_of(model(x(1))).backward()
    ddp_backward(plain, [x(1)])
    assert_same_gradients(model, plain)


def test_gradients_that_someone_holds_survive_later_calls():
    model, plain = pair()
    loss_of(model(x(1))).backward()
    ddp_backward(plain, [x(1)])
    held = [p.grad.view(-1)[:3] for p in model.parameters()]
    model.zero_grad()
    for seed in (2, 3):
        loss_of(model(x(seed))).backward()
    for got, parameter in zip(held, plain.parameters(), strict=True):
        assert_close(got, parameter.grad.view(-1)[:3], "a held gradient")
    plain.zero_grad()
    for seed in (2, 3):
        ddp_backward(plain, [x(seed)])
    assert_same_gradients(model, plain)


def test_a_second_live_call_and_a_dropped_one_leave_the_first_intact():
    model, plain = pair()
    model(x(3))
    first, second = model(x(1)), model(x(2))
    (loss_of(first) + loss_of(second)).backward()
    for seed in (1, 2):
        ddp_backward(plain, [x(seed)])
    assert_same_gradients(model, plain)


def test_graphs_follow_parameters_to_new_memory():
    model, plain = pair()
    loss_of(model(x(1))).backward()
    model.zero_grad()
    for parameter in (*model.parameters(), *plain.parameters()):
        parameter.data = parameter.data * 0.5
    loss_of(model(x(2))).backward()
    ddp_backward(plain, [x(2)])
    assert_same_gradients(model, plain)


def test_evaluation_gets_graphs_once_it_is_frequent():
    model, plain = (each.eval() for each in pair())
    with torch.inference_mode():
        for seed in range(20):
            assert_close(model(x(seed)), plain(x(seed)), "output")
    assert model.measurements()["kernels"]


def test_an_operator_that_waits_for_the_gpu_runs_without_graphs():
    plain = Lambda(lambda m, x: torch.linalg.inv(m.a(x) + 9 * torch.eye(4, device="cuda")), a=nn.Linear(4, 4)).cuda()
    model, inputs = wrap(copy.deepcopy(plain), batch(0, (4, 4), "cuda")), batch(1, (4, 4), "cuda")
    with pytest.warns(layerwise.FallbackWarning, match="without CUDA graphs"):
        loss_of(model(inputs)).backward()
    ddp_backward(plain, [inputs])
    assert_same_gradients(model, plain)


def test_memory_is_flat_over_2000_steps():
    model, _ = pair()
    optimizer, inputs, seen = torch.optim.AdamW(model.parameters(), 1e-4), x(1), []
    for step in range(2000):
        loss_of(model(inputs)).backward()
        optimizer.step()
        optimizer.zero_grad()
        if step in (10, 1999):
            seen.append((torch.cuda.memory_allocated(), torch.cuda.memory_reserved()))
    assert seen[1][0] <= seen[0][0]
    assert seen[1][1] <= seen[0][1]


def on_nccl(options):
    torch.manual_seed(0)
    return bool(train_both(small_cnn().cuda(), **options).measurements()["kernels"])


@pytest.mark.parametrize(
    "options",
    [
        {"strategy": "data"},
        {"strategy": "random:1", "streams": 4, "fragments": 2},
        {"strategy": "owt", "fuse": True},
        {"strategy": "sharded", "memory_policy": "recompute_all"},
        {"strategy": "random:2", "shape": (256, 3, 14, 10), "memory_policy": "offload_all"},
    ],
    ids=str,
)
def test_collectives_run_inside_the_graphs(ranks, options):
    assert all(ranks(2, cuda=True).run(on_nccl, options))
