from pathlib import Path

import pytest
from same_as_ddp import assert_same_gradients, batch, ddp_backward, loss_of, rank, train_both
from unit.samples.plan_model import build

import layerwise
from layerwise import LayerwiseError, Plan

SAMPLE = Path(__file__).parents[2] / "unit" / "samples" / "plan_format_1.json"


def train_under_the_sample():
    model = train_both(build(), plan=SAMPLE, steps=2)
    return tuple(model.module[5].weight.to_local().shape)


def test_a_plan_of_the_released_format_trains_as_ddp(ranks):
    assert ranks(2).run(train_under_the_sample) == [(8, 144)] * 2


def run_edited_plans():
    plan, module, plain = Plan.load(SAMPLE), build(), build()
    plain.load_state_dict(module.state_dict())
    plan.layers[-1]["split"] = {"height": 2}
    with pytest.raises(LayerwiseError, match="its axes give"):
        layerwise.parallelize(module, (batch(0),), plan=plan)
    plan.layers[-1]["axes"] = ["height"]
    with pytest.warns(layerwise.FallbackWarning, match="Layer '7' cannot be split"):
        model = layerwise.parallelize(module, (batch(0),), plan=plan)
        loss_of(model(batch(rank()))).backward()
    ddp_backward(plain, [batch(0), batch(1)])
    assert_same_gradients(model, plain)
    return True


def test_an_edit_that_cannot_run_is_not_passed_over(ranks):
    assert all(ranks(2).run(run_edited_plans))
