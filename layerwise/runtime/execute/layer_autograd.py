"""One layer's forward and backward, with the program and not autograd owning what lies between them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, get_gradient_edge, saved_tensors_hooks

from layerwise import _torch
from layerwise.graph.ir import Autograd, memory_order
from layerwise.graph.kernels.strides import unambiguous
from layerwise.graph.local import Function

ANCHOR = torch.empty(0, device="cpu", requires_grad=True)


class Enter(torch.autograd.Function):
    """Starts a graph at the operands without holding on to them, as a leaf's accumulator would."""

    @staticmethod
    def forward(ctx: Any, anchor: Tensor, *tensors: Tensor) -> tuple[Tensor, ...]:
        return tuple(tensor.detach() for tensor in tensors)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Any:
        raise AssertionError("a layer's backward stops at its operands")


@dataclass(eq=False)
class Saved:
    """A tensor that autograd saved: held here, or else a rearrangement of one that the program hands back."""

    tensor: Tensor | None
    source: int = -1
    rearrangement: tuple[tuple[int, ...], list[int], list[int]] | None = None

    def refer(self, candidates: Sequence[Tensor]) -> None:
        own = self.tensor
        assert own is not None
        place = _torch.storage_key(own), own.storage_offset(), own.numel(), own.dtype, own.is_conj()
        for index, other in enumerate(candidates):
            if (
                _torch.storage_key(other),
                other.storage_offset(),
                other.numel(),
                other.dtype,
                other.is_conj(),
            ) != place:
                continue
            if (own.shape, own.stride()) != (other.shape, other.stride()):
                order, theirs = memory_order(own), memory_order(other)
                if not (is_dense(own, order) and is_dense(other, theirs)):
                    continue
                self.rearrangement = theirs, [own.shape[d] for d in order], [order.index(d) for d in range(own.ndim)]
            self.tensor, self.source = None, index
            return
        self.tensor = own.detach()

    def fill(self, tensors: Sequence[Tensor]) -> None:
        if self.source >= 0:
            self.tensor = tensors[self.source]
            if self.rearrangement is not None:
                theirs, shape, back = self.rearrangement
                self.tensor = self.tensor.permute(theirs).reshape(shape).permute(back)


def is_dense(tensor: Tensor, order: Sequence[int]) -> bool:
    stride = 1
    for dim in reversed(order):
        if tensor.shape[dim] != 1 and tensor.stride(dim) != stride:
            return False
        stride *= tensor.shape[dim]
    return True


@dataclass(eq=False)
class Context:
    operands: list[GradientEdge]
    results: dict[int, GradientEdge]
    saved: list[Saved]


def forward(function: Function, needs: Autograd, operands: Sequence[Tensor]) -> list[Any]:
    """The results, then the context."""
    saved: list[Saved] = []

    def pack(tensor: Tensor) -> Saved:
        saved.append(Saved(tensor))
        return saved[-1]

    tensors = list(operands)
    with torch.enable_grad():
        entered = Enter.apply(ANCHOR, *(operands[index] for index in needs.trained))
        for index, tensor in zip(needs.trained, entered, strict=True):
            tensors[index] = tensor
        starts = [get_gradient_edge(tensor) for tensor in entered]  # before `function` may write over one
        with saved_tensors_hooks(pack, lambda item: item.tensor):
            results = function(tensors)
        edges = {index: get_gradient_edge(results[index]) for index in needs.outputs if results[index].requires_grad}
        context = Context(starts, edges, saved[:])
    candidates = [*(operands[i] for i in needs.saved_operands), *(results[i] for i in needs.saved_results)]
    while saved:  # autograd keeps `pack`, and through it this list
        saved.pop().refer(candidates)
    return [*(result.detach() for result in results), context]


def backward(seeds: Sequence[int], values: Sequence[Any]) -> list[Any]:
    """None for an operand that no gradient reaches."""
    context, *tensors = values
    pairs = zip(seeds, tensors[-len(seeds) :], strict=True)
    given = [(context.results[i], g) for i, g in pairs if i in context.results and g is not None]
    if not given:
        return [None] * len(context.operands)
    for item in context.saved:
        item.fill(tensors)
    edges, gradients = zip(*given, strict=True)
    with torch.autograd.set_multithreading_enabled(False):  # handing over to the device's thread only costs time
        return list(torch.autograd.grad(edges, context.operands, list(map(unambiguous, gradients)), allow_unused=True))
