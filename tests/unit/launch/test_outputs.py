"""The option `outputs`."""

import collections
import copy
import dataclasses
import types

import pytest
import torch
from beside_ddp import counting
from same_as_ddp import Lambda, assert_close, assert_same_gradients, batch, wrap
from torch import nn

from layerwise import LayerwiseError, Plan, find_plan, train_step
from layerwise.graph.capture.selection import selected
from layerwise.launch.commands.flags import parse_outputs

Pair = collections.namedtuple("Pair", "loss extra")


@dataclasses.dataclass(frozen=True)
class Frozen:
    loss: torch.Tensor
    extra: torch.Tensor


def network(form=dict):
    def forward(m, x):
        hidden = m.body(x)
        return form(loss=hidden.square().mean(), extra=m.side(hidden))

    return Lambda(forward, body=nn.Linear(4, 6), side=nn.Linear(6, 5000))


def trains_on_the_loss_alone(form, key, read, eagerly):
    plain, x = network(form), batch(0, (3, 4))
    model = wrap(copy.deepcopy(plain), x, outputs=(key,))
    if eagerly:
        model.module.register_forward_hook(counting())
    output, wanted = model(x), plain(x)
    assert type(output) is type(wanted) and read(output)[1] is None
    assert_close(read(output)[0], read(wanted)[0], "loss")
    read(output)[0].backward()
    read(wanted)[0].backward()
    assert_same_gradients(model, plain)
    with torch.no_grad():
        assert_close(read(model(x))[1], read(wanted)[1], "without gradients")
    assert_close(read(model.eval()(x))[1], read(wanted)[1], "in evaluation")
    assert read(model.train()(x))[1] is None


def each_form():
    for case in [
        (dict, "loss", lambda out: (out["loss"], out["extra"])),
        (lambda loss, extra: [loss, extra], -2, tuple),
        (Pair, "loss", tuple),
        (Frozen, 0, lambda out: (out.loss, out.extra)),
        (types.SimpleNamespace, "loss", lambda out: (out.loss, out.extra)),
    ]:
        trains_on_the_loss_alone(*case, eagerly=False)
    trains_on_the_loss_alone(Pair, 0, tuple, eagerly=True)


def test_other_outputs_are_none_in_training_only(ranks):
    ranks(2).run(each_form)


def test_the_loss_of_a_step_sees_what_the_loop_would():
    def loss(model, x):
        output = model(x)
        return output["loss"] if output["extra"] is None else output["extra"].sum()

    plain, x = network(), batch(0, (3, 4))
    model = wrap(copy.deepcopy(plain), x, outputs=("loss",))
    step = train_step(model, torch.optim.SGD(model.parameters(), 0.1), loss)
    assert_close(step([x]), plain(x)["loss"], "loss", 1e-6)
    assert [runner.program.graph.skeleton for runner in model.programs()] == [None]  # it ran as one program


def test_a_hugging_face_output_keeps_its_positions():
    from transformers.modeling_outputs import CausalLMOutput

    whole = CausalLMOutput(torch.ones(()), torch.ones(2))
    output = selected(whole, ["logits"])
    assert output.loss is output["loss"] is output[0] is None and output[1] is output.logits is whole.logits
    assert whole.loss is not None


def plan_for(form=dict, **options):
    return find_plan(network(form), (torch.ones(64, 4),), cluster="cpu:2", **options)


def test_a_plan_counts_only_what_is_read_and_stores_that(tmp_path):
    whole, plan = plan_for(), plan_for(outputs="loss")
    assert [layer["name"] for layer in whole.layers] == [*(layer["name"] for layer in plan.layers), "side"]
    assert plan.peak_bytes < whole.peak_bytes - 64 * 5000 * 4
    plan.save(tmp_path / "plan.json")
    assert Plan.load(tmp_path / "plan.json").options["outputs"] == ["loss"]
    with pytest.raises(LayerwiseError, match="outputs must be a list of keys or positions"):
        Plan.from_dict(plan.to_dict() | {"options": {"outputs": [1.5]}})


@pytest.mark.parametrize(
    ("form", "keys", "message"),
    [
        (dict, ("los",), "names 'los', but the dict that this call returns has 'loss', 'extra'"),
        (Pair, (2,), "names 2, but the Pair"),
        (lambda loss, extra: loss, (0,), "returns a tensor"),
        (dict, (), "must be keys or positions"),
        (dict, (True,), "must be keys or positions"),
    ],
)
def test_keys_that_cannot_be_met_are_refused(form, keys, message):
    with pytest.raises(LayerwiseError, match=message):
        plan_for(form, outputs=keys)


def test_the_flag_takes_keys_and_positions():
    assert parse_outputs(["loss, 2", "-1"]) == ["loss", 2, -1]
    with pytest.raises(LayerwiseError, match="empty key"):
        parse_outputs(["loss,"])
