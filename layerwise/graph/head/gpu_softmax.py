"""`softmax.Softmax.run` as one GPU kernel for any number of rows. It is imported on first use, since it needs Triton.

A block reads its row for the statistics, and then again from the end, which is still in the cache, for the slopes.
"""

import triton
import triton.language as tl


@triton.jit
def scores_of(logits, bias, columns, inner, outer, classes: tl.constexpr, width: tl.constexpr, capped: tl.constexpr):
    """With their derivatives by the logits."""
    scores = tl.load(logits + columns, columns < width, 0.0).to(tl.float32)
    if bias is not None:
        scores += tl.load(bias + columns, columns < width, 0.0)
    scores, derivatives = scores * inner, inner
    if capped:
        # Near 0 the quotient would lose its digits.
        square, decay = scores * scores, tl.exp(-2 * tl.abs(scores))
        series = scores * (1 + square * (-1 / 3 + square * (2 / 15 + square * (-17 / 315 + square * (62 / 2835)))))
        tanh = tl.where(square < 0.0625, series, tl.where(scores < 0, decay - 1, 1 - decay) / (1 + decay))
        scores, derivatives = outer * tanh, inner * outer * (1 - tanh * tanh)
    return tl.where(columns < classes, scores, float("-inf")), derivatives


@triton.jit
def weights_of(class_weight, columns, classes: tl.constexpr):
    if class_weight is None:
        weights = tl.where(columns < classes, 1.0, 0.0)
    else:
        weights = tl.load(class_weight + columns, columns < classes, 0.0)
    return weights


@triton.jit
def softmax_rows(
    logits, statistics, target, factors, slopes, extra, class_weight, bias, inner, outer,
    classes: tl.constexpr, width: tl.constexpr, capped: tl.constexpr, smooths: tl.constexpr, measures: tl.constexpr,
    block: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    blocks: tl.constexpr = (width + block - 1) // block
    if measures:
        peak, total, weighted = -3.4028234e38, 0.0, 0.0
        for index in range(blocks):
            columns = index * block + tl.arange(0, block)
            scores, _ = scores_of(logits + row * width, bias, columns, inner, outer, classes, width, capped)
            higher = tl.maximum(peak, tl.max(scores))
            total = total * tl.exp(peak - higher) + tl.sum(tl.exp(scores - higher))
            peak = higher
            if smooths:
                weighted += tl.sum(
                    tl.where(columns < classes, scores, 0.0) * weights_of(class_weight, columns, classes)
                )
        tl.store(statistics + 3 * row, peak)
        tl.store(statistics + 3 * row + 1, total)
        tl.store(statistics + 3 * row + 2, weighted)
    else:
        peak, total = tl.load(statistics + 3 * row), tl.load(statistics + 3 * row + 1)
    if slopes is not None:
        of_softmax = tl.load(factors + 3 * row) / tl.where(total == 0, 1.0, total)
        of_target, of_all, own = tl.load(factors + 3 * row + 1), tl.load(factors + 3 * row + 2), tl.load(target + row)
        for index in range(blocks):
            columns = (blocks - 1 - index) * block + tl.arange(0, block)
            scores, derivatives = scores_of(logits + row * width, bias, columns, inner, outer, classes, width, capped)
            slope = of_softmax * tl.exp(scores - peak) + tl.where(columns == own.to(tl.int32), of_target, 0.0)
            if smooths:
                slope += of_all * weights_of(class_weight, columns, classes)
            slope *= derivatives
            if extra is not None:
                slope += tl.load(extra + row * width + columns, columns < width, 0.0).to(tl.float32)
            tl.store(slopes + row * width + columns, slope.to(slopes.dtype.element_ty), columns < width)
