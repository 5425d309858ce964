"""A model whose weights are stored split, without a plan, for tests of the stored state alone."""

import torch
from torch import nn

from layerwise.mesh import Mesh
from layerwise.runtime.ranks.groups import Ranks, world
from layerwise.runtime.split.tensor import shard_of, whole, wrap_like
from layerwise.runtime.weights.distribute import distribute


class Stored(nn.Module):
    """Has what the state functions read from a parallel model."""

    def __init__(self, module, variant=1, weights=None):
        super().__init__()
        self.module, self.ranks = module, Ranks(Mesh.of(world().size), torch.device("cpu"))
        self.mapping = distribute(module, self.ranks, storage(module, self.ranks.mesh, variant), weights)


def storage(module, mesh, variant):
    """A mix of copies, cuts of one dim and cuts of two, which differs by `variant`. None gives only copies."""
    chosen = {}
    for index, (name, parameter) in enumerate(module.named_parameters()):
        options = [dim for dim, size in enumerate(parameter.shape) if size >= 5 and size != 6] + [None]
        if variant is not None:
            chosen[name] = tuple(options[(variant + index * (axis + 1) // 2) % len(options)] for axis in mesh.axes)
    return chosen


def network(seed=0):
    torch.manual_seed(seed)
    module = nn.Sequential(
        nn.Conv2d(3, 7, 3), nn.BatchNorm2d(7), nn.Flatten(), nn.Linear(28, 10), nn.Tanh(), nn.Linear(10, 10),
        nn.Linear(10, 10),
    )  # fmt: skip
    nn.init.normal_(module[1].weight), nn.init.normal_(module[1].bias)
    module[6].weight = module[5].weight
    module.gain = nn.Parameter(torch.rand(()))
    module.register_buffer("table", torch.rand(3), persistent=False)
    return module.to(memory_format=torch.channels_last)


class _Inject(torch.autograd.Function):
    @staticmethod
    def forward(ctx, gradients, *parameters):
        ctx.pairs = list(zip(parameters, gradients, strict=True))
        return torch.zeros(())

    @staticmethod
    def backward(ctx, scale):
        return None, *(wrap_like(p, shard_of(p, g) * scale) for p, g in ctx.pairs)


def loss(model, seed):
    """A loss whose gradients depend only on `seed`, and reach the parameters as the executor's do."""
    generator = torch.Generator().manual_seed(seed)
    parameters = list(model.parameters())
    gradients = [torch.randn(p.shape, generator=generator, dtype=p.dtype) for p in parameters]
    return _Inject.apply(gradients, *parameters)


def train(model, optimizer, seeds):
    for seed in seeds:
        optimizer.zero_grad()
        loss(model, seed).backward()
        optimizer.step()


def assert_same(got, want, what=""):
    for index, (one, other) in enumerate(zip(got, want, strict=True)):
        torch.testing.assert_close(whole(one), other, msg=lambda text, index=index: f"{what} [{index}]: {text}")
