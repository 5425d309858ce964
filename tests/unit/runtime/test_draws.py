"""A plan that cuts no activation, unfused, draws what the plain model does."""

import copy

import pytest
import torch
import torch.nn.functional as F
from same_as_ddp import Lambda, batch, wrap
from torch import nn
from torch.utils.checkpoint import checkpoint

DRAWS = {
    "dropout, transposed": lambda m, x: F.dropout(x.transpose(1, 3)),
    "dropout of a slice, in place": lambda m, x: F.dropout(x[..., ::2], inplace=True),
    "dropout of channels": lambda m, x: F.dropout2d(x),
    "attention": lambda m, x: F.scaled_dot_product_attention(x, x, x, dropout_p=0.3),
    "recurrent": lambda m, x: m.recurrent(x[0])[0],
    "a permutation": lambda m, x: x[torch.randperm(2)],
    "checkpointed": lambda m, x: checkpoint(F.dropout, x, use_reentrant=False),
    "like a transposed tensor": lambda m, x: x.mT + torch.randn_like(x.mT),
    "into a transposed tensor": lambda m, x: x.mT * torch.empty_like(x.mT).bernoulli_(0.5),
    "unused": lambda m, x: (torch.rand(5), x + torch.rand_like(x))[1],
}


@pytest.mark.parametrize("name", DRAWS)
def test_the_draws_and_the_state_afterwards_are_the_plain_models(name):
    parts = {"layer": nn.Linear(8, 8), "recurrent": nn.LSTM(8, 8, 2, dropout=0.4)}
    plain, x, found = Lambda(lambda m, x: DRAWS[name](m, m.layer(x)), **parts), batch(0, (2, 4, 8, 8)), []
    for build in (lambda: wrap(copy.deepcopy(plain), x), lambda: plain):
        torch.manual_seed(1)
        model = build()
        (output := model(x)).sum().backward()
        found.append((output, torch.rand(1)))
        assert model is plain or model.programs()
    torch.testing.assert_close(*found)
