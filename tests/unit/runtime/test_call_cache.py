"""The cache of programs is bounded, and calls that never come again cannot keep it capturing."""

import warnings
from unittest import mock

import pytest
import torch
from same_as_ddp import Lambda, wrap
from torch import nn

import layerwise
from layerwise.runtime.module import call_cache
from layerwise.runtime.module.call_cache import building

X = torch.ones(3, 4)


@pytest.fixture
def call():
    """`call(word)` makes a call that reads `word`, and says whether a program of the whole model served it."""
    module = Lambda(lambda m, x: m.layer(x) * len(m.word), layer=nn.Linear(4, 4), word="")
    model = wrap(module, X)
    programs = model._router.server.programs

    def call(word):
        module.word, before = word, sum(runner.calls for runner in programs.runners())
        torch.testing.assert_close(model(X), module(X))
        assert len(programs.entries) <= 4
        return programs.entries[-1].guards.hold() and sum(runner.calls for runner in programs.runners()) != before

    with (
        mock.patch.multiple(call_cache, MOST_ENTRIES=4, MOST_OF_A_KIND=2, HALF_LIFE_CALLS=64),
        mock.patch.object(building, "capture", side_effect=building.capture) as call.captures,
        warnings.catch_warnings(action="ignore", category=layerwise.FallbackWarning),
    ):
        call.whole = lambda: sum(each.args[0] is module for each in call.captures.call_args_list)
        yield call


def test_the_first_calls_are_taken_at_once_and_later_ones_when_they_come_again(call):
    assert [call(word) for word in ("a", "bb", "ccc", "ccc", "ccc", "a")] == [True, True, False, False, True, True]


def test_calls_that_never_come_again_are_not_captured(call):
    for count in range(100):
        call("x" * count)
    assert call.whole() == 2


def test_more_calls_in_turn_than_there_is_room_for_do_not_evict_each_other(call):
    for step in range(200):
        call("x" * (step % 7))
    assert call.whole() == 4


def test_a_call_that_has_become_common_takes_the_place_of_one_that_no_longer_comes(call):
    for step in range(24):
        call("x" * (step % 4))
    served = [call("new word") for _ in range(12)]
    assert not served[0] and served[-1] and call.whole() == 5
