"""Parts beside what else a job has: other models, errors, SyncBatchNorm, autocast and a budget."""

import copy
import functools
import warnings

import pytest
import torch
from beside_ddp import mine
from ranks.module.test_parts import SHAPE, block, peak_of, reading_a_value, stack
from same_as_ddp import Lambda, assert_same_gradients, batch, ddp_backward, loss_of, wrap
from thinning import soak
from torch import nn

import layerwise

quietly = functools.partial(warnings.catch_warnings, action="ignore", category=layerwise.FallbackWarning)


def models_branch_around_a_whole_one():
    def forward(m, x):
        for index, each in enumerate(m.blocks):
            x = each(x) if (int(1000 * x.detach()[0, 0]) + index) % 2 else x
        return m.norm(x) * m.gain

    plains = nn.Sequential(stack(forward), block(), stack(forward))
    with quietly():
        pairs = zip(plains, ("sharded", "sharded", "model"), strict=True)
        models = nn.Sequential(*(wrap(copy.deepcopy(own), mine(0, SHAPE), strategy=name) for own, name in pairs))
        for step in range(3):
            loss_of(models(mine(step, SHAPE))).backward()
            ddp_backward(plains, [batch(100 * step + r, SHAPE) for r in range(2)])
            for model, plain in zip(models, plains, strict=True):
                assert_same_gradients(model, plain)


def training_goes_on_after_an_error():
    def fail(_):
        raise ValueError

    def forward(m, x):
        y = m.norm(m.blocks[0](x))
        y.register_hook(fail if m.fails == "backward" else torch.clone)
        return fail(y) if m.fails == "forward" else m.blocks[1](m.norm(y)) * m.gain

    plain = stack(forward, fails="")
    model = wrap(copy.deepcopy(plain), mine(0, SHAPE), strategy="sharded")
    for model.module.fails in ("forward", "backward"):
        with pytest.raises(ValueError):
            model(mine(0, SHAPE)).sum().backward()
    model.module.fails = ""
    model.zero_grad()
    loss_of(model(mine(1, SHAPE))).backward()
    ddp_backward(plain, [batch(100 + r, SHAPE) for r in range(2)])
    assert_same_gradients(model, plain)


def sync_batch_norm_in_a_part():
    def forward(m, x):
        return m.blocks[1](m.blocks[0](x) if x.isfinite().all() else x)

    plain = stack(forward, functools.partial(nn.BatchNorm1d, 12))
    model = wrap(nn.SyncBatchNorm.convert_sync_batchnorm(copy.deepcopy(plain)), mine(0, SHAPE), strategy="data")
    loss_of(model(mine(0, SHAPE))).backward()
    (sum(map(loss_of, plain(torch.cat([batch(r, SHAPE) for r in range(2)])).chunk(2))) / 2).backward()
    assert_same_gradients(model, plain)


def an_input_changes_after_a_part_that_recomputes():
    def forward(m, x):
        x = x * float(x[0, 0])
        x += m.blocks[0](x)
        return x

    plain = Lambda(forward, blocks=nn.ModuleList([nn.Sequential(nn.Tanh(), *block(), nn.Tanh(), *block())]))
    model = wrap(copy.deepcopy(plain), mine(0, SHAPE), strategy="sharded", memory_policy="recompute_all")
    loss_of(model(mine(0, SHAPE))).backward()
    ddp_backward(plain, [batch(r, SHAPE) for r in range(2)])
    assert_same_gradients(model, plain)
    assert any(value.kind == "input" for value in model.programs()[0].checked)


def autocast_and_inference():
    plain = stack(lambda m, x: reading_a_value(m, x) @ m.blocks[0][2].weight).float()
    batches = [batch(r, SHAPE).float() for r in range(2)]
    with quietly(), torch.autocast("cpu"):
        model = wrap(copy.deepcopy(plain), batches[0], strategy="sharded")
        output = model(batches[model.replica])
        wanted = ddp_backward(plain, batches, lambda output: loss_of(output.float()))[model.replica]
        with torch.inference_mode():
            torch.testing.assert_close(model(batches[model.replica]), output)
    loss_of(output.float()).backward()
    torch.testing.assert_close(output, wanted)
    assert_same_gradients(model, plain, 3e-2)


@pytest.mark.parametrize(
    "case",
    [
        models_branch_around_a_whole_one,
        training_goes_on_after_an_error,
        sync_batch_norm_in_a_part,
        autocast_and_inference,
        an_input_changes_after_a_part_that_recomputes,
    ],
)
def test_on_two_ranks(ranks, case):
    ranks(2).run(case)


def peaks(share):
    def forward(m, x):
        for each in m.blocks:
            x = each(x) / float(x.detach()[0, 0] != 0)
        return (x @ m.weight).sin().sum()

    def make():
        blocks = nn.ModuleList(nn.Sequential(*(block(64, 64, nn.GELU) for _ in range(3))) for _ in range(3))
        return Lambda(forward, blocks=blocks, weight=nn.Parameter(torch.eye(64)))

    x, options = mine(0, (2048, 64)), {"strategy": "sharded", "optimizer": "sgd"}
    free_bytes = layerwise.find_plan(make(), (x,), cluster="cpu:2", **options).peak_bytes
    model = wrap(make(), x, memory=int(share * free_bytes), **options)
    state_bytes = x.nbytes + 2 * sum(parameter.to_local().nbytes for parameter in model.parameters())
    return (peak_of(lambda: model(x).backward()) + state_bytes) / model.plan.memory_bytes


@pytest.mark.parametrize("share", [0.7, soak(1.0)])
def test_the_measured_peak_is_within_the_one_budget(ranks, share):
    assert all(0.6 < used <= 1 for used in ranks(2).run(peaks, share))
