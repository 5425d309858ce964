"""Many drawn models, each under a drawn plan, train as under DDP."""

import pytest
from ranks.test_drawn_models import train_drawn

SIZES = [2] * 1200 + [3] * 300 + [4] * 500  # how many ranks, by seed


@pytest.mark.parametrize("seed", range(len(SIZES)), ids="seed{:04}".format)
def test_pair(ranks, seed):
    ranks(SIZES[seed]).run(train_drawn, seed)
