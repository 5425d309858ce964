"""What the GPU benchmarks share: the workloads, one training loop, and a process for each measurement.

Processes compile at once and are timed in turn, so each has a peak of its own and the GPU to itself.
"""

import contextlib
import fcntl
import functools
import json
import multiprocessing
import os
import statistics
import subprocess
import sys
import tempfile
import time
import traceback
from collections import Counter
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path

import torch
import torch.nn.functional as F
from records import load, store
from torch import nn

import layerwise

IDLE_BYTES = 1.3 * 2**30  # what a waiting process keeps on the GPU: its context, its weights and its batch
CURVES = [
    ("scheduled_seconds", "graphs, predicted", "o--"),
    ("replay_seconds", "graphs, measured", "o-"),
    ("sweep_seconds", "whole step", "s-"),
]


class LanguageLoss(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, tokens):
        return self.model(tokens, labels=tokens, use_cache=False).loss


class DetectionLoss(nn.Module):
    """RetinaNet on a ResNet-50, with 8 boxes in each image. Its matching of boxes to anchors branches on values."""

    def __init__(self, batch, pixels):
        import torchvision

        super().__init__()
        self.model = torchvision.models.detection.retinanet_resnet50_fpn(weights=None, weights_backbone=None)
        corners = torch.rand(batch, 8, 2) * pixels / 2
        boxes = torch.cat([corners, corners + 32 + torch.rand(batch, 8, 2) * pixels / 3], 2)
        self.targets = [{"boxes": own, "labels": torch.randint(1, 91, (8,))} for own in boxes]

    def forward(self, images):
        return sum(self.model(list(images), self.targets).values())


class DenoisingLoss(nn.Module):
    """The U-Net of DDPM at 256 pixels, with 114M parameters."""

    def __init__(self, batch):
        import diffusers

        super().__init__()
        downs, ups = ["DownBlock2D"] * 6, ["UpBlock2D"] * 6
        downs[4], ups[1] = "AttnDownBlock2D", "AttnUpBlock2D"
        channels = 128, 128, 256, 256, 512, 512
        self.model = diffusers.UNet2DModel(256, block_out_channels=channels, down_block_types=downs, up_block_types=ups)
        self.register_buffer("times", torch.randint(1000, (batch,)))

    def forward(self, images):
        return F.mse_loss(self.model(images, self.times).sample, images)


def workload(name, batch, device="cuda"):
    """A model, a batch, and the loss of the model's output."""
    torch.manual_seed(0)
    with torch.device(device):
        if name == "gpt2":
            import transformers

            model = LanguageLoss(transformers.GPT2LMHeadModel(transformers.GPT2Config()))
            return model, torch.randint(50257, (batch, 1024)), lambda loss: loss
        if name in ("retinanet", "unet"):
            model, pixels = (DetectionLoss(batch, 800), 800) if name == "retinanet" else (DenoisingLoss(batch), 256)
            images = torch.rand(batch, 3, pixels, pixels).contiguous(memory_format=torch.channels_last)
            return model.to(memory_format=torch.channels_last), images, lambda loss: loss
        import torchvision

        if name.startswith("resnet:"):  # the number of bottleneck blocks in each stage
            model = torchvision.models.ResNet(torchvision.models.resnet.Bottleneck, [*map(int, name[7:].split(","))])
        else:
            branchy = {"init_weights": False} if name in ("googlenet", "inception_v3") else {}
            model = torchvision.models.get_model(name, **branchy)
        pixels = 299 if name == "inception_v3" else 224
        images, labels = torch.randn(batch, 3, pixels, pixels), torch.randint(1000, (batch,))

    def loss(output):
        heads = output if isinstance(output, tuple) else [output]
        return sum((F.cross_entropy(head, labels) for head in heads[1:]), F.cross_entropy(heads[0], labels))

    last = torch.channels_last
    return model.to(memory_format=last), images.contiguous(memory_format=last), loss


def bf16():
    return torch.autocast("cuda", torch.bfloat16)


def training_step(model, x, loss, precision=bf16, optimizer=None):
    optimizer = optimizer or torch.optim.SGD(model.parameters(), 1e-4, 0.9, fused=True)

    def step():
        with precision():
            value = loss(model(x))
        value.backward()
        optimizer.step()
        optimizer.zero_grad()
        return value.detach()

    return step


def median_seconds(step, total_seconds=1.0, runs=5):
    """The median of several runs of steps."""

    def run(count):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(count):
            step()
        torch.cuda.synchronize()
        return (time.perf_counter() - start) / count

    count = max(1, int(total_seconds / runs / run(2)))
    return statistics.median(run(count) for _ in range(runs))


def host_seconds(model, x, loss, steps=10):
    """How long the host takes to launch each part of a step, starting from an idle GPU."""
    optimizer, laps = torch.optim.SGD(model.parameters(), 0.0, 0.9, fused=True), {}

    def lap(name, work):
        start = time.perf_counter()
        result = work()
        laps.setdefault(name, []).append(time.perf_counter() - start)
        return result

    for _ in range(steps):
        torch.cuda.synchronize()
        with bf16():
            output = lap("forward", functools.partial(model, x))
            value = lap("loss", functools.partial(loss, output))
        lap("backward", value.backward)
        lap("optimizer", optimizer.step)
        lap("zero_grad", optimizer.zero_grad)
    return {name: statistics.median(seconds) for name, seconds in laps.items()}


def use_one_core():
    """A virtual machine's cores differ in speed, so processes that are compared use the same."""
    core = max(os.sched_getaffinity(0))
    for thread in Path("/proc/self/task").iterdir():
        with contextlib.suppress(ProcessLookupError):
            os.sched_setaffinity(int(thread.name), {core})


def time_and_peak(step, total_seconds=1.0):
    """The peak is all that the allocator reserves, since a CUDA graph's memory does not count as allocated."""
    step()
    median_seconds(step, total_seconds / 2, 1)  # a GPU that has been idle is faster at first
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    seconds = median_seconds(step, total_seconds)
    peaks = {"peak_bytes": torch.cuda.max_memory_reserved(), "allocated_bytes": torch.cuda.max_memory_allocated()}
    return {"seconds": seconds, **peaks}


def take_turn(case):
    """Waits until every process has asked for a turn or has ended, and then for the GPU."""
    folder = Path(case["folder"])
    (folder / f"ready-{case['number']}").touch()
    print(f"ready: {case['model']}, {case['batch']}, {case['method']}", file=sys.stderr, flush=True)
    while len(list(folder.glob("ready-*"))) < case["everyone"]:
        time.sleep(0.2)
    # The lock lasts as long as the process, since a context that is being destroyed would disturb the next timing.
    fcntl.flock(os.open(folder / "lock", os.O_WRONLY | os.O_CREAT), fcntl.LOCK_EX)


@contextlib.contextmanager
def room(case, size_bytes):
    """Waits until the processes that are warming up leave `size_bytes` of the GPU, and holds them meanwhile."""
    folder = Path(case["folder"])
    mine, total_bytes = folder / f"holds-{case['number']}", torch.cuda.mem_get_info()[1]
    shared_bytes = total_bytes - IDLE_BYTES * case["everyone"]
    while not mine.exists():
        with (folder / "door").open("w") as door:
            fcntl.flock(door, fcntl.LOCK_EX)
            held = []
            for path in folder.glob("holds-*"):
                with contextlib.suppress(FileNotFoundError):  # it has just left
                    held.append(int(path.read_text()))
            if not held or sum(held) + size_bytes <= shared_bytes:
                mine.write_text(str(size_bytes))
        time.sleep(0.2)
    try:
        yield
    finally:
        torch.cuda.empty_cache()
        mine.unlink()


def in_process(script, case):
    with tempfile.TemporaryFile("w+") as output:  # the compiler's workers would hold a pipe open
        done = subprocess.run([sys.executable, script, "--case", json.dumps(case)], stdout=output)
        output.seek(0)
        lines = output.readlines()
    return json.loads(lines[-1]) if lines and not done.returncode else {"error": f"exit status {done.returncode}"}


def main(argv, name, cases, measure, report, afterwards=None):
    """`afterwards(case)` adds to a row once all have been timed, while the caches are still there."""
    if argv[1:2] == ["--case"]:
        try:
            result = measure(json.loads(argv[2]))
        except Exception as error:  # one case's failure is a result, and the others go on
            traceback.print_exc()
            result = {"error": f"{type(error).__name__}: {error}"}
        print(json.dumps(result), flush=True)
        for child in multiprocessing.active_children():
            child.kill()
        os._exit(0)  # the others are waiting
    if argv[1:] != ["--report"]:
        rows = [row for row in cases() if not argv[1:] or row["model"] in argv[1:]]
        if not rows:
            sys.exit(f"No case has such a model. Choose from {', '.join(sorted({row['model'] for row in cases()}))}.")
        results = {"gpu": torch.cuda.get_device_name(), "torch": torch.__version__, "rows": []}
        before = (load(name) if argv[1:] else None) or results
        if (before["gpu"], before["torch"]) == (results["gpu"], results["torch"]):  # the other models' rows stay
            results = {**before, "rows": [row for row in before["rows"] if row["model"] not in argv[1:]]}
        with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(len(rows)) as pool:
            os.environ.update(TORCHINDUCTOR_CACHE_DIR=f"{folder}/inductor", LAYERWISE_CACHE=f"{folder}/layerwise")

            def run(number):
                result = in_process(
                    argv[0], {**rows[number], "folder": folder, "number": number, "everyone": len(rows)}
                )
                (Path(folder) / f"ready-{number}").touch()
                (Path(folder) / f"holds-{number}").unlink(missing_ok=True)
                return {**rows[number], **result}

            for future in as_completed([pool.submit(run, number) for number in range(len(rows))]):
                results["rows"] = sorted(
                    [*results["rows"], future.result()], key=lambda row: (row["model"], row["batch"])
                )
                store(name, results)
            if afterwards:
                new = [
                    row
                    for row in results["rows"]
                    if "error" not in row and row["model"] in (argv[1:] or [row["model"]])
                ]
                for row, more in zip(new, pool.map(afterwards, new), strict=True):
                    row.update(more)
                    store(name, results)
    if (stored := load(name)) is None:
        sys.exit(f"There is no {name}.json to report from. Run this on a GPU first, without --report.")
    report(stored)


def forecasts(model, x, precision):
    """The step as a dry run predicts it, with the layers timed on this GPU and from the preset alone."""
    options = {name: model.plan.options[name] for name in ("optimizer", "fuse", "fragments")}
    with precision():
        plan = layerwise.find_plan(model.module, (x,), cluster=preset(), measure=True, **options)
    by_op = Counter()
    for layer in plan.layers:
        by_op[layer["op"]] += layer["forward_seconds"] + layer["backward_seconds"]
    return {
        "predicted_seconds": plan.step_seconds,
        "estimated_seconds": model.plan.step_seconds,
        "predicted_bytes": plan.peak_bytes,
        "predicted_by_op": {op: round(seconds, 6) for op, seconds in by_op.most_common(10)},
        "predicted_by_streams": plan.forecast["stream_seconds"],
    }


def kernel_summary(measurements):
    """The count and the seconds, each timed alone, of each kind of kernel."""
    kinds = {}
    for name, seconds in measurements["kernels"]:
        words = [word for word in ("pool", "pad", "norm", "softmax") if word in name and name.startswith("triton")]
        kind = " ".join([name[:10], *words[:1]]) if name.startswith("triton") else name
        count, total = kinds.get(kind, (0, 0))
        kinds[kind] = count + 1, round(total + seconds, 7)
    return {
        "kernels": {kind: f"{count}, {total * 1e3:.3f} ms" for kind, (count, total) in kinds.items()},
        "placed": measurements["placed"],
    }


def preset(gpu=None):
    return "h200:1" if "H200" in (gpu or torch.cuda.get_device_name()) else "h100:1"


def draw_streams(axis, row):
    """Time against the stream count: the graphs' as predicted and as measured, and the whole step's if it was swept."""
    for key, label, style in CURVES:
        if times := row.get(key):
            axis.plot(list(map(int, times)), [1e3 * seconds for seconds in times.values()], style, label=label)
    axis.set(title=f"{row['model']}, {row['batch']}", xlabel="streams", ylabel="ms")
    axis.set_ylim(0, 1.1 * axis.get_ylim()[1])


def panels(count):
    import matplotlib.pyplot as plt

    columns, rows = min(count, 5), -(-count // 5)
    figure = plt.figure(figsize=(3.4 * columns, 3 * rows), layout="constrained")
    return figure, [figure.add_subplot(rows, columns, number + 1) for number in range(count)]
