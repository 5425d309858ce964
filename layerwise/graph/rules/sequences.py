"""Recurrent layers."""

import math
from typing import Any

from layerwise.graph.factors import Arguments, Dims, Operand, Rule, Shard, rule
from layerwise.graph.rules.common import Shapes, aten, call_with


def states(a: Arguments) -> list[Operand]:
    return a.hx if isinstance(a.hx, list) else [a.hx]


@rule(aten.lstm.input, aten.gru.input, aten.rnn_tanh.input, aten.rnn_relu.input, traits=["recurrent"])
def recurrent(a: Arguments, shapes: Shapes) -> Rule:
    """Each step needs the whole of the last, so only samples split."""

    def local(shard: Shard, a: Arguments) -> Any:
        """cuDNN and MIOpen make the input contiguous themselves, but refuse a state or a weight that is not."""
        hx = [state.contiguous() for state in a.hx] if isinstance(a.hx, list) else a.hx.contiguous()
        return call_with(shard, a, hx=hx, params=[weight.contiguous() for weight in a.params])

    steps: Dims = ["sample", None, None] if a.batch_first else [None, "sample", None]
    state: Dims = [None, "sample", None]
    flops = 2 * math.prod(a.input.shape[:2]) * sum(math.prod(p.shape) for p in a.params if p.ndim == 2)
    results = [steps, *[state] * (len(shapes) - 1)]
    return Rule({a.input: steps} | dict.fromkeys(states(a), state), results, local, flops, any_size=True)


@rule(aten.lstm_cell.default, aten.gru_cell.default, aten.rnn_tanh_cell.default, aten.rnn_relu_cell.default)
def cell(a: Arguments, shapes: Shapes) -> Rule:
    dims = ["sample", None]
    flops = 2 * a.input.shape[0] * (math.prod(a.w_ih.shape) + math.prod(a.w_hh.shape))
    return Rule(dict.fromkeys([a.input, *states(a)], dims), [dims] * len(shapes), flops=flops)
