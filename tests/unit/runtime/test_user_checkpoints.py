"""Under the user's `checkpoint`, a plan keeps next to nothing that torch would not."""

import copy
import itertools

import pytest
import torch
import torch._inductor.config
import torch.nn.functional as F
from compilers import COMPILERS, fusing_with
from same_as_ddp import Lambda, assert_same_gradients, batch, wrap
from torch import nn
from torch.utils.checkpoint import checkpoint

from layerwise import check_rule

X = batch(0, (2, 64, 16))
BLOCKS = 6


def attending(m, x, mask):
    heads = m.first(m.norm(x)).unflatten(2, (2, 8)).transpose(1, 2)
    return x + m.last(F.scaled_dot_product_attention(heads, heads, heads, mask).transpose(1, 2).flatten(2))


BLOCK_KINDS = {
    "residual": lambda m, x, mask: x + m.last(m.first(x * 2).relu()),
    "masked attention": attending,
    "dropout": lambda m, x, mask: x + m.last(F.dropout(m.first(F.dropout(x)))),
}


def stack(kind):
    def forward(m, x):
        x, mask = x.sin(), x[:, None, :, :1] >= x[:, None, None, :, 0]
        for block in m.blocks:
            x = checkpoint(block, x, mask, use_reentrant=False)
        return x.sum()

    parts = ({"norm": nn.LayerNorm(16), "first": nn.Linear(16, 16), "last": nn.Linear(16, 16)} for _ in range(BLOCKS))
    return Lambda(forward, blocks=nn.ModuleList(Lambda(BLOCK_KINDS[kind], **each) for each in parts))


def held_bytes(model):
    """Between forward and backward, and at the peak, by the allocator's own record."""
    for _ in range(2):
        with torch.profiler.profile(profile_memory=True) as profile:
            torch.manual_seed(0)
            loss = model(X)
            with torch.profiler.record_function("turn"):
                loss.backward()
    events = sorted(profile.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    sizes = list(itertools.accumulate(event.nbytes() * (event.name() == "[memory]") for event in events))
    return sizes[[event.name() for event in events].index("turn")], max(sizes)


@pytest.mark.parametrize("kind", BLOCK_KINDS)
def test_a_plan_holds_no_more_than_torch(kind):
    plain = stack(kind)
    model = wrap(copy.deepcopy(plain), X)
    (kept, peak), (torch_kept, torch_peak) = held_bytes(model), held_bytes(plain)
    assert_same_gradients(model, plain, 1e-4)
    bits = 2 * BLOCKS * X.numel() // 8 * (kind == "dropout")
    assert kept <= torch_kept + bits and peak <= torch_peak + bits


@pytest.mark.parametrize("compiler", COMPILERS)
@pytest.mark.parametrize("kind", BLOCK_KINDS)
def test_fused_regions_recompute_alike(kind, compiler):
    """Inductor draws in its own way, unless it is told not to."""
    plain = stack(kind)
    with fusing_with(compiler), torch._inductor.config.patch(fallback_random=True):
        model = wrap(copy.deepcopy(plain), X, fuse=True)
        for each in (model, plain):
            torch.manual_seed(0)
            each(X).backward()
    assert_same_gradients(model, plain, 1e-4)


def test_casts_of_the_weights_are_not_kept():
    with torch.autocast("cpu", torch.bfloat16):
        model = wrap(stack("residual"), X)
        model(X)
    program = model.programs()[0].program
    made = {slot for task in program.forward for slot in task.writes}
    kept = {slot.base for task in program.backward for slot in task.reads} & made
    assert kept and not [slot.name for slot in kept if "weight" in slot.name]


def test_a_packed_mask_splits_by_whole_bytes():
    splits = check_rule(lambda x: checkpoint(F.dropout, x, use_reentrant=False), torch.randn(2, 24), meshes=((3,),))
    assert {"channel": 3} in splits
