"""Splits are exact at the edges too: with infinities, empty tensors, and operators that mind strides."""

import contextlib

import pytest
import torch
import torch.nn.functional as F
from operator_sweep import Sweep, sweep
from pool import Pool
from torch import nn
from torch_samples import sample_of

import layerwise
from layerwise import check_rule
from layerwise.errors import CaptureError
from layerwise.graph import operators
from layerwise.graph.capture import capture
from layerwise.graph.check import AsModule
from layerwise.graph.ir import Autograd
from layerwise.runtime.execute import layer_autograd
from layerwise.runtime.ranks.exchange import assemble

SLICE = [
    "addmm", "baddbmm", "nn.functional.linear", "nn.functional.conv_transpose1d", "nn.functional.rms_norm",
    "nn.functional.interpolate.bilinear", "nn.functional.cross_entropy", "nn.functional.nll_loss", "log_softmax",
    "nn.functional.max_unpool2d", "nn.functional.dropout", "take_along_dim", "view_as_complex", "cat", "mean",
    "nn.BatchNorm1d", "nn.InstanceNorm1d",
]  # fmt: skip


def normal(*shape):
    return torch.randn(shape, dtype=torch.float64, generator=torch.Generator().manual_seed(0))


def assert_like_torch(function, *args):
    """Unlike `check_rule`, this also takes operators without a rule, and checks what capture made of the call."""
    state = Sweep("", "cpu")
    state.run(sample_of("", function, args, {}))
    assert not state.faults and state.counts["equal as given"] == 1, (state.faults, state.counts)


@pytest.fixture(scope="module")
def worker():
    with contextlib.closing(Pool(1)) as pool:
        yield pool


@pytest.mark.parametrize("name", SLICE)
def test_a_slice_of_torchs_samples(worker, name):
    ((counts, faults),) = worker.run(sweep, name, most=3)
    assert not faults, "\n".join(faults)
    assert counts["equal as given"] and counts["splits"]


ADDED_ONCE = {
    "linear": lambda x, term: F.linear(x[0], x[1], term),
    "baddbmm": lambda x, term: torch.baddbmm(term, x, x),
    "project": lambda x, term: torch.addmm(term, x.view(-1, 4), x[0]).view(x.shape),
    "convolution": lambda x, term: F.conv1d(x, x[..., :1], term),
    "transposed": lambda x, term: F.conv_transpose1d(x, x[..., :1], term),
}


@pytest.mark.parametrize("name", ADDED_ONCE)
def test_an_infinite_bias_survives_partial_sums(name):
    term = torch.tensor([0, -torch.inf, 1, torch.inf], dtype=torch.float64)
    assert {"reduce": 2} in check_rule(ADDED_ONCE[name], normal(4, 4, 4), term, meshes=((2,),))


def test_interpolation_keeps_an_infinity():
    x = normal(1, 1, 4, 5)
    x[0, 0, 2, 2] = -torch.inf
    assert {"height": 2} in check_rule(lambda x: F.interpolate(x, (6, 8), mode="bilinear"), x, meshes=((2,),))


def test_pieces_of_a_complex_tensor_keep_an_infinity():
    piece = torch.tensor([[complex(torch.inf, 1)]])
    total = assemble(((0, 2), (0, 2)), [(((0, 1), (0, 1)), piece)], piece)
    assert total.tolist() == [[complex(torch.inf, 1), 0], [0, 0]]


@pytest.mark.parametrize("kind", [nn.BatchNorm1d, nn.SyncBatchNorm])
def test_an_empty_batch_leaves_the_running_statistics(kind):
    assert_like_torch(kind(3).double(), normal(0, 3).requires_grad_())


@pytest.mark.parametrize("strategy", ["sharded", "random:0", "random:1"])
def test_an_empty_parameter_is_never_cut(strategy):
    model = AsModule(lambda x: x @ model.weight)
    model.weight = nn.Parameter(torch.empty(4, 0))
    plan = layerwise.find_plan(model, (torch.randn(2, 4),), cluster="cpu:2", strategy=strategy)
    assert set(plan.choices.storage.get("weight", [None])) == {None}


@pytest.mark.parametrize(
    "function",
    [
        lambda x: torch.as_strided_scatter(x.T, x[0], (4,), (1,)),
        lambda x: torch.as_strided_copy(x[1:], (2, 2), (1, 2)),
        lambda x: torch.ops.aten._reshape_alias_copy(x.T, (16,), (1,)),
    ],
)
def test_what_depends_on_places_in_memory_runs_eagerly(function):
    with pytest.raises(CaptureError, match="where elements lie in memory"):
        capture(AsModule(function), (normal(4, 4),), {}, torch.device("cpu"))


class Flattening(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.view(-1).sin().view(x.shape))
    backward = staticmethod(lambda ctx, gradient: gradient)


MINDS_STRIDES = {
    "a function": Flattening.apply,
    "a function of a filled tensor": lambda x: Flattening.apply(x.new_ones(4).expand(3, 4).contiguous()) + x,
    "a constant": lambda x: torch.view_as_complex(torch.ones(3, 4, 2)) * x,
    "bits": lambda x: x.view(torch.int32),
    "pairs": lambda x: x.view(torch.complex128),
}


@pytest.mark.parametrize("name", MINDS_STRIDES)
def test_operands_come_as_the_model_laid_them_out(name):
    assert_like_torch(MINDS_STRIDES[name], normal(3, 4))


@pytest.mark.parametrize("training", [False, True])
def test_batch_norm_takes_vectors_at_any_strides(training):
    def norm(x, table):
        statistics = (None, None) if training else table.detach().exp().unbind(1)
        return F.batch_norm(x, *statistics, table[:, 0], table[:, 1], training)

    assert {"channel": 2} in check_rule(norm, normal(4, 6), normal(6, 2), meshes=((2,),))


def test_a_gradient_of_one_sample_may_have_any_stride_there():
    def norm(tensors):
        return [F.batch_norm(tensors[0], None, None, training=True)]

    x, gradient = normal(1, 3, 2, 2).requires_grad_(), normal(2, 2, 1, 3).cos().permute(2, 3, 0, 1)
    _, context = layer_autograd.forward(norm, Autograd((0,), (0,)), [x.detach()])
    expected = torch.autograd.grad(norm([x]), x, gradient.contiguous())
    torch.testing.assert_close(layer_autograd.backward([0], [context, gradient]), list(expected))


@pytest.mark.parametrize("kind", [nn.GRU, nn.LSTM, nn.RNN])
def test_a_recurrent_layers_state_is_contiguous(monkeypatch, kind):
    """cuDNN demands it, and the CPU does not."""

    def invoke(op, arguments, writes=(), stock=operators.invoke):
        seen.extend(state.is_contiguous() for state in operators.tensors_in(arguments.get("hx")))
        return stock(op, arguments, writes)

    seen = []
    monkeypatch.setattr(operators, "invoke", invoke)
    assert_like_torch(kind(3, 4, 2).double(), normal(3, 4, 3))
    assert seen and all(seen)
