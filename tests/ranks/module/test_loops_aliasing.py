"""Tensors that are one, share memory, or change between forward and backward, beside DDP itself."""

import pytest
import torch
from beside_ddp import beside_ddp, mine, network, stepped
from same_as_ddp import Lambda, loss_of, rank, wrap
from torch import nn

from layerwise import LayerwiseError


def training(call=lambda model, step: model(mine(step))):
    def loop(model):
        outputs = []
        for step in range(3):
            stepped(model)
            outputs.append(call(model, step))
            loss_of(outputs[-1]).backward()
        return outputs

    return loop


def with_buffer(forward, prepare=lambda model: None):
    def make():
        model = Lambda(forward, a=nn.Linear(4, 4), b=nn.Linear(4, 4))
        model.register_buffer("shift", torch.ones(2, 4))
        prepare(model)
        return model

    return make


def shifted(m, x):
    return m.a(m.a(m.a((m.a(x) + m.shift[0]).tanh()).tanh() + m.shift[1]).sin())


def recomputing_after_a_buffer_has_changed(**plan):
    def inside(m, x):
        output = shifted(m, x)
        m.shift.add_(1)
        return output

    def outside(model, step):
        output = model(mine(step))
        model.module.shift.add_(1)
        return output

    options = {**plan, "memory_policy": "recompute_all", "unused": True}
    beside_ddp(training(), with_buffer(inside), **options)
    beside_ddp(training(outside), with_buffer(shifted), **options)


def one_tensor_as_two_arguments(**plan):
    make = with_buffer(lambda m, x, y: m.b(m.a(x)) * (2 if x is y else 3) + y)
    loop = training(lambda model, step: model(x := mine(step), x + 0 if step == 1 else x))
    beside_ddp(loop, make, example=((mine(0), mine(1)),), **plan)


def a_parameter_as_an_argument(**plan):
    make = with_buffer(lambda m, x, weight=None: m.b(m.a(x)) * (1 if weight is None else weight.sum(0)))
    beside_ddp(training(lambda model, step: model(mine(step), model.module.a.weight)), make, **plan)


def tensors_that_share_memory(**plan):
    def counting(m, x):
        m.shift.add_(1)
        return m.b(m.a(x)) * m.row.clone()

    cases = [
        (lambda m, x: m.b(m.a(x).tanh()), lambda m: setattr(m.b.weight, "data", m.a.weight.data)),
        (lambda m, x: m.b(m.a(x).tanh()), lambda m: setattr(m.b, "weight", nn.Parameter(m.a.weight.t()))),
        (lambda m, x: m.b(m.a(x)) @ m.view.clone(), lambda m: setattr(m, "view", m.a.weight.detach())),
        (counting, lambda m: m.register_buffer("row", m.shift[1])),
    ]
    for forward, prepare in cases:
        beside_ddp(training(), with_buffer(forward, prepare), in_parts="share memory", **plan)


def parts_of_one_storage(**plan):
    def prepare(model):
        model.a.weight, model.b.weight = map(nn.Parameter, torch.randn(2, 4, 4))
        model.register_buffer("row", model.shift[1])

    beside_ddp(training(), with_buffer(lambda m, x: m.b(m.a(x)) * m.row, prepare), **plan)


def sparse_gradients(**plan):
    def loop(model):
        found = []
        for step in range(3):
            loss_of(model(mine(step))).backward()
            assert model.module.table.weight.grad.is_sparse
            found.append(model.module.table.weight.grad.to_dense())
            stepped(model)
        return found

    def make():
        return Lambda(lambda m, x: m.a(m.table(x.argmax(2))), table=nn.Embedding(6, 4, sparse=True), a=nn.Linear(4, 4))

    beside_ddp(loop, make, in_parts="sparse gradient", **plan)


def an_adapter_beside_a_frozen_layer(**plan):
    make = with_buffer(lambda m, x: m.a(x) + m.b(x), lambda m: m.a.requires_grad_(False))
    beside_ddp(training(), make, **plan)


def empty_batches(**plan):
    def make():
        return nn.Sequential(nn.Conv2d(2, 4, 1), nn.Linear(4, 4))

    beside_ddp(training(lambda model, step: model(mine(step)[: step % 2]).sum()), make, **plan)
    beside_ddp(training(lambda model, step: model(mine(step)[: rank()]).sum()), make, **plan)


@pytest.mark.parametrize("strategy", ["data", "model"])
@pytest.mark.parametrize(
    "case",
    [
        recomputing_after_a_buffer_has_changed, one_tensor_as_two_arguments, a_parameter_as_an_argument,
        tensors_that_share_memory, parts_of_one_storage, sparse_gradients, empty_batches,
        an_adapter_beside_a_frozen_layer,
    ],
)  # fmt: skip
def test_beside_ddp(ranks, case, strategy):
    ranks(2).run(case, strategy=strategy)


def ignoring_on_one_rank():
    model = network()
    if rank() == 1:
        nn.parallel.DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(model, ["out.bias"])
    with pytest.raises(LayerwiseError, match=r"ignore 'out\.bias'"):
        wrap(model, mine(0))


def test_what_ddp_is_told_to_ignore_is_refused_on_every_rank(ranks):
    ranks(2).run(ignoring_on_one_rank)
