"""`join` and communication hooks, beside DDP itself."""

import pytest
import torch
from beside_ddp import mine, network, stepped
from same_as_ddp import assert_close, loss_of, rank, wrap
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.distributed.algorithms.join import Join

import layerwise


def steps(model, numbers):
    for number in numbers:
        loss_of(model(mine(number))).backward()
        stepped(model)


def uneven(model):
    steps(model, range(2))
    with model.join(divide_by_initial_world_size=False):
        steps(model, range(2, 3 + 2 * rank()))
    steps(model, range(5, 7))


def none_on_one_rank(model):
    with Join([model]):
        steps(model, range(2 * rank()))
    with model.join(enable=False):
        steps(model, range(2))


def stopped_early(model):
    with pytest.raises(RuntimeError, match="exhausted"), model.join(throw_on_early_termination=True):
        steps(model, range(1 + rank()))


def compressed(model, hook="bf16_compress_hook"):
    model.register_comm_hook(None, getattr(default_hooks, hook))
    with model.no_sync():
        loss_of(model(mine(9))).backward()
    steps(model, range(2))


def compressed_and_uneven(model):
    compressed(model, "fp16_compress_hook")
    with model.join():
        steps(model, range(1 + rank()))


def compare(loop, deferred):
    torch.manual_seed(rank())
    loop(ddp := nn.parallel.DistributedDataParallel(network()))
    torch.manual_seed(rank())
    plain = network()
    model = layerwise.DistributedDataParallel(plain, cluster="cpu:2", strategy="data") if deferred else None
    model = model or wrap(plain, mine(0), strategy="data")
    with pytest.warns(layerwise.FallbackWarning, match="torch's DDP runs the model"):
        loop(model)
    for (name, got), want in zip(model.named_parameters(), ddp.parameters(), strict=True):
        assert_close(got, want, name)
    assert bool(model.programs()) == (loop in (uneven, none_on_one_rank))


@pytest.mark.parametrize("deferred", [False, True])
@pytest.mark.parametrize("loop", [uneven, none_on_one_rank, stopped_early, compressed, compressed_and_uneven])
def test_the_weights_end_as_under_ddp(ranks, loop, deferred):
    ranks(2).run(compare, loop, deferred)


def refusals():
    planned = wrap(network(), mine(0), strategy="sharded")
    waiting = layerwise.parallelize(network(), cluster="cpu:2", strategy="sharded")
    for model, cause in ((planned, "the plan cuts parameters"), (waiting, "`strategy` is set")):
        with pytest.raises(layerwise.LayerwiseError, match=f"hook needs plain data parallelism, but {cause}"):
            compressed(model)
        with pytest.raises(layerwise.LayerwiseError, match=f"`join` needs plain data parallelism, but {cause}"):
            uneven(model) if model is planned else stopped_early(model)
        steps(model, range(1))


def test_a_plan_that_cuts_refuses_both(ranks):
    ranks(2).run(refusals)
