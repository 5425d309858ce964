"""Several live forwards, micro-batches and shapes all replay their graphs, from one pool."""

import copy
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from same_as_ddp import assert_same_gradients, batch, ddp_backward, loss_of, small_cnn, wrap
from torch import nn

import layerwise
from layerwise.runtime.cuda.graphs import Graphed
from layerwise.runtime.cuda.pieces import capture_in_pieces
from layerwise.runtime.cuda.pool import PoolSlot
from layerwise.runtime.cuda.tuning import StreamTuning
from layerwise.runtime.module.activations import Replayed, Stepped
from layerwise.runtime.module.autograd_call import ProgramCall

pytestmark = [
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"),
    pytest.mark.usefixtures("in_float64"),
]
SHAPE = (5, 3, 14, 10)


def only_replays():
    return mock.patch.object(Stepped, "forward", side_effect=AssertionError("a call ran without graphs"))


def counting(owner, name):
    return mock.patch.object(owner, name, autospec=True, side_effect=getattr(owner, name))


def forwards_and_micro_batches(options):
    torch.manual_seed(0)
    rank, ranks = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
    plain = small_cnn().cuda()
    model = wrap(copy.deepcopy(plain), batch(0, SHAPE, "cuda"), **options)

    def step(number):
        seeds = [[100 * number + 10 * call + replica for replica in range(ranks)] for call in range(5)]
        batches = [[batch(seed, SHAPE, "cuda") for seed in own] for own in seeds]
        for own in batches[:2]:
            with model.no_sync():
                loss_of(model(own[rank])).backward()
        sum(loss_of(model(own[rank])) for own in batches[2:]).backward()
        for own in batches:
            ddp_backward(plain, own)
        assert_same_gradients(model, plain)
        model.zero_grad()
        plain.zero_grad()

    for number in range(3):
        step(number)
    with only_replays(), counting(Graphed, "capture") as captures:
        step(3)
    assert not captures.called


@pytest.mark.parametrize("options", [{}, {"fuse": True, "streams": 4}], ids=str)
def test_live_forwards_and_micro_batches_replay(options):
    forwards_and_micro_batches(options)


@pytest.mark.parametrize("strategy", ["data", "sharded", "random:1"])
def test_they_do_on_several_ranks(ranks, strategy):
    ranks(2, cuda=True).run(forwards_and_micro_batches, {"strategy": strategy})


def test_growing_shapes_share_one_slot_and_leave_each_others_graphs_alone():
    layers = [nn.Conv2d(3, 32, 3), nn.ReLU(), nn.Conv2d(32, 32, 3), nn.ReLU(), nn.AdaptiveAvgPool2d(1)]
    plain, images = nn.Sequential(*layers).cuda(), [batch(0, (64, 3, n, n), "cuda") for n in (64, 96, 128, 160)]
    largest = wrap(copy.deepcopy(plain), images[-1], streams=1)
    loss_of(largest(images[-1])).backward()
    model = wrap(copy.deepcopy(plain), images[0], streams=1)
    for x in images * 20:
        loss_of(model(x)).backward()
    model.zero_grad()
    with only_replays(), counting(Graphed, "capture") as captures:
        for x in images:
            loss_of(model(x)).backward()
            ddp_backward(plain, [x])
    assert not captures.called
    assert_same_gradients(model, plain)
    assert model.measurements()["graph_bytes"] <= 1.25 * largest.measurements()["graph_bytes"]


def test_streams_are_tried_once_for_a_model():
    model = wrap(small_cnn().cuda(), batch(0, SHAPE, "cuda"))
    loss_of(model(batch(1, SHAPE, "cuda"))).backward()
    with counting(StreamTuning, "_try") as tries:
        for _ in range(20):
            loss_of(model(batch(1, (7, *SHAPE[1:]), "cuda"))).backward()
    assert not tries.called
    with only_replays():
        model(batch(1, (7, *SHAPE[1:]), "cuda"))


def in_pieces(options):
    """Rank 0 alone replays, and at another time than it captured."""
    torch.manual_seed(0)
    rank, ranks = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
    plain = small_cnn().cuda()
    model = wrap(copy.deepcopy(plain), batch(0, SHAPE, "cuda"), **options)
    loss_of(model(batch(0, SHAPE, "cuda"))).backward()
    model.zero_grad()
    (runner,), slot = model.programs(), PoolSlot()
    given = runner.given([batch(1, SHAPE, "cuda")])[1]
    captured = capture_in_pieces(runner.executor, given, runner.destinations, slot) if rank == 0 else None
    for number, sync in enumerate((False, True, True)):
        batches = [batch(10 * number + replica, SHAPE, "cuda") for replica in range(ranks)]
        executor = runner.executor
        first = Replayed(captured, slot, executor.seeds, sync) if captured else Stepped(runner, executor, ())
        call = ProgramCall(runner, *runner.given([batches[rank]]), first, executor.fused, ())
        call.begin(sync, sync or ranks == 1)
        loss_of(call.run()).backward()
        ddp_backward(plain, batches)
    assert_same_gradients(model, plain)


@pytest.mark.parametrize("fuse", [False, True])
def test_a_call_captured_in_pieces_gives_the_plain_result(fuse):
    in_pieces({"fuse": fuse})


@pytest.mark.parametrize("strategy", ["data", "sharded"])
def test_one_rank_may_replay_pieces_while_another_does_not(ranks, strategy):
    ranks(2, cuda=True).run(in_pieces, {"strategy": strategy})


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_narrow_gradients_add_up_exactly_in_their_buckets(dtype):
    layers = nn.Conv2d(264, 512, 3), nn.Flatten(), nn.Linear(512, 2051, bias=False)
    module = nn.Sequential(*layers).to("cuda", torch.float32, memory_format=torch.channels_last)
    batches = torch.randn(3, 16, 264, 3, 3, device="cuda", dtype=torch.float32).unbind()

    def gradients_after(some):
        model.zero_grad()
        for own in some:
            with torch.autocast("cuda", dtype):
                output = model(own)
            output.float().square().sum().backward()
        return [parameter.grad.clone() for parameter in model.parameters()]

    with torch.backends.cudnn.flags(enabled=True, deterministic=True):
        with torch.autocast("cuda", dtype):
            model = layerwise.parallelize(module, batches[:1], cluster="h100:1")
        alone, together = [gradients_after([own]) for own in batches], gradients_after(batches)
    torch.testing.assert_close(together, list(map(sum, zip(*alone, strict=True))), rtol=0, atol=0)
