"""Sizes that differ by step and by rank keep the plan, and equal DDP."""

import pytest
import torch
from beside_ddp import beside_ddp, mine, stepped
from compilers import fusing_with
from same_as_ddp import Lambda, assert_close, loss_of, rank, wrap
from torch import nn

import layerwise

PLANS = ["data", "sharded", "random:1"]


def sequences():
    def forward(m, x):
        x = m.first(x) * torch.arange(x.shape[1])[:, None].cos()
        return m.last(m.norm(x.mT).mT.tanh()), x.sin()

    return Lambda(forward, first=nn.Linear(4, 6), norm=nn.BatchNorm1d(6), last=nn.Linear(6, 4))


EXAMPLE = ((torch.zeros(3, 5, 4, dtype=torch.float64),),)


def training(lengths):
    def loop(model):
        outputs = []
        for step, own in enumerate(lengths):
            outputs.append(model(mine(step, (3, own[rank()], 4))))
            loss_of(outputs[-1]).backward()
            stepped(model)
        return outputs

    return loop


def lengths_differ(strategy):
    """Rank 0 keeps its first program while rank 1 captures, and later the other way round."""
    lengths = [(5, 5), (5, 7), (5, 9), (5, 4), (8, 4), (1, 6), (6, 5), (7, 7), (5, 5)]
    model = beside_ddp(training(lengths), sequences, EXAMPLE, strategy=strategy)
    return sum(program.is_sized for program in model.programs())


def lengths_change_alike(strategy):
    model = beside_ddp(training([(n, n) for n in (5, 4, 6, 7, 8, 5)]), sequences, EXAMPLE, strategy=strategy)
    return sorted((program.at_home, program.calls) for program in model.programs())


@pytest.mark.parametrize("strategy", PLANS)
def test_each_rank_has_lengths_of_its_own(ranks, strategy):
    assert ranks(2).run(lengths_differ, strategy) == [1, 1]


def test_a_plan_that_cuts_activations_stays_at_home_once_sizes_keep_changing(ranks):
    assert ranks(2).run(lengths_change_alike, "model") == [[(False, 1), (False, 2), (True, 3)]] * 2


def one_rank_is_fused():
    """Rank 0 is compiled for the first output alone, and the second gets a gradient after all."""

    def make():
        torch.manual_seed(0)
        return Lambda(lambda m, x: {"loss": (y := m.net(x)).square().mean(), "more": y}, net=nn.Linear(4, 4))

    ddp, x = nn.parallel.DistributedDataParallel(make()), mine(0, (3 + rank(), 4))
    with fusing_with("traced"):
        model = wrap(make(), mine(0, (3, 4)), strategy="sharded", fuse=True)
        for each in (ddp, model):
            sum(map(torch.sum, each(x).values())).backward()
        assert model.programs()[0].executor.fused == (rank() == 0)
        model(mine(1, (3, 4)))
    assert_close(model.module.net.weight.grad, ddp.module.net.weight.grad, "gradient")


def test_a_rank_that_runs_its_forward_again_takes_the_others_along(ranks):
    ranks(2).run(one_rank_is_fused)


def one_rank_is_too_large():
    module = nn.Sequential(nn.Linear(4, 64), nn.Tanh(), nn.Linear(64, 4))
    model = wrap(module, mine(0, (8, 4)), strategy="sharded", memory="2MiB")
    with pytest.raises(layerwise.LayerwiseError, match="This call needs more than"):
        model(mine(0, (100_000 if rank() else 8, 4)))
    model(mine(0, (9 + rank(), 4))).sum().backward()


def test_a_call_that_is_too_large_for_one_rank_is_refused_on_all(ranks):
    ranks(2).run(one_rank_is_too_large)


def parts_take_any_length(strategy):
    def make():
        def forward(m, x):
            y = m.net(x)[0]
            return y if y.sum() > 0 else -y

        return Lambda(forward, net=sequences())

    lengths = [(5, 5), (6, 7), (9, 4), (8, 8)]
    model = beside_ddp(training(lengths), make, EXAMPLE, strategy=strategy)
    return sorted(program.calls for program in model.programs())


@pytest.mark.parametrize("strategy", PLANS[:2])
def test_a_part_takes_any_length(ranks, strategy):
    assert ranks(2).run(parts_take_any_length, strategy) == [[1, 3]] * 2


def with_statistics_of_all_ranks():
    torch.manual_seed(0)
    module = nn.Sequential(nn.Linear(4, 4), nn.SyncBatchNorm(4))
    plain = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))
    plain.load_state_dict(module.state_dict())
    model = wrap(module, mine(0, (3, 4)), strategy="data")
    for counts in ((3, 3), (4, 6), (7, 2)):
        batches = torch.randn(sum(counts), 4, generator=torch.Generator().manual_seed(1))
        assert_close(model(batches.split(counts)[rank()]), plain(batches).split(counts)[rank()], "output")
    assert_close(module[1].running_var, plain[1].running_var, "variance")


def test_sync_batch_norm_weighs_each_rank_by_its_size(ranks):
    ranks(2).run(with_statistics_of_all_ranks)
