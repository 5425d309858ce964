"""A head and its loss alone on a GPU, in chunks and whole, under bf16 autocast.

    python experiments/gpu_head.py

The time is the sum of each kernel's least time in a step, which other work on the GPU hardly changes.
"""

import collections
import gc
from unittest import mock

import torch
import torch.nn.functional as F
from records import markdown, publish

import layerwise
from layerwise.graph.rules.head import restated

SHAPES = [(8192, 2048, 128_256), (4096, 768, 30_522)]  # rows, input channels, classes
STEPS = 12


class Classifier(torch.nn.Linear):
    def forward(self, x, labels):
        logits = super().forward(x)
        return F.cross_entropy(logits.float(), labels), logits


def kernel_seconds(step):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as trace:
        for _ in range(STEPS):
            step()
        torch.cuda.synchronize()
    by_name = collections.defaultdict(list)
    for event in sorted(trace.events(), key=lambda event: event.time_range.start):
        by_name[event.name].append(event.device_time_total / 1e6)
    return sum(min(own[at :: len(own) // STEPS]) for own in by_name.values() for at in range(len(own) // STEPS))


def exact_gradient(weight, x, labels):
    """In float32, from the operands as autocast rounds them."""
    weight = weight.detach().bfloat16().float().requires_grad_()
    for rows, own in zip(x.detach().float().split(512), labels.split(512), strict=True):
        (F.cross_entropy(rows @ weight.T, own, reduction="sum") / len(labels)).backward()
    return weight.grad


def measure(rows, hidden, classes, outputs, chunked):
    torch.manual_seed(0)
    head, labels = Classifier(hidden, classes, bias=False, device="cuda"), torch.randint(classes, (rows,)).cuda()
    x = torch.randn(rows, hidden, device="cuda", dtype=torch.bfloat16, requires_grad=True)

    def step():
        head.weight.grad = x.grad = None
        model(x, labels)[0].backward()

    with torch.autocast("cuda", torch.bfloat16), mock.patch.object(restated, "FEWEST_CLASSES", classes + (not chunked)):
        model = layerwise.parallelize(head, (x, labels), cluster="h100:1", streams=1, outputs=outputs)
        step()
        seconds, size_bytes = kernel_seconds(step), model.measurements()["graph_bytes"]
    model.release_graphs()
    exact = exact_gradient(head.weight, x, labels)
    return f"{1e3 * seconds:.2f}", f"{size_bytes >> 20:,}", f"{(head.weight.grad - exact).norm() / exact.norm():.1e}"


def main():
    header, table = ["Rows × channels × classes", "Logits", "Run", "Kernels, ms", "Graphs, MiB", "Error of dW"], []
    for shape in SHAPES:
        for logits, outputs in (("Unread", (0,)), ("Returned", None)):
            for run, chunked in (("Whole", False), ("In chunks", True)):
                table.append([" × ".join(f"{n:,}" for n in shape), logits, run, *measure(*shape, outputs, chunked)])
                gc.collect()
                torch.cuda.empty_cache()
    caption = (
        f"{torch.cuda.get_device_name()}, torch {torch.__version__}, bf16. Forward and backward of a head and its loss."
    )
    publish("gpu_head", caption, markdown(header, table, 3))


if __name__ == "__main__":
    main()
