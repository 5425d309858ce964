"""Attention under each kind of mask on a GPU: layerwise's kernel beside torch's under the dense mask.

    python experiments/attention_kernels.py

Each is captured in a CUDA graph, forward and backward, and the quickest of its replays counts. The error is the largest
among the output and the three gradients, against float32 and relative to their norms.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from records import markdown, publish
from torch.nn.attention import SDPBackend, sdpa_kernel

from layerwise.graph.kernels.attention import attend


class Case(NamedTuple):
    shape: tuple[int, int, int, int, int]  # samples, heads, heads of keys, length, width
    low: int | None = None
    high: int | None = 0
    padded: bool = False  # each row but the first keeps between a third and all of its length
    packed: bool = False  # documents of 500 tokens on average


CASES = {
    "Causal": Case((2, 32, 8, 4096, 64)),
    "Causal, padded": Case((8, 16, 4, 601, 64), padded=True),
    "Causal, padded, wide heads": Case((4, 32, 8, 2048, 128), padded=True),
    "Padded": Case((32, 12, 12, 128, 64), high=None, padded=True),
    "Padded, long": Case((16, 12, 12, 512, 64), high=None, padded=True),
    "Window of 1,024": Case((1, 32, 8, 4096, 128), low=-1023),
    "Packed": Case((2, 32, 8, 4096, 64), packed=True),
}


def microseconds(work):
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        work()
    with torch.cuda.graph(graph, stream=stream):
        work()
    events = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(40)]
    for start, stop in events:
        start.record()
        graph.replay()
        stop.record()
    torch.cuda.synchronize()
    return 1e3 * min(start.elapsed_time(stop) for start, stop in events)


def measure(case):
    samples, heads, shared, length, width = case.shape
    counts, i = (heads, shared, shared, heads), torch.arange(length)
    *tensors, seed = (torch.randn(samples, length, count, width).bfloat16().transpose(1, 2) for count in counts)
    ends = torch.randint(length // 3, length, (samples, 1)).index_fill(0, i[:1], length)
    keep = (i < ends).int() if case.padded else None
    groups = (torch.rand(samples, length) < 1 / 500).cumsum(1) if case.packed else None
    mask = torch.ones(samples, 1, length, length, dtype=torch.bool)
    mask = mask.triu(-length if case.low is None else case.low).tril(length if case.high is None else case.high)
    mask &= True if keep is None else keep[:, None, None] != 0
    mask &= True if groups is None else groups[:, None, :, None] == groups[:, None, None]

    def ours(*operands):
        return attend(*operands, 0.0, None, keep, groups, groups, case.low, case.high)

    def dense(query, *others):
        repeated = (x.repeat_interleave(heads // shared, 1) if heads > shared else x for x in others)
        return F.scaled_dot_product_attention(query, *repeated, mask)

    def step(function, dtype=torch.bfloat16):
        operands = [x.detach().to(dtype).requires_grad_() for x in tensors]
        output = function(*operands)
        return output.detach(), *torch.autograd.grad(output, operands, seed.to(dtype))

    with sdpa_kernel(SDPBackend.EFFICIENT_ATTENTION):
        exact = step(dense, torch.float32)
    times = [microseconds(lambda f=f: step(f)) for f in (dense, ours)]
    errors = [max((a - b).norm() / b.norm() for a, b in zip(step(f), exact, strict=True)) for f in (dense, ours)]
    return *(f"{time:,.0f}" for time in times), f"{times[0] / times[1]:.2f}×", *(f"{error:.2%}" for error in errors)


def main():
    torch.manual_seed(0)
    torch.set_default_device("cuda")
    header = ["Mask", "Samples, heads, key heads, length, width", "Dense, µs", "layerwise, µs", "Gain"]
    rows = [[label, ", ".join(map(str, case.shape)), *measure(case)] for label, case in CASES.items()]
    caption = f"{torch.cuda.get_device_name()}, torch {torch.__version__}, bf16. Forward and backward of one layer."
    publish("attention_kernels", caption, markdown([*header, "Error, dense", "Error, layerwise"], rows, 2))


if __name__ == "__main__":
    main()
