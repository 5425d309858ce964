"""How long the search takes beside `torch.export`, how it grows with depth, and what pruning costs.

    python experiments/search_time.py [--cpu-time]

It rewrites results/search_time.md, and fails if a figure is over its limit. Every case runs in a process of its own,
so none finds another's caches. On a busy machine, `--cpu-time` counts only that process's time.
"""

import argparse
import gc
import math
import multiprocessing
import sys
import time
import tracemalloc
from functools import partial

import torch
import torchvision
import transformers
from records import markdown, publish
from torch import nn

import layerwise
from layerwise.cost_model.cluster.file import load_cluster
from layerwise.graph.capture import capture
from layerwise.search.options import Options
from layerwise.search.setting import prepare
from layerwise.search.splits.capped import solve_capped
from layerwise.search.splits.tables import EXPOSED, Weights

EVERY_SPLIT = 10_000  # more candidates than any layer here has


def vision(name, pixels=224, **settings):
    return torchvision.models.get_model(name, **settings), (torch.empty(32, 3, pixels, pixels),), {}


def llama():
    sizes = {"vocab_size": 128256, "hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32}
    config = transformers.LlamaConfig(**sizes, num_attention_heads=32, num_key_value_heads=8, use_cache=False)
    tokens = torch.zeros(1, 4096, dtype=torch.long)
    return transformers.LlamaForCausalLM(config), (), {"input_ids": tokens, "labels": tokens}


def encoder(blocks, width=1024):
    layers = (nn.TransformerEncoderLayer(width, 16, 4 * width, batch_first=True) for _ in range(blocks))
    return nn.Sequential(*layers), (torch.empty(2, 256, width),), {}


MODELS = {
    "AlexNet": partial(vision, "alexnet"),
    "VGG-16": partial(vision, "vgg16"),
    "ResNet-50": partial(vision, "resnet50"),
    "Inception-v3": partial(vision, "inception_v3", 299, aux_logits=False, init_weights=False),
    "Llama 8B": llama,
    "Encoder, 4 blocks": partial(encoder, 4),
    "Encoder, 40 blocks": partial(encoder, 40),
}
# The model, the cluster, the options, and which of the plan's times may be how many times torch.export's.
SPEEDS = [
    ("Inception-v3", "h100:4", {}, "seconds", 0.5),
    ("Inception-v3", "h100:8x8", {}, "seconds", 3),
    ("ResNet-50", "h100:4", {}, "total_seconds", 6),
    ("Llama 8B", "h100:128x8", {"memory": "27GiB"}, "seconds", 10),
]
PRUNED = [
    ("AlexNet", "p100:4x4"),
    ("VGG-16", "workstation:2x4"),
    ("ResNet-50", "workstation:2x4"),
    ("Encoder, 4 blocks", "l40s:8"),
]
MOST_GAP, MOST_PRUNING, MOST_GROWTH = 0.01, 0.02, 15


def built(name):
    with torch.device("meta"):
        return MODELS[name]()


def planned(name, cluster, options):
    call = built(name)
    with torch.autocast("cpu", torch.bfloat16):
        return layerwise.find_plan(*call, cluster=cluster, **options)


def export_seconds(name):
    call, start = built(name), time.perf_counter()
    torch.export.export(*call, strict=False)
    return time.perf_counter() - start


def captured(call):
    with torch.autocast("cpu", torch.bfloat16):
        return capture(*call, torch.device("cpu"), compact=True)


def capture_seconds(name):
    call, start = built(name), time.perf_counter()
    captured(call)
    return time.perf_counter() - start


def priced(name, cluster):
    """Under caps between the smallest solution and the fastest, with no recomputation to take the strain."""
    setting = prepare(captured(built(name)), load_cluster(cluster), Options(fuse=True))
    problem, allowed, weights = setting.problem, setting.allowed, Weights(EXPOSED[1])
    low, high = (solve_capped(problem, allowed, weights, cap)[0].memory_bytes for cap in (0, math.inf))
    figures = []
    for cap_bytes in (low + share * (high - low) for share in (0.2, 0.5, 0.8)):
        start = time.perf_counter()
        solution, gap = solve_capped(problem, allowed, weights, cap_bytes)
        figures.append((cap_bytes / 2**30, solution.objective, time.perf_counter() - start, gap))
    return figures


def peak_bytes(name, cluster):
    tracemalloc.start()
    planned(name, cluster, {})
    return tracemalloc.get_traced_memory()[1]


def apart(function, *args):
    print(function.__name__, *args, file=sys.stderr)
    with multiprocessing.get_context("fork").Pool(1) as pool:
        return pool.apply(function, args)


def speeds(over):
    names = dict.fromkeys(name for name, *_ in SPEEDS)
    tracing = {name: (apart(export_seconds, name), apart(capture_seconds, name)) for name in names}
    rows = []
    for name, cluster, options, key, limit in SPEEDS:
        search = apart(planned, name, cluster, options).search
        ratio, what = search[key] / tracing[name][0], "search" if key == "seconds" else "whole"
        times = (f"{seconds:.2f}" for seconds in (*tracing[name], search["seconds"], search["total_seconds"]))
        where = ", ".join([f"`{cluster}`", *options.values()])
        gaps = (f"{search[gap]:.2%}" for gap in ("gap", "memory_gap"))
        rows.append([name, where, *times, f"{what} {ratio:.2f}×", f"{limit}×", *gaps])
        if ratio > limit or search["gap"] > MOST_GAP:
            over.append(rows[-1])
    times = "`torch.export`, s", "Capture, s", "Search, s", "Whole dry run, s"
    return markdown(("Model", "Cluster", *times, "Over `torch.export`", "Limit", "Gap", "Memory gap"), rows, 2)


def prices(over):
    figures = apart(priced, "Llama 8B", "h100:128x8")
    over += [own for own in figures if own[-1] > MOST_GAP]
    rows = [[f"{cap:.1f}", f"{step * 1e3:.0f}", f"{seconds:.2f}", f"{gap:.3%}"] for cap, step, seconds, gap in figures]
    return markdown(("Cap on the sum's bytes, GiB", "The sum, ms", "Solving, s", "Gap"), rows, 0)


def growth(over, cluster="h100:8"):
    names, figures = ("Encoder, 4 blocks", "Encoder, 40 blocks"), []
    for name in names:
        plan, megabytes = apart(planned, name, cluster, {}), apart(peak_bytes, name, cluster) / 2**20
        figures.append((len(plan.layers), plan.search["seconds"], plan.search["total_seconds"], megabytes))
    rows = [[name, own[0], *(f"{figure:.2f}" for figure in own[1:])] for name, own in zip(names, figures, strict=True)]
    ratios = [deep / shallow for shallow, deep in zip(*figures, strict=True)]
    rows.append(["Ratio", *(f"{ratio:.1f}×" for ratio in ratios)])
    if max(ratios) > MOST_GROWTH:
        over.append(rows[-1])
    return markdown((f"On `{cluster}`", "Layers", "Search, s", "Whole dry run, s", "Peak allocated, MiB"), rows)


def pruning(over):
    rows = []
    for name, cluster in PRUNED:
        plans = [apart(planned, name, cluster, options) for options in ({}, {"candidates": EVERY_SPLIT})]
        cost = plans[0].step_seconds / plans[1].step_seconds - 1
        steps, searches = (
            [f"{x.step_seconds * 1e3:.2f}" for x in plans],
            [f"{x.search['seconds']:.2f}" for x in plans],
        )
        rows.append([name, f"`{cluster}`", *steps, f"{cost:+.2%}", *searches])
        if cost > MOST_PRUNING:
            over.append(rows[-1])
    header = "Model", "Cluster", "Pruned step, ms", "Full, ms", "Cost", "Pruned search, s", "Full, s"
    return markdown(header, rows, 2)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--cpu-time", action="store_true", help="count the process's time, not the clock's")
    cpu_time = parser.parse_args().cpu_time
    if cpu_time:
        time.perf_counter = time.process_time  # which the plan's own times come from
    torch.set_num_threads(1)
    # Neither side is charged for what it imports on first use.
    warm = nn.Sequential(nn.Conv2d(1, 1, 1), nn.BatchNorm2d(1), nn.Linear(2, 2)), (torch.zeros(2, 1, 2, 2),)
    torch.export.export(*warm, strict=False)
    layerwise.find_plan(*warm, cluster="h100:1")
    transformers.LlamaForCausalLM  # noqa: B018
    gc.freeze()  # or each child's first collection would copy all of this process's pages
    over = []
    parts = [
        "# The search's time",
        f"Written by `python experiments/search_time.py{' --cpu-time' * cpu_time}`, with torch {torch.__version__}. "
        f"Each time is one run on one core, in {'process CPU' if cpu_time else 'wall-clock'} seconds. Step times are "
        "simulated. [README.md](README.md#the-search) gives the settings.",
        f"## Beside `torch.export`\n\n{speeds(over)}",
        f"## The price on memory alone: Llama 8B on `h100:128x8`\n\n{prices(over)}",
        f"## Ten times the layers\n\n{growth(over)}",
        f"## What pruning costs\n\n{pruning(over)}",
    ]
    publish("search_time", *parts)
    if over:
        sys.exit("These are over their limits:\n" + "\n".join(map(str, over)))


if __name__ == "__main__":
    main()
