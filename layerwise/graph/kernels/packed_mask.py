"""Dropout that keeps one bit an element. A draw is never made again, so its mask outlives the user's `checkpoint`."""

from typing import Any

import torch
from torch import Tensor

BITS = 8


def places(device: torch.device) -> Tensor:
    return torch.arange(BITS, dtype=torch.uint8, device=device)


def masked(x: Tensor, packed: Tensor, p: float) -> Tensor:
    mask = (packed.unsqueeze(-1) >> places(x.device)) & 1
    return x * mask.flatten(-2).bool() * (1 / (1 - p))


class PackedDropout(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, p: float) -> tuple[Tensor, Tensor]:
        output, mask = torch.native_dropout(x, p, True)
        groups = torch.unflatten(mask, -1, (x.shape[-1] // BITS, BITS)).to(torch.uint8)
        packed = (groups << places(x.device)).sum(-1, dtype=torch.uint8)
        ctx.p = p
        ctx.save_for_backward(packed)
        ctx.set_materialize_grads(False)
        return output, packed

    @staticmethod
    def backward(ctx: Any, gradient: Tensor, _: None) -> tuple[Tensor, None]:
        return masked(gradient, ctx.saved_tensors[0], ctx.p), None
