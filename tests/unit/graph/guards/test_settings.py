"""Whatever Python state `forward` reads, a change of it is honoured: by another program if it can be guarded."""

import argparse
import array
import collections
import contextvars
import ctypes
import dataclasses
import enum
import functools
import itertools
import logging
import multiprocessing
import operator
import os
import sys
import sysconfig
import threading
import types
import warnings
import weakref

import numpy as np
import pytest
import torch
from holders import Helper, Refusing, Slotted, X, scaling, space
from same_as_ddp import wrap
from torch import nn

import layerwise

GAIN = 1.0
SETTINGS = {}


def setting(make):
    """`make()` gives a function that reads the gain, and one that sets it."""
    SETTINGS[make.__name__] = make
    return make


def attribute(holder, read=lambda holder: holder.gain, name="gain"):
    return lambda: read(holder), functools.partial(setattr, holder, name)


def item(holder, key, read=None):
    return (lambda: read(holder)) if read else (lambda: holder[key]), functools.partial(holder.__setitem__, key)


class Heir(Helper):
    def __call__(self):
        return super().gain


class Mapped:
    """Like a config of transformers. What its methods have attached to them is none of the call's business."""

    def __getattribute__(self, name):
        return super(Mapped, self).__getattribute__(name)  # noqa: UP008

    __getattribute__.elsewhere = types.SimpleNamespace(numbers=itertools.count())


class Proxy:
    def __init__(self, inner):
        self.inner = inner

    def __getattr__(self, name):
        return getattr(self.inner, name)


def in_a_module(read):
    module = sys.modules["settings_of_a_test"] = types.ModuleType("settings_of_a_test")
    return read, functools.partial(setattr, module, "gain")


def imports():
    from settings_of_a_test import gain

    return gain


def matches(holder):
    match holder:
        case Helper(gain=gain):
            return gain


def through(wrap, read):
    holder = Helper()
    wrapped = wrap(holder)
    return lambda: read(wrapped), functools.partial(setattr, holder, "gain")


SETTINGS |= {
    "namespace": lambda: attribute(argparse.Namespace()),
    "slots": lambda: attribute(Slotted()),
    "callable": lambda: attribute(Helper(), lambda h: h()),
    "property": lambda: attribute(Helper(), lambda h: h.doubled),
    "class": lambda: attribute(type("Own", (), {})),
    "type of": lambda: through(lambda h: h, lambda h: h.gain + type(h).gain),
    "super": lambda: (Heir(), functools.partial(setattr, Helper, "gain")),
    "function's attribute": lambda: attribute(lambda: None),
    "thread-local": lambda: attribute(threading.local()),
    "enum": lambda: attribute(enum.Enum("Mode", "A").A),
    "ctypes": lambda: attribute(ctypes.c_double(), lambda h: h.value, "value"),
    "shared value": lambda: attribute(multiprocessing.Value("d"), lambda h: h.value, "value"),
    "getattr": lambda: attribute(space(), lambda h: getattr(h, "".join(["ga", "in"]), 5)),
    "reduce": lambda: through(Proxy, lambda h: functools.reduce(getattr, ["inner", "gain"], h)),
    "attrgetter": lambda: attribute(space(), operator.attrgetter("gain")),
    "own attrgetter": lambda: attribute(space(), lambda h: operator.attrgetter("gain")(h)),
    "vars": lambda: attribute(space(), lambda h: vars(h)["gain"]),
    "__dict__": lambda: attribute(space(), lambda h: h.__dict__.get("gain")),
    "asdict": lambda: attribute(Slotted(), lambda h: dataclasses.asdict(h)["gain"]),
    "copy": lambda: attribute(space(), lambda h: __import__("copy").copy(h).gain),
    "deepcopy": lambda: attribute(Mapped(), lambda h: __import__("copy").deepcopy(h).gain),
    "eval": lambda: attribute(space(), lambda h: eval("h.gain")),
    "match": lambda: attribute(Helper(), matches),
    "either": lambda: attribute(space(), lambda h: (h if X.ndim else Helper).gain),
    "__getattr__": lambda: through(Proxy, lambda h: h.gain),
    "bound method": lambda: through(lambda h: h.__call__, lambda h: h()),
    "weak reference": lambda: through(weakref.ref, lambda h: h().gain),
    "weak proxy": lambda: through(weakref.proxy, lambda h: h.gain),
    "partial": lambda: through(lambda h: functools.partial(Helper.__call__, h), lambda h: h()),
    "partial of getattr": lambda: through(lambda h: functools.partial(getattr, h, "gain"), lambda h: h()),
    "table of functions": lambda: through(lambda h: {"a": [lambda: h.gain]}, lambda t: t["A".lower()][0]()),
    "comprehension": lambda: through(lambda h: [h], lambda hs: sum([h.gain * 1 for h in hs])),
    "generator": lambda: through(lambda h: (h,), lambda hs: sum(h.gain for h in (each for each in hs))),
    "default argument": lambda: through(lambda h: lambda h=h: h.gain, lambda f: f()),
    "under no_grad": lambda: through(lambda h: torch.no_grad()(lambda: h.gain), lambda f: f()),
    "namedtuple": lambda: through(collections.namedtuple("Pair", "first"), lambda pair: pair.first.gain),
    "in new containers": lambda: through(lambda h: h, lambda h: (lambda **k: k["a"][0].gain)(a=[h])),
    "owner": lambda: attribute(nn.Identity()),
    "long list": lambda: item([0.0] * 5000, 4321, lambda h: h[len(h) - 679]),
    "deque": lambda: item(collections.deque([0.0]), 0),
    "ChainMap": lambda: item(collections.ChainMap({}, {}), "gain"),
    "dict.get": lambda: item({}, "gain", lambda h: h.get("gain", 5)),
    "NumPy": lambda: item(np.zeros(4), 2, lambda h: float(h[2])),
    "NumPy's sum": lambda: item(np.zeros(4), 2, lambda h: float(h.T.sum())),
    "from_numpy": lambda: item(np.zeros(4, np.float32), 2, torch.from_numpy),
    "array": lambda: item(array.array("d", [0]), 0),
    "optimizer": lambda: item(torch.optim.SGD([torch.ones(1)]).param_groups[0], "lr"),
    "global": lambda: (lambda: GAIN, lambda gain: globals().update(GAIN=gain)),
    "local import": lambda: in_a_module(imports),
    "sys.modules": lambda: in_a_module(lambda: sys.modules["settings_of_a_test"].gain),
    "environment": lambda: (
        lambda: float(os.getenv("GAIN_OF_A_TEST")),
        lambda g: os.environ.update(GAIN_OF_A_TEST=str(g)),
    ),
}


@setting
def context_variable():
    variable = contextvars.ContextVar("gain")
    return functools.partial(variable.get), variable.set


@setting
def deep_config():
    leaf = config = {}
    for _ in range(9):
        config = types.SimpleNamespace(inner=[{"a": config}])

    def read():
        place = config
        while not isinstance(place, dict):
            place = place.inner[0]["a"]
        return place["gain"]

    return read, functools.partial(leaf.__setitem__, "gain")


@setting
def installed_global():
    names = {}
    exec(compile("def read(): return GAIN", f"{sysconfig.get_path('purelib')}/project.py", "exec"), names)
    return names["read"], lambda gain: names.update(GAIN=gain)


@setting
def table_of_globals():
    names = {}
    exec("def read(): return globals()['gain'.upper()]", names)
    return names["read"], lambda gain: names.update(GAIN=gain)


@setting
def cached_settings():
    settings = functools.cache(Helper)
    return lambda: settings().gain, lambda gain: setattr(settings(), "gain", gain)


@setting
def cached_method():
    owner = type("Own", (), {"settings": functools.cache(lambda _: Helper())})()
    return lambda: owner.settings().gain, lambda gain: setattr(owner.settings(), "gain", gain)


@setting
def cleared_cache():
    source = {}
    read = functools.lru_cache(4)(lambda: source["gain"])
    return read, lambda gain: (source.update(gain=gain), read.cache_clear(), read())


@setting
def scheduler():
    schedule = torch.optim.lr_scheduler.StepLR(torch.optim.SGD([torch.ones(1)]), 1)
    return lambda: schedule.get_last_lr()[0], lambda gain: setattr(schedule, "_last_lr", [gain])


@setting
def replaced_method():
    helper = type("Own", (), {})()
    return lambda: helper(), lambda gain: setattr(type(helper), "__call__", lambda _: gain)


@setting
def length():
    items = []
    return lambda: len(items), lambda gain: items.__setitem__(slice(None), [0] * int(gain))


@setting
def frozen_dict():
    config = Refusing()
    return lambda: sum(config.values()), functools.partial(dict.__setitem__, config, "gain")


@setting
def log_level():
    log = logging.getLogger("a test's own")
    return lambda: 1 + log.isEnabledFor(10) + log.isEnabledFor(20), lambda gain: log.setLevel(int(30 - 10 * gain))


@setting
def switch_of_torch():
    return lambda: 1 + torch.backends.cudnn.benchmark, lambda gain: setattr(
        torch.backends.cudnn, "benchmark", gain == 1
    )


@pytest.mark.parametrize("name", SETTINGS)
def test_a_setting_is_honoured_and_keeps_the_plan(name):
    read, write = SETTINGS[name]()
    write(1.0)
    module = scaling(read)
    with warnings.catch_warnings(action="error", category=layerwise.FallbackWarning):
        model = wrap(module, X)
        for gain in (1.0, 1.0, 2.0, 1.0, 0.0):
            write(gain)
            torch.testing.assert_close(model(X), module(X))
    assert len(model.programs()) <= 3
