"""Parts under fusion, CUDA graphs and NCCL."""

import copy
import functools
from unittest import mock

import pytest
import torch
from ranks.module import test_parts as parts
from same_as_ddp import assert_same_gradients, batch, ddp_backward, loss_of, rank, ranks, wrap
from torch.utils.checkpoint import checkpoint

from layerwise.runtime.module.activations import Stepped

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def on_gpu(case, **options):
    with torch.device("cuda"):
        getattr(parts, case)(**options)


@pytest.mark.parametrize("plan", ["sharded", "data"])
@pytest.mark.parametrize("case", parts.CASES)
def test_on_nccl(ranks, case, plan):
    ranks(2, cuda=True).run(on_gpu, case.__name__, **parts.PLANS[plan])


def every_part_replays(strategy, reentrant):
    def forward(m, x):
        for each in (*m.blocks, m.blocks[0]):
            call = each if reentrant is None else functools.partial(checkpoint, each, use_reentrant=reentrant)
            x = call(x) / float(x[0, 0] != 0)
        return m.norm(x) * m.gain

    def step(number):
        batches = [batch(10 * number + r, parts.SHAPE, "cuda").requires_grad_() for r in range(ranks())]
        loss_of(model(batches[rank()])).backward()
        ddp_backward(plain, batches)
        assert_same_gradients(model, plain)
        for each in (model, plain) * (number % 2):
            each.zero_grad()

    plain = parts.stack(forward).cuda()
    model = wrap(copy.deepcopy(plain), batch(0, parts.SHAPE, "cuda").requires_grad_(), strategy=strategy, fuse=True)
    for number in range(20):
        step(number)
    with mock.patch.object(Stepped, "forward", side_effect=AssertionError("a part ran without graphs")):
        for number in range(4):
            step(number)


@pytest.mark.parametrize("reentrant", [None, False, True])
@pytest.mark.parametrize("strategy", ["data", "sharded"])
def test_every_part_replays(ranks, strategy, reentrant):
    ranks(2, cuda=True).run(every_part_replays, strategy, reentrant)
