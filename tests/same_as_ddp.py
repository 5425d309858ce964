"""Trains a model under a plan beside one process's imitation of DDP, and compares everything."""

import copy
import warnings

import torch
import torch.distributed as dist
from torch import nn

import layerwise
from layerwise.graph.trees import flatten
from layerwise.runtime.split.tensor import whole

buffers_by_replica = []


class Lambda(nn.Module):
    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, *args, **kwargs):
        return self.function(self, *args, **kwargs)


def small_cnn():
    """Branches, a residual, BatchNorm and pooling, at sizes that divide by nothing."""

    def forward(m, x):
        x = m.pool(m.norm(m.stem(x)).relu())
        x = torch.cat([(m.left(x) + x).relu(), m.right(x).tanh()], 1)
        return m.out(m.hidden(x.flatten(1)).relu())

    convolutions = {
        "stem": nn.Conv2d(3, 7, 3, padding=1),
        "left": nn.Conv2d(7, 7, 3, padding=1),
        "right": nn.Conv2d(7, 5, 1),
    }
    return Lambda(
        forward,
        **convolutions,
        norm=nn.BatchNorm2d(7),
        pool=nn.MaxPool2d(2),
        hidden=nn.Linear(12 * 7 * 5, 13),
        out=nn.Linear(13, 5),
    )


def rank():
    return dist.get_rank() if dist.is_initialized() else 0


def ranks():
    return dist.get_world_size() if dist.is_initialized() else 1


def batch(seed, shape=(5, 3, 14, 10), device=None):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed), device="cpu").to(device)


def tensors_of(output):
    found = []
    flatten(output, found)
    return found


def loss_of(output):
    """Every element counts differently, so that a misplaced gradient shows."""
    floats = [t for t in tensors_of(output) if t.is_floating_point()]
    return sum((t.flatten() * torch.linspace(-1, 2, t.numel(), device=t.device)).square().mean() for t in floats)


def ddp_backward(plain, batches, loss=loss_of):
    """Adds the mean gradient to `plain`, gives it the first batch's buffers, and returns each output.

    `buffers_by_replica` has what each replica's own buffers are afterwards.
    """
    twins = [copy.deepcopy(plain) for _ in batches]
    outputs = [twin(x) for twin, x in zip(twins, batches, strict=True)]
    for twin, output in zip(twins, outputs, strict=True):
        twin.zero_grad()
        loss(output).backward()
        for ours, theirs in zip(plain.parameters(), twin.parameters(), strict=True):
            if theirs.grad is not None:
                ours.grad = theirs.grad / len(batches) + (0 if ours.grad is None else ours.grad)
    for ours, theirs in zip(plain.buffers(), twins[0].buffers(), strict=True):
        ours.copy_(theirs)
    buffers_by_replica[:] = [list(twin.buffers()) for twin in twins]
    return outputs


def assert_close(got, want, what, tolerance=1e-8):
    assert (got is None) == (want is None), what
    if want is not None:
        error = (whole(got.detach()).double() - want.detach().double()).norm()
        assert error <= tolerance * (want.double().norm() + 1e-2), f"{what} is off by {error:.1e}"


def assert_same_gradients(model, plain, tolerance=1e-8):
    for (name, got), want in zip(model.module.named_parameters(), plain.parameters(), strict=True):
        assert_close(got.grad, want.grad, f"gradient of {name}", tolerance)


def wrap(module, x, **options):
    cluster = f"{'h100' if x.is_cuda else 'cpu'}:{ranks()}"
    return layerwise.parallelize(module, (x,), **{"cluster": cluster, "fuse": False, **options})


def train_both(module, shape=(5, 3, 14, 10), steps=3, tolerance=1e-8, **options):
    """Returns the parallel model."""
    plain, device = copy.deepcopy(module), next(module.parameters()).device
    with warnings.catch_warnings():
        warnings.simplefilter("error", layerwise.FallbackWarning)
        model = wrap(module, batch(0, shape, device), **options)
        optimizers = [torch.optim.SGD(each.parameters(), 0.01, 0.9) for each in (model, plain)]
        for step in range(steps):
            batches = [batch(100 * step + r, shape, device).requires_grad_() for r in range(model.replicas)]
            x = batches[model.replica].detach().clone().requires_grad_()
            output = model(x)
            loss_of(output).backward()
            wanted = ddp_backward(plain, batches)[model.replica]
            for got, want in zip(tensors_of(output), tensors_of(wanted), strict=True):
                assert_close(got, want, "output", tolerance)
            assert_close(x.grad, batches[model.replica].grad, "input gradient", tolerance)
            assert_same_gradients(model, plain, tolerance)
            for (name, got), want in zip(model.module.named_buffers(), buffers_by_replica[model.replica], strict=True):
                assert_close(got, want, name, tolerance)
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()
    return model
