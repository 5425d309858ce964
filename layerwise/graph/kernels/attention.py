"""Chooses the kernel for attention under a pattern."""

import functools

import torch
from torch import Tensor

from layerwise.graph import operators

WIDEST_FUSED = 256  # channels of a head


def shares_heads(dtype: torch.dtype, key_width: int, value_width: int) -> bool:
    """Whether kernels take fewer heads of keys than of queries. A GPU's only fused one for float32 does not."""
    return dtype != torch.float32 and key_width == value_width <= WIDEST_FUSED


@functools.cache
def is_modern(device: torch.device) -> bool:
    """An NVIDIA GPU from Ampere on."""
    nvidia = device.type == "cuda" and torch.version.hip is None
    return nvidia and torch.cuda.get_device_capability(device)[0] >= 8


def attend(
    query: Tensor, key: Tensor, value: Tensor, dropout_p: float, scale: float | None,
    keep: Tensor | None, query_groups: Tensor | None, key_groups: Tensor | None, low: int | None, high: int | None,
) -> Tensor:  # fmt: skip
    """Gives what `operators.scaled_dot_product_attention` does."""
    queries, keys, width = query.shape[-2], key.shape[-2], key.shape[-1]
    if type(queries) is int and low is not None and low <= 1 - queries:  # the window is longer than this call
        low = None
    if type(keys) is int and high is not None and high >= keys - 1:
        high = None
    tables = keep, query_groups, key_groups
    if query.is_cuda and is_regular(query, key, value):
        is_stock = keep is None and key_groups is None and low is None and high in (None, 0)
        form, modern = (query.dtype, width, value.shape[3]), is_modern(query.device)
        if key.shape[1] != query.shape[1] and not (modern and is_stock and shares_heads(*form)):
            # torch would otherwise take its unfused kernel, which saves all scores.
            key, value = (t.repeat_interleave(query.shape[1] // key.shape[1], 1) for t in (key, value))
    return operators.scaled_dot_product_attention(query, key, value, dropout_p, scale, *tables, low, high)


def is_regular(query: Tensor, key: Tensor, value: Tensor) -> bool:
    if not (query.ndim == key.ndim == value.ndim == 4 and query.shape[1] and key.shape[1]):
        return False
    return query.shape[0] == key.shape[0] and key.shape[:2] == value.shape[:2] and query.shape[1] % key.shape[1] == 0
