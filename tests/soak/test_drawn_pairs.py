"""Many drawn models, each under a drawn plan, train as under DDP."""

import pytest
from ranks.test_drawn_models import train_drawn


@pytest.mark.parametrize("seed", range(2000))
def test_pair(ranks, seed):
    ranks(2 + seed % 3).run(train_drawn, seed)
