"""A strided convolution over few channels, as a dense one over blocks of pixels (space to depth).

Matrix units take 16-bit channels in eights, so an image's three waste most of the arithmetic. With each
stride-by-stride block of pixels moved into the channels, the same sums need less padding.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

LANES = 8


def in_lanes(channels: int) -> int:
    return -(-channels // LANES) * LANES


def pays(x: Tensor, weight: Tensor, stride: Sequence[int]) -> bool:
    if x.ndim != 4 or x.dtype.itemsize != 2 or x.stride(1) != 1 or not 1 < x.shape[1] < LANES:
        return False
    taps = math.prod(-(-size // step) for size, step in zip(weight.shape[2:], stride, strict=True))
    return taps * in_lanes(math.prod(stride) * x.shape[1]) < math.prod(weight.shape[2:]) * LANES


def convolve(x: Tensor, weight: Tensor, bias: Tensor | None, stride: Sequence[int], padding: Sequence[int]) -> Tensor:
    x, weight = in_blocks(x, weight, stride, padding)
    return torch.conv2d(x, weight, bias)


def in_blocks(x: Tensor, weight: Tensor, stride: Sequence[int], padding: Sequence[int]) -> list[Tensor]:
    def blocked(tensor: Tensor, before: Sequence[int], blocks: Sequence[int]) -> Tensor:
        after = [
            n * step - size - pad for n, step, size, pad in zip(blocks, stride, tensor.shape[2:], before, strict=True)
        ]
        tensor = torch.constant_pad_nd(tensor.movedim(1, -1), [0, 0, before[1], after[1], before[0], after[0]])
        tensor = tensor.reshape(tensor.shape[0], blocks[0], stride[0], blocks[1], -1).transpose(2, 3).flatten(3)
        return (
            torch.constant_pad_nd(tensor, [0, in_lanes(tensor.shape[3]) - tensor.shape[3]]).contiguous().movedim(-1, 1)
        )

    settings = list(zip(x.shape[2:], weight.shape[2:], stride, padding, strict=True))
    taps = [-(-kernel // step) for _, kernel, step, _ in settings]
    blocks = [
        (size + 2 * pad - kernel) // step + tap for (size, kernel, step, pad), tap in zip(settings, taps, strict=True)
    ]
    return [blocked(x, padding, blocks), blocked(weight, (0, 0), taps)]
