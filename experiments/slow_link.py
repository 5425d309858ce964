"""Predicted against measured steps on two CPU ranks with a slow link, and what fragments hide there.

Start it with torchrun on two hosts, or two network namespaces, with GLOO_SOCKET_IFNAME naming the link.
"""

import os
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
import torch
import torch.distributed as dist
from records import markdown, publish
from torch import nn

import layerwise

WARM_STEPS, STEPS = 2, 5


def convolutional():
    stages = [(nn.Conv2d(a, b, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)) for a, b in ((3, 32), (32, 64), (64, 128))]
    classifier = nn.Flatten(), nn.Linear(8192, 1024), nn.ReLU(), nn.Linear(1024, 10)
    return nn.Sequential(*(layer for stage in stages for layer in stage), *classifier), torch.randn(32, 3, 64, 64)


def perceptron():
    blocks = (nn.Sequential(nn.Linear(1024, 2048), nn.GELU(), nn.Linear(2048, 1024)) for _ in range(3))
    return nn.Sequential(*blocks), torch.randn(1024, 1024)


def sent_bytes():
    return int(Path(f"/sys/class/net/{os.environ['GLOO_SOCKET_IFNAME']}/statistics/tx_bytes").read_text())


def prepare(make, **options):
    """The plan, and a function that steps once and returns the seconds and this rank's bytes."""
    module, x = make()
    model = layerwise.parallelize(module, (x,), optimizer="momentum", **options)
    optimizer = torch.optim.SGD(model.parameters(), 1e-4, 0.9)

    def step():
        dist.barrier()
        start, before = time.perf_counter(), sent_bytes()
        model(x).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        dist.barrier()
        return time.perf_counter() - start, sent_bytes() - before

    return model.plan, step


def measure(*cases):
    """The cases take turns, so that a machine whose speed drifts slows them alike."""
    rounds = [[step() for _, step in cases] for _ in range(WARM_STEPS + STEPS)][WARM_STEPS:]
    return [summary(plan, steps) for (plan, _), *steps in zip(cases, *rounds, strict=True)]


def summary(plan, steps):
    seconds, sent = zip(*steps, strict=True)
    total = torch.tensor(float(statistics.median(sent)))
    dist.all_reduce(total)
    median = statistics.median(seconds)
    return {
        "seconds": median,
        "predicted_seconds": plan.step_seconds,
        "time_error": plan.step_seconds / median - 1,
        "noise": (max(seconds) - min(seconds)) / 2 / median,
        "bytes_error": plan.bytes_sent / total.item() - 1,
        "fragments": plan.fragments,
    }


def rows_of(results):
    return [
        [
            name,
            f"{r['seconds'] * 1e3:.0f} ± {r['noise']:.0%}",
            f"{r['predicted_seconds'] * 1e3:.0f}",
            f"{r['time_error']:+.1%}",
            f"{r['bytes_error']:+.1%}",
        ]
        for name, r in results.items()
    ]


def main():
    dist.init_process_group("gloo")
    names = ["data", "sharded", "model", "owt", "auto", *(f"random:{seed}" for seed in range(20))]
    plans = {name: measure(prepare(convolutional, strategy=name))[0] for name in names}
    pairs = {"*.0": {"channel": 2}, "*.1": {"channel": 2}, "*.2": {"reduce": 2}}
    *fixed, chosen = measure(*(prepare(perceptron, pin=pairs, fragments=count) for count in (1, 2, 3, 4, 8, None)))
    pipelines = {str(result["fragments"]): result for result in fixed}
    pipelines[f"chosen: {chosen['fragments']}"] = chosen
    if dist.get_rank() == 0:
        frame = pd.DataFrame(plans).T
        errors, random = frame["time_error"].abs(), frame.iloc[5:]
        header = ["Measured ms ± half the range", "Predicted ms", "Error", "Error in bytes"]
        text = [
            f"Two CPU ranks, torch {torch.__version__}. Medians of {STEPS} steps; bytes from the link's counters.",
            f"## Plans\n\nThree convolutions and a wide classifier, batch 32. The error is {errors.median():.1%} "
            f"at the median and {errors.max():.1%} at worst; {(errors <= 0.1 + frame['noise']).sum()} of {len(frame)} "
            "are within 10% plus the noise. The rank correlation over the random plans is "
            f"{np.corrcoef(random['seconds'].rank(), random['predicted_seconds'].rank())[0, 1]:.2f}.",
            markdown(["Strategy", *header], rows_of(plans)),
            "## Fragments\n\nThree column-then-row pairs of linear layers, batch 1,024, with the counts taking "
            "turns. The chosen count is "
            f"{pipelines['1']['seconds'] / chosen['seconds']:.2f}× as fast as one fragment.",
            markdown(["Fragments", *header], rows_of(pipelines)),
        ]
        publish("slow_link", *text)
    dist.destroy_process_group()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as os.environ["LAYERWISE_CACHE"]:  # an earlier run's machine had another speed
        main()
