"""One sweep over a head's rows, which reuses one chunk's memory:

    logits = x·Wᵀ + b  →  statistics and slopes, in place  →  dx = slopes·W,  dW += slopesᵀ·x,  db += Σ slopes

The compiler sees it as one operator. So it cannot run the chunks side by side, their number costs it nothing, and that
number can follow each call's length.
"""

import math
from typing import Any

import torch
from torch import Tensor

from layerwise.graph.head.softmax import Rows, Softmax

CHUNK_BYTES = {"cuda": 2**28, "cpu": 2**23}
# Each chunk reads W and adds to dW, which only enough arithmetic hides.
EFFICIENT_ROWS = {"cuda": 2048, "cpu": 256}
MOST_ROUNDINGS = 8  # dW is rounded after each chunk, which shows in 16 bits
TILE_ROWS = 128


def chunk_rows(rows: int, width: int, itemsize: int, device_kind: str) -> int:
    count = min(rows / EFFICIENT_ROWS[device_kind], rows * width * itemsize / CHUNK_BYTES[device_kind])
    count = min(math.ceil(count), MOST_ROUNDINGS if itemsize < 4 else rows)
    return min(math.ceil(rows / max(count, 1) / TILE_ROWS) * TILE_ROWS, rows)


def wide_bias(x: Tensor, bias: Tensor | None) -> Tensor | None:
    """A bias in a wider type than the product is added to the logits as they are read, and is not stored with them."""
    return bias if bias is not None and bias.dtype != x.dtype else None


def new_results(
    x: Tensor, weight: Tensor, dtype: torch.dtype, measures: bool, keeps: bool, wanted: list[bool]
) -> dict[str, Tensor]:
    rows, width = x.shape[0], weight.shape[0]
    shapes = {"statistics": (rows, 3), "picked": (rows, 1), "logits": (rows, width)}
    shapes |= {"dx": (rows, x.shape[1]), "dW": (width, x.shape[1]), "db": (1, width)}
    names = (name for name, made in zip(shapes, (measures, measures, keeps, *wanted), strict=True) if made)
    return {name: x.new_empty(shapes[name], dtype=dtype if name == "statistics" else None) for name in names}


@torch.library.custom_op("layerwise::chunked_mm", mutates_args=())
def sweep(
    x: Tensor, weight: Tensor, bias: Tensor | None, target: Tensor, class_weight: Tensor | None,
    logits: Tensor | None, statistics: Tensor | None, factors: Tensor | None, extra: Tensor | None,
    classes: int, inner: float, outer: float | None, smooths: bool, dtype: torch.dtype, keeps: bool, wanted: list[bool],
) -> list[Tensor]:  # fmt: skip
    """Gives the statistics and each target's logit, unless `statistics` are given. Then all the logits, if it `keeps`
    them. With `factors` those have become slopes, and it also gives those of dx, dW and db that are `wanted`.
    """
    made = new_results(x, weight, dtype, statistics is None, keeps, wanted)
    late = wide_bias(x, bias)
    tensors: list[Any] = [late, class_weight, made.get("statistics", statistics), target, factors, logits, extra]
    tensors = [tensor if tensor is None else tensor.contiguous() for tensor in tensors]
    late, class_weight, known, target, factors, logits, extra = tensors
    softmax = Softmax(classes, inner, outer, smooths, class_weight, late, measures=statistics is None)
    length = len(x) if keeps else chunk_rows(len(x), len(weight), x.itemsize, x.device.type)
    buffer = made["logits"] if keeps else x.new_empty(length, len(weight))
    ones = x.new_ones(1, length) if "db" in made else None
    for start in range(0, len(x), length):
        rows = slice(start, start + length)
        own, chunk = x[rows], buffer[: len(x) - start]
        if logits is None and bias is not None and late is None:
            torch.addmm(bias, own, weight.t(), out=chunk)
        elif logits is None:
            torch.mm(own, weight.t(), out=chunk)
        if statistics is None:  # it fails for a target that is no class, as torch's own loss does
            torch.gather(chunk[:, :classes], 1, target[rows, None], out=made["picked"][rows])
        softmax.run(
            Rows(
                chunk if logits is None else logits[rows],
                known[rows],
                target[rows],
                None if factors is None else factors[rows],
                None if factors is None else chunk,
                None if extra is None else extra[rows],
            )
        )
        if "dx" in made:
            torch.mm(chunk, weight, out=made["dx"][rows])
        if "dW" in made:
            made["dW"].addmm_(chunk.t(), own, beta=min(start, 1))
        if ones is not None:
            made["db"].addmm_(ones[:, : len(own)], chunk, beta=min(start, 1))
    return list(made.values())


@sweep.register_fake
def _(x: Tensor, weight: Tensor, *others: Any) -> list[Tensor]:
    statistics, (dtype, keeps, wanted) = others[4], others[-3:]
    return list(new_results(x, weight, dtype, statistics is None, keeps, wanted).values())
