"""Whatever Python state `forward` reads, a change of it is honoured: by another program if it can be guarded."""

import argparse
import array
import collections
import contextvars
import ctypes
import dataclasses
import datetime
import enum
import functools
import itertools
import logging
import multiprocessing
import operator
import os
import queue
import random
import sys
import sysconfig
import threading
import time
import types
import warnings
import weakref

import numpy as np
import pytest
import torch
from same_as_ddp import Lambda, batch, loss_of, wrap
from torch import nn

import layerwise
from layerwise.graph.capture import Upcoming, capture

X = batch(0, (3, 4))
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


class Helper:
    gain = 1.0

    def __call__(self):
        return self.gain

    @property
    def doubled(self):
        return 2 * self.gain


class Heir(Helper):
    def __call__(self):
        return super().gain


class Proxy:
    def __init__(self, inner):
        self.inner = inner

    def __getattr__(self, name):
        return getattr(self.inner, name)


class Refusing(dict):
    def update(self, *_):
        raise TypeError

    clear = __setitem__ = __delitem__ = update


@dataclasses.dataclass(slots=True)
class Slotted:
    gain: float = 1.0


def space():
    return types.SimpleNamespace(gain=1.0)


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


def scaling(read):
    return Lambda(lambda m, x: m.layer(x) * read(), layer=nn.Linear(4, 4))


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


def counting():
    counter = itertools.count(1)
    return lambda: next(counter)


def generating():
    numbers = (number for number in range(1, 99))
    return lambda: next(numbers)


def queued():
    numbers = queue.SimpleQueue()
    for number in range(1, 99):
        numbers.put(number)
    return lambda: numbers.get()


def in_an_array(numbers, add=lambda numbers: np.add(numbers, 1, out=numbers)):
    return lambda: (add(numbers), float(numbers[0]))[1]


def in_a_container(items, add):
    return lambda: add(items) or len(items)


COUNTERS = {
    "iterator": counting,
    "generator": generating,
    "queue": queued,
    "NumPy": lambda: in_an_array(np.zeros(1)),
    "bytes": lambda: in_a_container(bytearray(), lambda items: items.append(1)),
    "list": lambda: in_a_container([], lambda items: items.append(1)),
    "set": lambda: in_a_container(set(), lambda items: items.add(len(items))),
    "refusing dict": lambda: in_a_container(Refusing(), lambda items: dict.__setitem__(items, len(items), 1)),
    "method in C": lambda: in_an_array(np.zeros(1), lambda numbers: numbers.fill(numbers.item() + 1)),
    "slots": lambda: functools.partial(lambda held: setattr(held, "gain", held.gain + 1) or held.gain, Slotted(0)),
}


@pytest.mark.parametrize("name", COUNTERS)
def test_a_forward_that_counts_runs_eagerly_and_capture_has_not_counted(name):
    module = scaling(COUNTERS[name]())
    model = wrap(module, X)
    assert model.plan.fallback
    for count in (1, 2, 3):
        torch.testing.assert_close(model(X), module.layer(X) * count)


UNGUARDABLE = {
    "`time`": lambda: time.time(),
    "`perf_counter`": functools.partial(time.perf_counter),
    "`datetime.now`": lambda: datetime.datetime.now().second,
    "`open`": lambda: len(open(__file__).read()),  # noqa: PTH123, SIM115
    "`stat`": lambda: os.path.exists("absent"),  # noqa: PTH110
    "random numbers": lambda: random.Random().random(),
    "a generator": lambda generator=np.random.default_rng(0): generator.random(),  # noqa: B008
    "`urandom`": lambda: np.random.default_rng().random(),
    "`print`": lambda: print("here") or 1,
    "a log": lambda: logging.getLogger("loud").error("here") or 1,
    "tolist": lambda: X.tolist()[0][0],
    "sparse": lambda eye=torch.eye(3).to_sparse(): torch.sparse.mm(eye, X),  # noqa: B008
}


@pytest.mark.filterwarnings("ignore::ResourceWarning", "ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("cause", UNGUARDABLE)
def test_what_cannot_be_guarded_runs_eagerly(cause):
    assert cause in wrap(scaling(UNGUARDABLE[cause]), X).plan.fallback


def test_a_print_happens_once_a_call(capsys):
    model = wrap(scaling(UNGUARDABLE["`print`"]), X)
    model(X), model(X)
    assert capsys.readouterr().out == "here\n" * 2


def test_what_is_not_read_may_change_and_what_the_call_sets_needs_no_guard():
    args, depth, history = argparse.Namespace(gain=2.0, step=0), contextvars.ContextVar("depth"), []

    def forward(m, x):
        token, made = depth.set([m.config["gain"]]), types.SimpleNamespace(rows=[])
        made.rows.append(m.layer(x) * args.gain * depth.get()[0])
        depth.reset(token)
        return made.rows[0] if m.history is not None else x

    module = Lambda(forward, layer=nn.Linear(4, 4), config={"gain": 3, "step": 0}, history=history, step=0)
    upcoming = Upcoming()
    capture(module, (X,), {}, X.device, upcoming=upcoming)
    args.step = module.step = module.config["step"] = 1
    args.gain = float("2")
    history.append(1)
    os.environ["UNREAD_BY_A_TEST"] = "1"
    assert upcoming.guards.hold()
    args.gain = 2
    assert [str(place) for place, _ in upcoming.guards.differences()] == ["'args.gain'"]


def test_a_read_names_the_module_that_made_it():
    holder, upcoming = space(), Upcoming()
    capture(nn.Sequential(nn.Tanh(), scaling(lambda: holder.gain)), (X,), {}, X.device, upcoming=upcoming)
    holder.gain = 2.0
    assert [(place.name, place.module) for place, _ in upcoming.guards.differences()] == [("holder.gain", "1")]


def test_a_change_that_does_not_matter_reuses_the_program():
    holder = space()
    model = wrap(scaling(lambda: min(holder.gain, 1.0)), X)
    for holder.gain in (1.0, 2.0, 3.0):
        model(X)
    assert [program.calls for program in model.programs()] == [3]


def test_a_forward_that_changes_its_state_once_settles_but_not_in_a_dry_run():
    def forward(m, x):
        m.kind = m.kind or "regression"
        return m.layer(x)

    module = Lambda(forward, layer=nn.Linear(4, 4), kind=None)
    model = wrap(module, X)
    assert module.kind is None and not model.plan.fallback
    model(X), model(X)
    assert module.kind == "regression" and [program.calls for program in model.programs()] == [2]


def test_a_first_call_that_differs_from_the_rest_is_not_skipped():
    def forward(m, x):
        gain, m.gain = m.gain, 1
        return m.layer(x) * gain

    module = Lambda(forward, layer=nn.Linear(4, 4), gain=5)
    model = wrap(module, X)
    assert "changes the attribute 'gain'" in model.plan.fallback
    torch.testing.assert_close(model(X), 5 * model(X))


def test_zeros_of_either_sign_and_nan_are_told_apart():
    module = Lambda(lambda m, x, zero: m.layer(x) / zero + 1 / torch.full((), m.zero), layer=nn.Linear(4, 4), zero=0.0)
    model = layerwise.parallelize(module, (X, 0.0), cluster="cpu:1")
    for argument, module.zero in [(0.0, 0.0), (-0.0, 0.0), (0.0, -0.0), (float("nan"), 0.0), (float("nan"), 0.0)]:
        torch.testing.assert_close(model(X, argument), module(X, argument), equal_nan=True)
    assert len(model.programs()) == 4


def test_the_default_dtype_and_an_attribute_of_a_tensor_count():
    def forward(m, x):
        return m.layer(x) * torch.ones(4) * getattr(x, "gain", 1) * getattr(m.layer.weight, "gain", 1)

    module, marked = Lambda(forward, layer=nn.Linear(4, 4)), X.clone()
    model, marked.gain = wrap(module, X), 2
    assert model(X).dtype == torch.float32
    torch.set_default_dtype(torch.float64)
    try:
        assert model(X).dtype == torch.float64
    finally:
        torch.set_default_dtype(torch.float32)
    torch.testing.assert_close(model(marked), module(marked))
    module.layer.weight.gain = 3
    torch.testing.assert_close(model(X), module(X))


def test_modes_of_torch_count():
    class Doubling(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            return func(*args, **(kwargs or {})) * 2 if func is nn.functional.linear else func(*args, **(kwargs or {}))

    module = scaling(lambda: 1 + torch.is_inference_mode_enabled())
    model = wrap(module, X)
    with torch.no_grad():
        plain = model(X)
        with torch.inference_mode():
            torch.testing.assert_close(model(X), 2 * plain)
        with pytest.warns(layerwise.FallbackWarning, match="under Doubling"), Doubling():
            output = model(X)
        torch.testing.assert_close(output, 2 * plain)


def test_changes_to_arguments_reach_the_caller_and_keep_the_plan():
    def forward(m, batch, notes):
        hidden = m.layer(batch.pop("x"))
        batch["lists"][0].append(hidden.square().mean())
        notes.gain = "seen"
        return hidden.sin()

    def call(model):
        labels, notes = torch.ones(1), Slotted()
        given = {"x": X, "labels": labels, "lists": [penalties := [0]]}
        module.zero_grad()
        (loss_of(model(given, notes)) + sum(penalties)).backward()
        assert list(given) == ["labels", "lists"] and given["labels"] is labels and notes.gain == "seen"
        return module.layer.weight.grad

    module = Lambda(forward, layer=nn.Linear(4, 4))
    with warnings.catch_warnings(action="error", category=layerwise.FallbackWarning):
        model = layerwise.parallelize(module, ({"x": X, "lists": [[]]}, Slotted()), cluster="cpu:1")
        torch.testing.assert_close(call(model), call(module))


class Scripted(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.gain = nn.Linear(4, 4), 1.0

    def forward(self, x):
        return self.layer(x) * self.gain


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_an_attribute_of_a_scripted_module_is_honoured():
    module = nn.Sequential(torch.jit.script(Scripted()), torch.jit.trace(nn.Linear(4, 4), X))
    model = wrap(module, X)
    for module[0].gain in (1.0, 1.0, 2.0):
        torch.testing.assert_close(model(X), module(X))
    assert [program.calls for program in model.programs()] == [2, 1]


def test_a_fault_inside_capture_ends_in_a_correct_run(monkeypatch):
    monkeypatch.setattr("layerwise.graph.capture.analyse", lambda graph: {}["absent"])
    module = nn.Linear(4, 4)
    with pytest.warns(layerwise.FallbackWarning, match="capturing it fails with KeyError"):
        torch.testing.assert_close(wrap(module, X)(X), module(X))
    assert sys.getprofile() is None and "getattr" not in globals()


def test_a_profiler_goes_on_after_a_capture():
    import cProfile

    with cProfile.Profile() as profile:
        capture(nn.Linear(4, 4), (X,), {}, X.device)
        space()
    assert any(getattr(entry.code, "co_name", "") == "space" for entry in profile.getstats())


def test_a_change_is_seen_after_python_has_specialised_the_code_that_makes_it():
    holder, table = Helper(), {"gain": 1.0}
    holder.gain = 1.0

    def write(gain):
        holder.gain = gain

    capture(scaling(lambda: holder.gain * table.get("gain", 1)), (X,), {}, X.device, upcoming=(upcoming := Upcoming()))
    for _ in range(200):
        write(2.0)
        assert not upcoming.guards.hold()
        write(1.0)
        assert upcoming.guards.hold()
    table.clear()
    assert not upcoming.guards.hold()
    table.update({"gain": 1.0})
    assert upcoming.guards.hold()


@pytest.mark.parametrize(
    "change",
    [
        lambda p: p.requires_grad_(False),
        lambda p: setattr(p, "data", p.data.t()),
        lambda p: setattr(p, "data", p.double()),
    ],
)
def test_a_parameters_form_is_guarded(change):
    module = nn.Linear(4, 2)
    capture(module, (X,), {}, X.device, upcoming=(upcoming := Upcoming()))
    module.weight.data = module.weight.data.t().contiguous().t()
    assert upcoming.guards.hold()
    change(module.weight)
    assert not upcoming.guards.hold()
