"""A `forward` that counts, or reads what cannot be guarded, runs eagerly, and capture leaves no trace in it."""

import datetime
import functools
import itertools
import linecache
import logging
import os
import queue
import random
import time

import numpy as np
import pytest
import torch
from holders import Refusing, Slotted, X, scaling
from same_as_ddp import Lambda, wrap
from torch import nn

import layerwise
from layerwise.graph.capture import capture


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


def counts(m, x):
    y = m.layer(x)
    m.calls += 1
    return y


def draws(m, x):
    y = m.layer(x)
    return y * random.random()


@pytest.mark.parametrize(("forward", "text"), [(counts, "m.calls += 1"), (draws, "return y * random.random()")])
def test_a_change_of_state_is_refused_with_its_line(forward, text):
    with pytest.raises(layerwise.errors.CaptureError) as refusal:
        capture(Lambda(forward, layer=nn.Linear(4, 4), calls=0), (X,), {}, X.device)
    assert linecache.getline(*refusal.value.line).strip() == text
