"""Scaled dot-product attention, and recurrent layers."""

import math
from typing import Any

import torch

from layerwise.graph.factors import Arguments, Dims, Operand, Rule, Shard, Span, rule
from layerwise.graph.rules.common import Shapes, aten, call_with, each


@rule(aten.scaled_dot_product_attention.default, traits=["attention"])
def attention(a: Arguments, shapes: Shapes) -> Rule:
    """`head` runs over the groups of queries that share keys, and `sequence` over the queries only."""

    def local(shard: Shard, a: Arguments) -> Any:
        if not (a.is_causal and "sequence" in shard.split):
            return shard.call(a)
        start, stop = shard.ranges["sequence"]
        key, value = a.key[..., :stop, :], a.value[..., :stop, :]
        if start == 0:
            return call_with(shard, a, key=key, value=value)
        mask = torch.ones(stop - start, key.shape[-2], dtype=torch.bool, device=key.device).tril(start)
        return call_with(shard, a, key=key, value=value, attn_mask=mask, is_causal=False)

    def batch_dims(own: tuple[int, ...]) -> Dims:
        pairs = zip(batch[len(batch) - len(own) + 2 :], own[:-2], strict=True)
        return [Span.blocks(f, size // sizes[f]) if size >= sizes[f] else None for f, size in pairs]

    shape = shapes[0]
    batch = [str(f) for f in (["sample"] if len(shape) == 3 else ["sample", *each(len(shape) - 3)[1:], "head"])]
    batch = batch[: len(shape) - 2]
    sizes = dict(zip(batch, shape, strict=False))
    if a.enable_gqa and batch:
        sizes[batch[-1]] = math.gcd(*(o.shape[-3] for o in (a.query, a.key, a.value) if o.shape[-3] > 1)) or 1
    queries = None if a.is_causal and a.attn_mask is not None else "sequence"
    operands: dict[Operand, Dims] = {o: [*batch_dims(o.shape), None, None] for o in (a.key, a.value)}
    operands[a.query] = [*batch_dims(a.query.shape), queries, None]
    if a.attn_mask is not None and a.attn_mask.ndim > 1:
        rows = queries if a.attn_mask.shape[-2] == shape[-2] else None
        operands[a.attn_mask] = [*batch_dims(a.attn_mask.shape), rows, None]
    row_count = math.prod(shape[:-1])
    flops = 2 * row_count * a.key.shape[-2] * (a.query.shape[-1] + shape[-1]) / (2 if a.is_causal else 1)
    return Rule(
        operands,
        [[*batch_dims(shape), queries, None]],
        local,
        flops,
        sizes=sizes,
        private_bytes=4 * row_count,  # a fused kernel saves each row's log-sum-exp, and no scores
        positional=frozenset(["sequence"] if a.is_causal else []),
    )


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
