"""Runs one training loop on DDP itself and on a parallel model, and compares what each leaves behind."""

import contextlib
import warnings
from unittest import mock

import torch
from same_as_ddp import Lambda, assert_close, batch, rank, tensors_of, wrap
from torch import nn

import layerwise
from layerwise.runtime.module.router import Router

SHAPE = (3, 2, 6, 4)
ANY = object()  # for `warns`: warnings may come, or not


def network():
    def forward(m, x):
        return m.out(m.hidden(m.norm(m.stem(x)).tanh().mean(3).flatten(1)).tanh())

    stem = nn.Conv2d(2, 4, 3, padding=1, bias=False)
    return Lambda(forward, stem=stem, norm=nn.BatchNorm2d(4), hidden=nn.Linear(24, 7), out=nn.Linear(7, 5))


def mine(step, shape=SHAPE):
    return batch(100 * step + rank(), shape, torch.get_default_device())


def stepped(model):
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.grad is not None:
                parameter.sub_(parameter.grad, alpha=0.05)
    model.zero_grad()


def beside_ddp(loop, make=network, example=None, warns=None, tolerance=1e-8, unused=False, in_parts=None, **options):
    """`loop(model)` may return tensors to compare. A fallback fails, unless its message matches `warns`.

    With `in_parts`, some call must run in parts for that cause, and may warn.
    """
    torch.manual_seed(rank())
    ddp = nn.parallel.DistributedDataParallel(make(), find_unused_parameters=unused)
    wanted = loop(ddp)
    torch.manual_seed(rank())
    spy = mock.patch.object(Router, "_eagerly", autospec=True, side_effect=Router._eagerly)
    with warnings.catch_warnings(record=True) as caught, spy if in_parts else contextlib.nullcontext() as eagerly:
        warnings.simplefilter("always", layerwise.FallbackWarning)
        if example is None:
            model = wrap(make(), mine(0), **options)
        else:
            cluster = f"{'h100' if mine(0).is_cuda else 'cpu'}:{torch.distributed.get_world_size()}"
            model = layerwise.parallelize(make(), *example, cluster=cluster, fuse=False, **options)
        got = loop(model)
    causes = [str(warning.message) for warning in caught if warning.category is layerwise.FallbackWarning]
    if in_parts:
        assert any(in_parts in call.args[4] for call in eagerly.call_args_list), eagerly.call_args_list
        warns = ANY
    assert warns is ANY or ((len(causes) == 1 and warns in causes[0]) if warns else not causes), causes
    for index, pair in enumerate(zip(tensors_of(got), tensors_of(wanted), strict=True)):
        assert_close(*pair, f"result {index}", tolerance)
    theirs = ddp.state_dict(keep_vars=True)
    for name, tensor in model.state_dict(keep_vars=True).items():
        assert_close(tensor, theirs[name], name, tolerance)
        assert_close(tensor.grad, theirs[name].grad, f"gradient of {name}", tolerance)
    return model


def counting(result=lambda *_: None):
    """A hook with an effect outside the call, so that it is not traced through."""
    calls = []
    return lambda *arguments: calls.append(1) or result(*arguments)


@contextlib.contextmanager
def hooked(model):
    """Calls made here run in parts."""
    with model.module.out.register_forward_hook(counting(lambda module, args, output: output * 2)):
        yield
