"""What the profiler times, keeps and reports. Its clock is a script, so no test depends on the machine's speed."""

import itertools
from unittest import mock

import pytest
import torch
from torch import nn

from layerwise import find_plan
from layerwise.cost_model.cluster.file import load_cluster
from layerwise.cost_model.measure.profiler import Profiler
from layerwise.cost_model.simulate.compute import ComputeModel, Times, work_of
from layerwise.graph.capture import capture
from layerwise.program.build import place

CPU = torch.device("cpu")
QUICK = Times(1e-3, 2e-3)


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("LAYERWISE_CACHE", str(tmp_path))
    return tmp_path


def placed(*layers, strategy="data"):
    model, args = nn.Sequential(*layers), (torch.ones(4, 8),)
    plan = find_plan(model, args, cluster="cpu:2", strategy=strategy)
    return place(capture(model, args, {}, CPU), plan.choices)


def new_profiler(fused=False):
    return Profiler(CPU, ComputeModel(load_cluster("cpu:2").device, fused), False, lambda items, _: items)


def times_of(profiler, step):
    return profiler.model.times(step.layer, work_of(step.layer, step.split, step.mesh, step.replicas))


def runs_in(profiler, steps, readings=(QUICK,)):
    """How many runs it takes to measure `steps`, if the runs last as long as `readings` in turn."""
    with mock.patch.object(profiler, "_run_on_cpu", side_effect=itertools.cycle(readings)) as run:
        profiler.measure(steps)
    return run.call_count


def test_the_first_run_and_an_outlier_do_not_count():
    (step,), profiler = placed(nn.Linear(8, 8)), new_profiler()
    readings = [Times(0.02, 0.02), *(Times(n / 1000, n / 500) for n in (3, 900, 1, 2, 4))]
    assert runs_in(profiler, [step], readings) == 6
    assert times_of(profiler, step) == (0.003, 0.006)


def test_a_slow_layer_runs_three_times():
    assert runs_in(new_profiler(), placed(nn.Linear(8, 8)), [Times(1, 2)]) == 3


def test_equal_layers_are_timed_once_and_another_split_again():
    layers, profiler = [nn.Linear(8, 8) for _ in range(4)], new_profiler()
    steps = placed(*layers)[1:]  # the first needs no gradient of its input
    assert runs_in(profiler, steps) == 6
    assert [times_of(profiler, step) for step in steps] == [QUICK] * 3
    assert not profiler.measure(steps)
    assert runs_in(profiler, placed(*layers, strategy="model")[1:2]) == 6


def test_the_cache_serves_the_same_settings_only():
    steps = placed(nn.Linear(8, 8))
    runs_in(new_profiler(), steps)
    later = new_profiler()
    assert runs_in(later, steps) == 0 and times_of(later, steps[0]) == QUICK
    assert runs_in(new_profiler(fused=True), steps) == 6


@pytest.mark.parametrize("damage", ["{", "[]", '{"a": 1}', '{"a": ["x", "y"]}'])
def test_a_damaged_cache_is_measured_again(cache, damage):
    steps = placed(nn.Linear(8, 8))
    runs_in(new_profiler(), steps)
    (path,) = cache.rglob("layers-*.json")
    path.write_text(damage)
    assert [runs_in(new_profiler(), steps) for _ in range(2)] == [6, 0]


def test_a_cache_that_cannot_be_written_stops_nothing(cache, monkeypatch):
    (cache / "file").touch()
    monkeypatch.setenv("LAYERWISE_CACHE", str(cache / "file" / "cache"))
    (step,), profiler = placed(nn.Linear(8, 8)), new_profiler()
    runs_in(profiler, [step])
    assert times_of(profiler, step) == QUICK


def test_a_layer_that_fails_keeps_its_estimate():
    (failing, other), profiler = placed(nn.Linear(8, 8), nn.Tanh()), new_profiler()
    estimate = times_of(profiler, failing)
    runs_in(profiler, [failing, other], [RuntimeError("out of memory"), *[QUICK] * 6])
    assert (times_of(profiler, failing), times_of(profiler, other)) == (estimate, QUICK)


def test_real_layers_run_both_ways_and_leave_the_users_random_numbers():
    steps, profiler = placed(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Dropout(), strategy="model"), new_profiler()
    state = torch.get_rng_state()
    with torch.no_grad():
        assert profiler.measure(steps)
    assert len(profiler.model.measured) == len(steps)
    assert torch.equal(state, torch.get_rng_state())
