"""A model on the meta device gets its values on GPUs."""

import pytest
import torch
import torch.distributed as dist
from torch import nn

import layerwise

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


class Head(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(16, 16)
        self.linear.bias.data.fill_(-4.6)

    def forward(self, x):
        return self.linear(x)


def materialises(device):
    torch.manual_seed(dist.get_rank())
    with torch.device("meta"):
        layer = nn.TransformerEncoderLayer(16, 2, 16, batch_first=True)
        module = nn.Sequential(nn.TransformerEncoder(layer, 2), Head())
    options = {"cluster": "h100:2", "strategy": "sharded", "fuse": False}
    model = layerwise.parallelize(module, torch.randn(2, 4, 16, device=device), **options)
    if state := layerwise.full_state_dict(model):
        assert (state["1.linear.bias"] == -4.6).all()
        first, second = (state[f"0.layers.{index}.linear1.weight"] for index in range(2))
        assert torch.equal(first, second) and not torch.equal(first, state["0.layers.0.linear2.weight"])
    assert all(parameter.device.type == device for parameter in model.parameters())


def test_constructors_and_copied_layers(ranks):
    ranks(2, cuda=True).run(materialises, "cuda")
