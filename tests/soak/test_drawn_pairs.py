"""Many drawn models, each under a drawn plan, train as under DDP."""

import pytest
from ranks.plans.test_drawn_models import train_drawn

from layerwise import _torch

SIZES = [4] * 300 + [3] * 200 + [2] * 1500  # how many ranks, by seed


def train(seed):
    """The models share a few shapes, so what fake tensors remember of them stays small, and speeds up capture."""
    with _torch.patched(_torch, "forget_fake_shapes", lambda: None):
        train_drawn(seed)


@pytest.mark.parametrize("seed", range(len(SIZES)), ids="seed{:04}".format)
def test_pair(ranks, seed):
    ranks(SIZES[seed]).run(train, seed)
