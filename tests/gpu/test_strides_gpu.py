"""CUDA kernels that refuse some strides get operands that they take."""

import copy
import random
import warnings

import pytest
import torch
from same_as_ddp import Lambda, assert_same_gradients, batch, ddp_backward, loss_of, train_both, wrap
from torch import nn

import layerwise
from layerwise.runtime.cuda.arenas import Launcher

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
SHAPE = (5, 4, 8)  # steps, samples, channels


def from_zeros(m, x):
    """The state is a filled tensor, which a program holds with strides of 0."""
    return m.encoder(m.recurrent(x)[0])


def from_input(m, x):
    """A split of the samples cuts this state across its rows."""
    state = x[:2].tanh()
    return m.encoder(m.recurrent(x, (state, state) if isinstance(m.recurrent, nn.LSTM) else state)[0])


def model_of(kind, forward):
    torch.manual_seed(0)
    return Lambda(forward, recurrent=kind(8, 8, 2), encoder=nn.TransformerEncoderLayer(8, 2, 16, dropout=0)).cuda()


def train(kind, forward, options):
    train_both(model_of(kind, globals()[forward]), SHAPE, steps=2, **options)


@pytest.mark.parametrize("forward", ["from_zeros", "from_input"])
@pytest.mark.parametrize("kind", [nn.GRU, nn.LSTM])
@pytest.mark.parametrize(
    "options", [{"strategy": "data"}, {"replicas": 1, "pin": {"recurrent": {"sample": 2}}}], ids=str
)
def test_cudnn_gets_a_contiguous_state(ranks, kind, forward, options):
    ranks(2, cuda=True).run(train, kind, forward, options)


def test_a_gru_before_an_encoder_when_fused():
    plain, x = model_of(nn.GRU, from_zeros).double(), batch(0, SHAPE, "cuda").double()
    with warnings.catch_warnings(action="ignore", category=layerwise.FallbackWarning):  # cuDNN's may not compile
        model = wrap(copy.deepcopy(plain), x, fuse=True)
        loss_of(model(x)).backward()
    ddp_backward(plain, [x])
    assert_same_gradients(model, plain)


def test_the_readers_of_every_weights_gradient_wait_for_cudnn(monkeypatch):
    """They all lie in one buffer."""
    delays = random.Random(0)
    monkeypatch.setattr(Launcher, "before_kernel", lambda _: torch.cuda._sleep(delays.choice([0, 0, 10**6])))
    module = Lambda(lambda m, x: m.recurrent(x)[0], recurrent=nn.LSTM(8, 8, 2)).cuda().double()
    model = wrap(copy.deepcopy(module), batch(0, SHAPE, "cuda").double(), streams=8, fragments=2)
    for step in range(5):
        model.release_graphs()
        loss_of(model(x := batch(step, SHAPE, "cuda").double())).backward()
        ddp_backward(module, [x])
        assert_same_gradients(model, module)
