"""What is a rank's own under DDP is so here: its buffers, its gradient before the mean, and its random draws."""

import copy
import functools
import warnings

import pytest
import torch
import torch.distributed as dist
from beside_ddp import beside_ddp, counting, hooked, mine, network, stepped
from same_as_ddp import Lambda, assert_close, loss_of, rank, wrap
from thinning import in_turn, soak
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

import layerwise
from layerwise import LayerwiseError
from layerwise.runtime.module.own import alone
from layerwise.runtime.module.own.draws import generator_of

PLANS = {
    "data": {"strategy": "data"},
    "sharded": {"strategy": "sharded"},
    "model": {"strategy": "model"},
    "height": {"strategy": "data", "pin": {"stem": {"height": 2}}},
    "random": {"strategy": "random:3"},
}


def backward(model, step):
    loss_of(output := model(mine(step))).backward()
    return output.detach()


def centring():
    """Its output depends on a buffer that it changes, and on one that it does not."""

    def forward(m, x):
        y = m.norm(m.stem(x))
        return m.out((y - m.mean.lerp_(y.detach().mean((0, 1, 2)), 0.5).clone()).tanh() * m.gain.exp())

    parts = {"stem": nn.Conv2d(2, 4, 1, bias=False), "norm": nn.BatchNorm2d(4), "out": nn.Linear(4, 6)}
    return Lambda(forward, **parts, mean=nn.Buffer(torch.zeros(4)), gain=nn.Buffer(torch.zeros(4)))


def buffers_follow_ddps_timing(**plan):
    def loop(model):
        seen = []

        def note(output):
            seen.extend([output, *(buffer.clone() for buffer in model.buffers())])

        note(backward(model, 0))
        model.module.gain.data.fill_(0.5 + rank())
        with model.no_sync():
            note(backward(model, 1))
            model.module.gain.data.add_(rank())
            note(backward(model, 2))
        note(backward(model, 3))
        for buffer in model.module.norm.running_mean, model.module.mean:  # as timm's `distribute_bn` does
            dist.all_reduce(buffer)
        if rank() == 0:
            model.module.gain.fill_(-1)
        with torch.no_grad():
            note(model.eval()(mine(4)))
            note(model(mine(5)))
        note(backward(model.train(), 6))
        note(backward(model, 7))
        return seen

    beside_ddp(loop, centring, **plan)


def hooks_see_the_ranks_own_gradient(**plan):
    def loop(model, when):
        seen, weight = [], model.module.hidden.weight
        backward(model, 0)
        output = model(mine(1)) if when == "late" else None
        with (
            weight.register_hook(lambda gradient: gradient.clamp(-0.01, 0.01)),
            weight.register_post_accumulate_grad_hook(lambda p: seen.append(p.grad.clone())),
        ):
            if when == "early":
                with model.no_sync():
                    backward(model, 2)
                output = model(mine(1))
            (loss_of(output) + (weight * mine(0, weight.shape)).sum()).backward()
        stepped(model)
        backward(model, 3)
        return seen

    is_data = plan == PLANS["data"]
    beside_ddp(functools.partial(loop, when="early"), in_parts=None if is_data else "parameter has a hook", **plan)
    beside_ddp(functools.partial(loop, when="late"), **plan)


def rank_0_alone_watches_its_gradients(**plan):
    def loop(model):
        seen = []
        for parameter in model.parameters() if rank() == 0 else ():
            parameter.register_hook(lambda gradient: seen.append(gradient.norm()))
        backward(model, 0)
        return sorted(seen)

    beside_ddp(loop, in_parts=None if plan == PLANS["data"] else "parameter has a hook", **plan)


def weighs_a_loss_by_its_gradient(**plan):
    """As VQGAN does."""

    def loop(model):
        seen, weight = [], model.module.out.weight
        for step in range(2):
            output = model(x := mine(step).requires_grad_())
            first, second = loss_of(output), output.sin().sum() + weight.square().sum()
            seen += torch.autograd.grad(first, [weight, x], retain_graph=True)
            seen += torch.autograd.grad(second, weight, retain_graph=True)
            (first + second * seen[-3].norm() / seen[-1].norm()).backward()
            stepped(model)
        return seen

    beside_ddp(loop, centring, **plan)
    with_a_hook = lambda model: (model.module.out.register_forward_hook(counting()), loop(model))[1]  # noqa: E731
    beside_ddp(with_a_hook, centring, in_parts="has a hook", **plan)


def own_gradients_see_the_same_dropout(**plan):
    parts = {"stem": nn.Conv2d(2, 4, 1, bias=False), "out": nn.Linear(4, 6, bias=False)}
    model = wrap(Lambda(lambda m, x: nn.functional.dropout(m.out(m.stem(x))), **parts), mine(0), **plan)
    total, weight = model(mine(0)).sum(), model.module.stem.weight
    for _ in range(2):  # the output is linear in the weight
        (gradient,) = torch.autograd.grad(total, weight, retain_graph=True)
        assert_close((gradient * weight.detach()).sum(), total, "<gradient, weight>")


def steps_locally(**plan):
    def loop(model):
        with model.no_sync():
            for step in range(3):
                (loss_of(model(mine(step))) + (model.module.out.bias * mine(step, (5,))).sum()).backward()
                stepped(model)
            with hooked(model):
                backward(model, 3)

    if plan == PLANS["data"]:
        beside_ddp(loop, in_parts="hook", **plan)
    else:
        with pytest.raises(LayerwiseError, match=r"after a backward under `no_sync`.*strategy=\"data\""):
            loop(wrap(network(), mine(0), **plan))


def a_checkpoint_updates_buffers_twice(**plan):
    def counting(m, x):
        m.count += (x > 0).sum()
        return m.block(x)

    def make(reentrant, inner=counting):
        def forward(m, x):
            return m.out(checkpoint(inner, m, m.stem(x), use_reentrant=reentrant)), m.out(m.stem(x))

        parts = {"stem": nn.Conv2d(2, 4, 1), "out": nn.Linear(4, 6), "count": nn.Buffer(torch.tensor(0))}
        return Lambda(forward, **parts, block=nn.Sequential(nn.BatchNorm2d(4, momentum=0.3), nn.Tanh()))

    def loop(model):
        for step in range(2):
            loss_of(model(mine(step))).backward()

    for reentrant in (False, True):
        beside_ddp(loop, functools.partial(make, reentrant), **plan)
    beside_ddp(lambda model: loss_of(model(mine(0))[1]).backward(), functools.partial(make, False), unused=True, **plan)
    reading = functools.partial(make, False, lambda m, x: counting(m, x) * m.count)
    beside_ddp(loop, reading, in_parts="inside `checkpoint`", **plan)


def dropping():
    def forward(m, x):
        torch.rand(3)  # unused, but it moves the generator on
        return m.out(nn.functional.dropout(m.stem(x)) + torch.randn_like(x).repeat(1, 2, 1, 1))

    return Lambda(forward, stem=nn.Conv2d(2, 4, 1), out=nn.Linear(4, 6))


def a_restored_state_repeats_the_draws(**plan):
    model, firsts, generator = wrap(dropping(), mine(0), **plan), [], generator_of(mine(0).device)
    with torch.no_grad(), warnings.catch_warnings(action="ignore", category=layerwise.FallbackWarning):
        for rows in range(1, 11):
            firsts.append((generator.get_state(), model(mine(rows, (rows, 2, 6, 4)))))
        for rows, (state, first) in enumerate(firsts, 1):
            generator.set_state(state)
            with torch.enable_grad():
                assert_close(model(mine(rows, (rows, 2, 6, 4))), first, f"{rows} rows")
        generator.set_state(firsts[0][0])
        with model.module.out.register_forward_hook(counting()):
            if plan in (PLANS["data"], PLANS["sharded"]):
                assert_close(model(mine(1, (1, 2, 6, 4))), firsts[0][1], "under a hook")
            else:
                with pytest.raises(LayerwiseError, match=r"cannot repeat its draws.*has a hook"):
                    model(mine(1, (1, 2, 6, 4)))


CASES = [
    buffers_follow_ddps_timing, hooks_see_the_ranks_own_gradient, rank_0_alone_watches_its_gradients,
    weighs_a_loss_by_its_gradient, own_gradients_see_the_same_dropout, steps_locally,
]  # fmt: skip


@pytest.mark.parametrize(("case", "plan"), in_turn(CASES, PLANS))
def test_on_two_ranks(ranks, case, plan):
    ranks(2).run(case, **PLANS[plan])


@pytest.mark.parametrize("plan", ["data", "model"])
@pytest.mark.parametrize("case", [a_checkpoint_updates_buffers_twice, a_restored_state_repeats_the_draws])
def test_under_two_plans(ranks, case, plan):
    ranks(2).run(case, **PLANS[plan])


@pytest.mark.parametrize("case", [soak(buffers_follow_ddps_timing), weighs_a_loss_by_its_gradient])
def test_on_two_axes(ranks, case):
    ranks(4).run(case, strategy="random:1")


def draws_as_ddp(strategy):
    beside_ddp(
        lambda model: [*(backward(model, step) for step in range(3)), torch.rand(2)], dropping, strategy=strategy
    )


@pytest.mark.parametrize("strategy", ["data", "sharded"])
def test_a_plan_that_cuts_no_activation_draws_what_ddp_does(ranks, strategy):
    ranks(2).run(draws_as_ddp, strategy)


def weights_go_apart():
    def loop(model):
        backward(model, 0)
        model.module.stem.weight.data.mul_(1 + rank() / 10)
        return backward(model, 1)

    beside_ddp(loop, in_parts="weights differ", **PLANS["height"])


def test_whole_weights_that_differ_by_rank_run_eagerly(ranks):
    ranks(2).run(weights_go_apart)


def evaluates_without_rank_0():
    model, patience = wrap(network(), mine(0), strategy="data"), alone.PATIENCE_SECONDS
    alone.PATIENCE_SECONDS = 0.05
    try:
        for changes in (False, True):
            backward(model.train(), 0)
            plain = copy.deepcopy(model.module).eval()
            for buffer in plain.buffers():
                dist.broadcast(buffer, 0)
            with torch.no_grad():
                if rank() == 1:
                    assert_close(model.eval()(mine(1)), plain(mine(1)), "rank 1's output")
                dist.barrier()
                if rank() == 0 and changes:
                    model.module.norm.running_mean += 1
                    with pytest.raises(LayerwiseError, match=r"dist\.barrier"):
                        model.eval()(mine(1))
                elif rank() == 0:
                    assert_close(model.eval()(mine(1)), plain(mine(1)), "rank 0's output")
    finally:
        alone.PATIENCE_SECONDS = patience


def test_any_rank_may_evaluate_alone_or_late(ranks):
    ranks(2).run(evaluates_without_rank_0)


def wraps_again(folder):
    from transformers import Trainer, TrainingArguments

    model = wrap(network(), mine(0), strategy="model")
    with pytest.raises(LayerwiseError, match="cannot be wrapped in DistributedDataParallel"):
        DistributedDataParallel(model)
    with pytest.raises(LayerwiseError, match="cannot be wrapped in DistributedDataParallel"):
        DistributedDataParallel(nn.Sequential(model))(mine(0))
    with pytest.raises(LayerwiseError, match="Trainer cannot train a parallel model"):
        Trainer(model, TrainingArguments(use_cpu=True, report_to=[], output_dir=folder))


def test_other_wrappers_are_refused(doomed, tmp_path):
    doomed(2).run(wraps_again, tmp_path)
