"""The objects that a call makes are built anew for every call, and those that it takes are changed as it would."""

import collections
import types

import pytest
import torch
from same_as_ddp import Lambda, batch, wrap
from torch import nn

import layerwise
from layerwise.errors import CaptureError
from layerwise.graph.capture import capture

X = batch(0, (3, 4))
pytestmark = pytest.mark.filterwarnings("error::layerwise.FallbackWarning")


class Store:
    """Like a cache of keys and values."""

    def __init__(self, settings):
        self.settings, self.kind, self.rows = settings, Row, []

    def add(self, x):
        self.rows.append(self.kind(self, torch.cat([torch.tensor([]), x])))


class Row:
    __slots__ = ("keys", "owner", "unset")

    def __init__(self, owner, keys):
        self.owner, self.keys = owner, keys


class Frozen(collections.OrderedDict):
    def __init__(self, x):
        super().__setitem__("x", x)
        self.extra = x + 1

    def __setitem__(self, *_):
        raise TypeError


def returning(make):
    return Lambda(lambda m, x: make(m, m.layer(x)), layer=nn.Linear(4, 4), settings=types.SimpleNamespace())


def test_an_object_keeps_its_class_links_and_gradients_and_can_be_used_afterwards():
    def make(m, y):
        store = Store(m.settings)
        store.add(y), store.add(y.sin())
        return store, {"again": store}

    module = returning(make)
    model = wrap(module, X)
    (first, rest), (second, _), (plain, _) = model(X), model(2 * X), module(X)
    assert rest["again"] is first is first.rows[1].owner and first.settings is module.settings
    assert not hasattr(first.rows[0], "unset")
    first.add(X)
    assert (len(first.rows), len(second.rows)) == (3, 2)
    torch.testing.assert_close(second.rows[0].keys, module.layer(2 * X))
    wanted = torch.autograd.grad(plain.rows[1].keys.sum(), module.layer.weight)
    first.rows[1].keys.sum().backward()
    torch.testing.assert_close((module.layer.weight.grad,), wanted)
    assert all(layer.has_rule for layer in model.programs()[0].program.source.layers)


CONTAINERS = {
    "namespace": (lambda y: types.SimpleNamespace(y=y), lambda made: made.y),
    "defaultdict": (lambda y: collections.defaultdict(int, y=y), lambda made: made["y"] + made["absent"]),
    "deque": (lambda y: collections.deque([y, {1, 2}]), lambda made: made.popleft() * sum(made.pop())),
    "refusing dict": (Frozen, lambda made: made["x"] * made.extra),
    "distribution": (lambda y: torch.distributions.Normal(y, 2, validate_args=False), lambda made: made.log_prob(X)),
    "twice": (lambda y: [y, y], lambda made: made[0] * (made[0] is made[1])),
}


@pytest.mark.parametrize("name", CONTAINERS)
def test_containers_are_rebuilt(name):
    make, read = CONTAINERS[name]
    module = returning(lambda m, y: make(y))
    got, want = wrap(module, X)(X), module(X)
    assert type(got) is type(want)
    torch.testing.assert_close(read(got), read(want))


class Cache:
    def __init__(self):
        self.layers = [Layer(), Layer()]


class Layer:
    def extend(self, y):
        self.keys = torch.cat([self.keys, y]) if hasattr(self, "keys") else y
        return self.keys


def cached(m, x, cache):
    return cache.layers[1].extend(m.layer(x)).sum(0), cache


def test_an_object_among_the_arguments_is_updated_and_stays_the_callers_own():
    def twice(model):
        layers = (cache := Cache()).layers.copy()
        module.zero_grad()
        (_, first), (total, second) = model(X, cache), model(2 * X, cache)
        total.square().sum().backward()
        assert first is second is cache and cache.layers == layers and not vars(layers[0])
        return total, layers[1].keys, module.layer.weight.grad

    module = Lambda(cached, layer=nn.Linear(4, 4))
    model = layerwise.parallelize(module, (X, Cache()), cluster="cpu:1")
    torch.testing.assert_close(twice(model), twice(module))
    assert len(model.programs()) == 2


def test_an_argument_whose_identity_could_matter_is_refused():
    module, twins = Lambda(lambda m, x, layer: x * (layer is m.default), default=Layer()), Cache()
    with pytest.raises(CaptureError, match="takes a Layer, which may be the one that it has as 'default'"):
        capture(module, (X, Layer()), {}, X.device)
    twins.layers[0] = twins.layers[1]
    with pytest.raises(CaptureError, match="the same Layer in two places"):
        capture(Lambda(cached, layer=nn.Linear(4, 4)), (X, twins), {}, X.device)


class Closing:
    def __del__(self):
        pass


@pytest.mark.parametrize("make", [lambda m, y: lambda: y, lambda m, y: iter([y]), lambda m, y: Closing()])
def test_what_cannot_be_built_again_is_refused(make):
    with pytest.raises(CaptureError, match="cannot be built again"):
        capture(returning(make), (X,), {}, X.device)
