"""Adds a gradient of another precision to its bucket. It is imported on first use, since it needs Triton.

torch's own kernel for that has no vector loads, and reaches about half of the GPU's bandwidth.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

BLOCK = 2048


@triton.jit
def add_cast(target, source, length, block: tl.constexpr):
    offsets = tl.program_id(0).to(tl.int64) * block + tl.arange(0, block)
    inside = offsets < length
    tl.store(target + offsets, tl.load(target + offsets, inside) + tl.load(source + offsets, inside), inside)


def add(target: Tensor, source: Tensor) -> None:
    """Both are dense, and laid out alike."""
    with torch.cuda.device(target.device):
        add_cast[-(-target.numel() // BLOCK),](target, source, target.numel(), BLOCK)
