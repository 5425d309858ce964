"""A user's own rules: `check_rule` passes a right one and names what is wrong with the others."""

import pytest
import torch
from torch import Tensor, nn

import layerwise
from layerwise import LayerwiseError, Rule, Span, check_rule
from layerwise.graph.factors import RULES
from layerwise.graph.kernels import compact_pool


@torch.library.custom_op("layerwise_tests::difference", mutates_args=())
def difference(x: Tensor) -> Tensor:
    return x[:, 1:] - x[:, :-1]


difference.register_fake(lambda x: x.new_empty(x.shape[0], x.shape[1] - 1))
difference.register_autograd(lambda _, g: nn.functional.pad(g, (1, 0)) - nn.functional.pad(g, (0, 1)))
OPERATOR = torch.ops.layerwise_tests.difference
X = torch.randn(3, 8, dtype=torch.float64, generator=torch.Generator().manual_seed(0))


@pytest.fixture
def register():
    yield layerwise.rule(OPERATOR)
    RULES.pop(OPERATOR, None)


def with_halo(a, shapes):
    return Rule({a.x: ["sample", Span("width", first=0, last=1)]}, [["sample", "width"]])


def test_a_right_rule_passes_and_the_planner_uses_it(register):
    register(with_halo)
    assert {"sample": 2, "width": 2} in check_rule(difference, X)

    class Model(nn.Linear):
        def forward(self, x):
            return difference(super().forward(x))

    plan = layerwise.find_plan(Model(8, 8), (X.float(),), cluster="cpu:2", replicas=1, pin={"*": {"width": 2}})
    assert [layer["split"] for layer in plan.layers if layer["op"] == "difference"] == [{"width": 2}]


def test_a_rule_may_be_registered_for_the_custom_op_itself():
    layerwise.rule(difference)(with_halo)
    try:
        assert {"width": 3} in check_rule(difference, X)
    finally:
        RULES.pop(OPERATOR.default)


def test_an_operator_without_a_rule_is_named():
    with pytest.raises(LayerwiseError, match="No rule covers this call of difference"):
        check_rule(difference, X)


WHOLE = ["sample", None]
FAULTS = {
    "a shard gives": lambda a: Rule({a.x: ["sample", Span("width", last=2)]}, [["sample", "width"]]),
    "result 0 differs": lambda a: Rule({a.x: WHOLE}, [WHOLE], lambda shard, a: difference(a.x).flip(0)),
    "the gradient of operand 0 differs": lambda a: Rule(
        {a.x: WHOLE}, [WHOLE], lambda shard, a: difference(2 * a.x - a.x.detach())
    ),
    "gives 1 dims": lambda a: Rule({a.x: ["sample"]}, [WHOLE]),
    "over dims of sizes": lambda a: Rule({a.x: ["sample", "width"]}, [["sample", "width"]]),
    "describes 0 results": lambda a: Rule({a.x: WHOLE}),
    "no size for factor": lambda a: Rule({a.x: ["sample", Span("width", 2)]}, [WHOLE]),
    "overlap": lambda a: Rule({a.x: WHOLE}, [["sample", Span("width", last=1)]], sizes={"width": 6}),
    "AttributeError": lambda a: a.misspelt,
    "returns list": lambda a: [],
}


@pytest.mark.parametrize("message", FAULTS)
def test_a_wrong_rule_is_refused(register, message):
    register(lambda a, shapes: FAULTS[message](a))
    with pytest.raises(LayerwiseError, match=message):
        check_rule(difference, X)


def test_only_operators_take_rules():
    with pytest.raises(LayerwiseError, match=r"torch\.ops"):
        layerwise.rule(torch.relu)


@pytest.mark.parametrize("traced", [False, True])
@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize(
    ("kernel", "stride", "padding"),
    [([3, 3], [2, 2], [1, 1]), ([2, 3], [3, 1], [0, 1]), ([2] * 3, [2, 1, 2], [0, 1, 1])],
)
def test_compact_max_pooling_saves_a_byte_an_output(monkeypatch, traced, channels_last, kernel, stride, padding):
    monkeypatch.setattr(compact_pool, "is_traced", lambda _: traced)
    count = len(kernel)
    window = compact_pool.Window(kernel, stride, padding, [1] * count, ceil_mode=True)
    x = torch.randn(2, 3, *[8, 9, 7][:count], dtype=torch.float64)
    x = (x.contiguous(memory_format=compact_pool.CHANNELS_LAST[count]) if channels_last else x).requires_grad_()
    output, expected = compact_pool.MaxPool.apply(x, window), compact_pool.FORWARD[count](x, *window)[0]
    assert [tensor.nbytes for tensor in output.grad_fn.saved_tensors] == [output.numel()]
    seed = torch.randn_like(expected)
    (gradient,) = torch.autograd.grad(output, x, seed)
    torch.testing.assert_close(gradient, torch.autograd.grad(expected, x, seed)[0])
    assert gradient.stride() == x.stride()
