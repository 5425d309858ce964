"""Operators that combine the elements along some dims."""

import math
from dataclasses import replace
from typing import Any

import torch

from layerwise import _torch
from layerwise.graph.factors import Arguments, Dims, Rule, Shard, rule
from layerwise.graph.rules.common import Shapes, aten, broadcast, dim_set, each, each_but, operands_of


def kept(a: Arguments, ndim: int) -> Dims:
    dims = each_but(ndim, getattr(a, "dim", None))
    return dims if getattr(a, "keepdim", False) else [dim for dim in dims if dim]


@rule(
    aten.amax.default, aten.amin.default, aten.max.dim, aten.min.dim, aten.argmax.default, aten.argmin.default,
    aten.var.dim, aten.var.correction, aten.std.dim, aten.std.correction, aten.var_mean.dim, aten.var_mean.correction,
    aten.std_mean.dim, aten.std_mean.correction, aten.logsumexp.default, aten.prod.dim_int, aten.any.dim, aten.all.dim,
    aten.linalg_vector_norm.default, aten.linalg_norm.default, aten.norm.ScalarOpt_dim, aten.median.dim,
)  # fmt: skip
def reduction(a: Arguments, shapes: Shapes) -> Rule:
    """The reduced dims stay whole."""
    source = each_but(a.self.ndim, getattr(a, "dim", None))
    return Rule({a.self: source}, [kept(a, a.self.ndim)] * len(shapes))


@rule(aten.sum.default, aten.sum.dim_IntList)
def total(a: Arguments, shapes: Shapes) -> Rule:
    if not (a.dtype or a.self.dtype).is_floating_point:
        return reduction(a, shapes)
    return Rule({a.self: each(a.self.ndim)}, [kept(a, a.self.ndim)])


@rule(aten.mean.default, aten.mean.dim)
def mean(a: Arguments, shapes: Shapes) -> Rule:
    def local(shard: Shard, a: Arguments) -> Any:
        (output,) = shard.call(a)
        part = math.prod(a.self.shape[dim] / shape[dim] for dim in reduced)
        return output if part == 1 else output * part

    shape, reduced = a.self.shape, dim_set(getattr(a, "dim", None), a.self.ndim)
    return replace(total(a, shapes), local=local)


@rule(
    aten.cumsum.default, aten.cumprod.default, aten.logcumsumexp.default, aten.cummax.default, aten.cummin.default,
    aten.sort.default, aten.sort.stable, aten.argsort.default, aten.argsort.stable, aten.topk.default,
)  # fmt: skip
def scan(a: Arguments, shapes: Shapes) -> Rule:
    dims = each_but(a.self.ndim, a.dim)
    return Rule({a.self: dims}, [dims] * len(shapes))


@rule(aten.diff.default)
def difference(a: Arguments, shapes: Shapes) -> Rule:
    dims = each_but(a.self.ndim, a.dim)
    return Rule(dict.fromkeys(operands_of(a), dims), [dims])


@rule(_torch.WEIGHT_NORM)
def weight_norm(a: Arguments, shapes: Shapes) -> Rule:
    """Each slice along `dim` has a norm of its own, and -1 stands for one norm of all."""
    dims = [factor if dim == a.dim else None for dim, factor in enumerate(each(a.v.ndim))]
    return Rule({a.v: dims, a.g: broadcast(a.g, shapes[0], dims)}, [dims])


@rule(aten.histc.default)
def histogram(a: Arguments, shapes: Shapes) -> Rule:
    """The shards' counts add up, unless each would take its bounds from its own elements."""
    adds = a.min != a.max and a.self.dtype in (torch.float32, torch.float64)
    return Rule({a.self: each(a.self.ndim)} if adds else {}, [[None]])


@rule(*(getattr(aten, f"fft_{kind}fft{rank}").default for kind in ("", "i", "r", "ir") for rank in ("", "2", "n")))
def fourier(a: Arguments, shapes: Shapes) -> Rule:
    last = range(-len(a.s), 0) if a.dim is None and a.s else None
    dims = each_but(a.self.ndim, last or a.dim)
    return Rule({a.self: dims}, [dims])


@rule(aten.cosine_similarity.default)
def cosine_similarity(a: Arguments, shapes: Shapes) -> Rule:
    ndim = len(shapes[0]) + 1
    dims, along = each_but(ndim, a.dim), a.dim % ndim
    shape = (*shapes[0][:along], 0, *shapes[0][along:])
    return Rule({o: broadcast(o, shape, dims) for o in operands_of(a)}, [[dim for dim in dims if dim]])
