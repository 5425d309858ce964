"""Which changes of state need another program, which do not, and which a call may make itself."""

import argparse
import contextvars
import os
import sys
import types
import warnings

import pytest
import torch
from holders import Helper, Slotted, X, scaling, space
from same_as_ddp import Lambda, loss_of, wrap
from torch import nn

import layerwise
from layerwise.graph.capture import Upcoming, capture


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
