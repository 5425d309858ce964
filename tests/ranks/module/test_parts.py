"""A model that runs as parts and eager code equals DDP, in whatever order its ranks call them."""

import copy
import functools
import pickle
import random
import warnings
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
from beside_ddp import ANY, beside_ddp, mine, stepped
from same_as_ddp import Lambda, assert_close, assert_same_gradients, batch, ddp_backward, loss_of, rank, ranks, wrap
from thinning import in_turn, soak
from torch import nn
from torch.utils.checkpoint import checkpoint

import layerwise
from layerwise import LayerwiseError
from layerwise.runtime.eager import reduction
from layerwise.runtime.module.activations import Stepped

PLANS = {"sharded": {"strategy": "sharded"}, "data": {"strategy": "data"}, "random": {"strategy": "random:1"}}
SHAPE = (6, 8)
device = torch.get_default_device


def block(width=8, hidden=12, middle=nn.Tanh):
    return nn.Sequential(nn.Linear(width, hidden), middle(), nn.Linear(hidden, width))


def stack(forward, middle=nn.Tanh, **others):
    blocks = nn.ModuleList(block(middle=middle) for _ in range(3))
    return Lambda(forward, blocks=blocks, norm=nn.LayerNorm(8), gain=nn.Parameter(torch.rand(8)), **others)


def reading_a_value(m, x):
    for each in m.blocks:
        x = x + each(x) / max(x.abs().max().item(), 1)
    return m.norm(x) * m.gain


def train(model, steps=3):
    outputs = []
    for step in range(steps):
        stepped(model)
        x = mine(step, SHAPE).requires_grad_()
        loss_of(output := model(x)).backward()
        outputs += [output, x.grad]
    return outputs


def compare(loop, make, warns=None, **plan):
    return beside_ddp(loop, make, ((mine(0, SHAPE).requires_grad_(),),), warns, unused=True, **plan)


def calls_of(model):
    return sum(runner.calls for runner in model.programs())


def parts_serve_the_blocks(**plan):
    def loop(model):
        with model.no_sync():
            loss_of(model(mine(7, SHAPE).requires_grad_())).backward()
        loss_of(model(mine(8, SHAPE).requires_grad_())).backward()
        return train(model)

    model = compare(loop, lambda: stack(reading_a_value, functools.partial(nn.BatchNorm1d, 12)), **plan)
    assert [part["module"] for part in model.plan.parts] == ["blocks.0", "blocks.1", "blocks.2"]
    assert model.plan.eager_share == 0 and calls_of(model) == 15


def layers_drop_on_each_rank(**plan):
    def forward(m, x):
        for each in m.blocks:
            x = x if m.coin.random() < 0.4 else each(x)
        return m.norm(x) * m.gain

    model = compare(functools.partial(train, steps=6), lambda: stack(forward, coin=random.Random(rank())), ANY, **plan)
    assert calls_of(model)


def a_rank_that_skips_a_part_helps_with_it(reentrant):
    def forward(m, x, skipped):
        for index, each in enumerate(m.blocks):
            if index not in skipped:
                x = each(x) if reentrant is None else checkpoint(each, x, use_reentrant=reentrant)
        return x * float(x[0, 0])

    def skipped(step, rank):
        return () if step == 0 else ((step + rank) % 3, 2 * rank + 1)

    torch.manual_seed(0)
    plain, calls = stack(forward), 0
    with warnings.catch_warnings(action="error", category=layerwise.FallbackWarning):
        example = mine(0, SHAPE).requires_grad_(), ()
        model = layerwise.parallelize(copy.deepcopy(plain), example, cluster=f"cpu:{ranks()}", strategy="sharded")
        for step in range(5):
            model.require_backward_grad_sync = step != 2
            loss_of(model(mine(step, SHAPE).requires_grad_(), skipped(step, rank()))).backward()
            calls += len({0, 1, 2}.difference(skipped(step, rank())))
            for r in range(ranks()):
                (loss_of(plain(batch(100 * step + r, SHAPE).requires_grad_(), skipped(step, r))) / ranks()).backward()
            if step != 2:
                assert_same_gradients(model, plain)
                for each in (model, plain):
                    each.zero_grad()
    assert calls_of(model) == calls * (1 if reentrant is None else 2)


@pytest.mark.parametrize(("size", "reentrant"), [(2, None), (2, False), (2, True), soak(3, None), soak(4, False)])
def test_a_rank_that_skips_a_part_helps_with_it(ranks, size, reentrant):
    ranks(size).run(a_rank_that_skips_a_part_helps_with_it, reentrant)


def helps_with_a_part_that_was_replayed():
    with mock.patch.object(Stepped, "is_collective", True):  # as a CUDA graph with collectives is
        ranks_read_different_outputs(strategy="sharded")
        a_rank_that_skips_a_part_helps_with_it(None)


def test_a_rank_helps_with_a_part_that_was_replayed(ranks):
    ranks(2).run(helps_with_a_part_that_was_replayed)


def a_tied_block_runs_a_varying_number_of_times(**plan):
    def forward(m, x):
        for _ in range(1 + int(x[0, 0] > 0) + rank()):
            x = m.blocks[0](x)
        return x @ m.blocks[0][0].weight.t() if rank() else m.blocks[1](x)

    compare(train, lambda: stack(forward), ANY, **plan)


def ranks_call_in_opposite_orders_around_a_collective(**plan):
    def forward(m, x):
        for each in m.blocks[:: 1 if rank() else -1][: 2 + rank() % 2]:
            x = each(x)
        dist.all_reduce(total := x.detach().sum())
        return m.blocks[0](x) * total

    compare(train, lambda: stack(forward), ANY, **plan)


def ranks_read_different_outputs(**plan):
    def forward(m, x):
        y = m.blocks[0](x) * float(x[0, 0])
        return m.blocks[1](y), m.blocks[2](y)

    def make():
        return stack(forward)

    model, plain = wrap(make(), mine(0, SHAPE), **plan), make()
    plain.load_state_dict(state_of(model))
    loop_once = lambda m, r: loss_of(m(batch(r, SHAPE, device()))[r % 2])  # noqa: E731
    loop_once(model, rank()).backward()
    (sum(loop_once(plain, r) for r in range(ranks())) / ranks()).backward()
    assert_same_gradients(model, plain)


def state_of(model):
    with layerwise.gathered(model) as plain:
        return copy.deepcopy(plain.state_dict())


def gradients_are_differentiated_again(**plan):
    def loop(model):
        for step in range(2):
            stepped(model)
            output = model(x := mine(step, SHAPE).requires_grad_())
            (slope,) = torch.autograd.grad(loss_of(output), x, create_graph=True)
            (loss_of(output) + slope.square().sum()).backward()

    def forces(m, x):
        (slope,) = torch.autograd.grad(m.blocks[0](x).square().sum(), x, create_graph=True)
        return m.blocks[1](slope)

    compare(loop, lambda: stack(reading_a_value), "differentiated again", **plan)
    compare(train, lambda: stack(forces), ANY, **plan)


def two_backwards_and_a_parameters_gradient(**plan):
    def loop(model):
        output, weight = model(mine(0, SHAPE).requires_grad_()), model.module.blocks[1][0].weight
        found = torch.autograd.grad(loss_of(output), [weight, model.module.gain], retain_graph=True)
        with model.no_sync():
            output = model(mine(1, SHAPE).requires_grad_())
            output.sum().backward(retain_graph=True)
            loss_of(output).backward()
        loss_of(model(mine(2, SHAPE).requires_grad_())).backward()
        return found

    compare(loop, lambda: stack(reading_a_value), **plan)


def hooks_come_and_go(**plan):
    def loop(model):
        seen, blocks = train(model, 1), model.module.blocks
        with (
            blocks[0].register_forward_pre_hook(lambda _, args: seen.append(args[0].detach())),
            blocks[1][2].register_forward_hook(lambda m, args, output: seen.append(output.detach() + m.bias.detach())),
            blocks[2].register_full_backward_hook(lambda _, inputs, outputs: seen.extend([*inputs, *outputs])),
            model.module.register_forward_hook(lambda _, args, output: seen.append(output.detach())),
        ):
            train(model, 2)
        assert all(type(tensor) is torch.Tensor for tensor in seen)
        return seen, train(model, 1)

    compare(loop, lambda: stack(lambda m, x: m.blocks[2](m.blocks[1](m.blocks[0](x)))), **plan)
    compare(loop, lambda: stack(reading_a_value), **plan)


def parts_under_checkpoint(**plan):
    def forward(m, x, reentrant):
        def two(x):
            return m.blocks[2](m.norm(m.blocks[1](x)) * float(x[0, 0]))

        skips = m.coin.random() < 0.5
        x = x if skips else checkpoint(m.blocks[0], x, use_reentrant=reentrant)
        return checkpoint(two, x, use_reentrant=reentrant)

    for reentrant in (False, True):

        def make(reentrant=reentrant):
            norm = functools.partial(nn.BatchNorm1d, 12)
            return stack(functools.partial(forward, reentrant=reentrant), norm, coin=random.Random(rank()))

        def loop(model):
            for step in range(3):  # DDP cannot look for unused parameters behind a reentrant `checkpoint`
                loss_of(model(mine(step, SHAPE).requires_grad_())).backward()

        with warnings.catch_warnings(action="ignore", category=layerwise.FallbackWarning):
            torch.manual_seed(0)
            loop(model := wrap(make(), mine(0, SHAPE).requires_grad_(), **plan))
        torch.manual_seed(0)
        loop(plain := make())
        for parameter in plain.parameters():
            if parameter.grad is not None or parameter is not plain.gain:
                parameter.grad = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad / ranks()
                dist.all_reduce(parameter.grad)
        assert_same_gradients(model, plain)
        assert calls_of(model) >= 12


def backward_sees_a_checkpointed_parts_dropout(**plan):
    def forward(m, x, reentrant):
        return checkpoint(m.blocks[0], x * float(x[0, 0]), use_reentrant=reentrant)

    for reentrant in (False, True):
        blocks = nn.ModuleList([nn.Sequential(nn.Linear(8, 32, False), nn.Dropout(), nn.Linear(32, 8, False))])
        x = mine(0, SHAPE).requires_grad_()
        model = wrap(Lambda(functools.partial(forward, reentrant=reentrant), blocks=blocks), x, **plan)
        (total := model(x).sum()).backward()
        dist.all_reduce(total := total.detach() / ranks())
        for weight in model.parameters():  # the output is linear in each
            assert_close((weight.grad * weight.detach()).sum(), total, "<gradient, weight>")


def submodules_are_called_directly(**plan):
    torch.manual_seed(0)
    plain = Lambda(lambda m, x: m.second(m.first(x)), first=block(), second=block())
    model = wrap(copy.deepcopy(plain), mine(0, SHAPE), **plan)
    with torch.no_grad():
        assert_close(model.module.second[0](mine(1, SHAPE)), plain.second[0](mine(1, SHAPE)), "a layer's output")
        assert_close(model.module(mine(1, SHAPE)), plain(mine(1, SHAPE)), "the plain model's output")
    (loss_of(model.module.first(mine(2, SHAPE))) + loss_of(model(mine(2, SHAPE)))).backward()
    both = Lambda(lambda m, x: (m.net.first(x), m.net(x)), net=plain)
    ddp_backward(both, [batch(200 + r, SHAPE, device()) for r in range(ranks())])
    assert_same_gradients(model, plain)


def the_model_stays_its_own(**plan):
    def make():
        return Lambda(reading_a_value, **dict(stack(None).named_children()), gain=nn.Parameter(torch.ones(8)))

    model = wrap(make(), mine(0, SHAPE), **plan)
    train(model, 1)
    twin, wanted = copy.deepcopy(model), model(mine(1, SHAPE))
    assert_close(twin(mine(1, SHAPE)), wanted, "a copy's output")
    assert list(model.module.state_dict()) == list(make().state_dict())
    with layerwise.gathered(model) as plain:
        copies = [copy.deepcopy(plain.blocks), pickle.loads(pickle.dumps(plain.blocks))]
        if rank() == 0:
            assert_close(plain(mine(1, SHAPE)), wanted, "the output under `gathered`")
            for blocks in copies:
                assert_close(blocks[0](mine(1, SHAPE)), plain.blocks[0](mine(1, SHAPE)), "a pickled block's output")


CASES = [
    parts_serve_the_blocks, layers_drop_on_each_rank, a_tied_block_runs_a_varying_number_of_times,
    ranks_call_in_opposite_orders_around_a_collective, ranks_read_different_outputs,
    gradients_are_differentiated_again, two_backwards_and_a_parameters_gradient, hooks_come_and_go,
    parts_under_checkpoint, backward_sees_a_checkpointed_parts_dropout, submodules_are_called_directly,
    the_model_stays_its_own,
]  # fmt: skip


@pytest.mark.parametrize(("case", "plan"), in_turn(CASES, PLANS))
def test_on_two_ranks(ranks, case, plan):
    ranks(2).run(case, **PLANS[plan])


@pytest.mark.parametrize("case", [layers_drop_on_each_rank, soak(parts_under_checkpoint), soak(hooks_come_and_go)])
def test_on_two_axes(ranks, case):
    ranks(4).run(case, strategy="random:2")


def one_rank_calls_a_submodule():
    model = wrap(nn.Sequential(block(), nn.Tanh()), mine(0, SHAPE), strategy="sharded")
    with pytest.raises(LayerwiseError, match=r"rank 0 in a direct call of module '0'.*gathered"):
        if rank() == 0:
            model.module[1](mine(0, SHAPE))  # it has no weights, and so needs no other rank
            model.module[0](mine(0, SHAPE))
        model(mine(0, SHAPE))


def test_a_direct_call_on_one_rank_is_refused(ranks):
    ranks(2).run(one_rank_calls_a_submodule)


def peak_of(step):
    """Beyond what was there before, by the allocator's own record."""
    step()
    with torch.profiler.profile(profile_memory=True) as profile:
        step()
    events = sorted(profile.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    return int(np.cumsum([event.nbytes() for event in events if event.name() == "[memory]"]).max())


def checkpointed_peak(strategy, reentrant):
    def forward(m, x):
        for each in m.blocks:
            x = (each(x) if reentrant is None else checkpoint(each, x, use_reentrant=reentrant)) / float(x[0, 0] != 0)
        return x

    x = mine(0, (512, 8)).requires_grad_()
    model = wrap(Lambda(forward, blocks=nn.ModuleList(block(8, 64, nn.GELU) for _ in range(8))), x, strategy=strategy)
    return peak_of(lambda: model(x).sum().backward()), model.plan.peak_bytes, calls_of(model)


@pytest.mark.parametrize("strategy", ["sharded", soak("data")])
def test_a_checkpointed_part_keeps_only_its_inputs(ranks, strategy):
    plain, *lowered = (ranks(2).run(checkpointed_peak, strategy, reentrant)[0] for reentrant in (None, False, True))
    for peak_bytes, planned_bytes, calls in lowered:
        assert peak_bytes < 0.35 * plain[0] and planned_bytes < 0.5 * plain[1] and calls == 2 * plain[2] == 32


def eager_peak(autocast):
    def forward(m, x):
        for weight in m.weights:
            x = nn.functional.linear(x, weight).tanh() / float(x[0, 0] != 0)
        return x

    before, reduction.BUCKET_BYTES = reduction.BUCKET_BYTES, 1
    plain = Lambda(forward, weights=nn.ParameterList(torch.randn(512, 512).float() / 20 for _ in range(24)))
    x = mine(0, (2, 512)).float()
    with torch.autocast("cpu", enabled=autocast), pytest.warns(layerwise.FallbackWarning, match="tensor values"):
        model = wrap(copy.deepcopy(plain), x, strategy="sharded")

    def step(model):
        with torch.autocast("cpu", enabled=autocast):
            output = model(x)
        output.float().sum().backward()

    try:
        peak_bytes = peak_of(lambda: step(model))
    finally:
        reduction.BUCKET_BYTES = before
    step(plain)
    for parameter in plain.parameters():
        dist.all_reduce(parameter.grad)  # two steps, and the mean of two ranks
    assert_same_gradients(model, plain, 1e-5)
    return peak_bytes / (512 * 512 * 4)


@pytest.mark.parametrize("autocast", [False, True])
def test_eager_code_holds_a_few_whole_parameters_at_a_time(ranks, autocast):
    assert max(ranks(2).run(eager_peak, autocast)) < 9  # of 24, and their gradients
