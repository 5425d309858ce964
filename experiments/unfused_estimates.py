"""Dry runs with `fuse=False`, from a preset alone, against the GPU steps that the other benchmarks have stored.

It needs no GPU, so it shows at once what a change to the cost model does.
"""

import json
import re

import gpu_runs as runs
import torch

import layerwise


def measured_steps():
    """The GPU, model, batch, options and seconds of each."""
    speed = (runs.RESULTS / "gpu_speed.md").read_text()
    gpu = speed.partition(",")[0]
    for name, batch, graph_ms in re.findall(r"^\| (\w+), (\d+) \| [\d.]+ \| ([\d.]+) \|", speed, re.MULTILINE):
        yield gpu, name, int(batch), {"cluster": runs.preset(gpu), "fuse": False, "streams": 1}, float(graph_ms) / 1e3
    memory = json.loads((runs.RESULTS / "gpu_memory.json").read_text())
    for row in memory["rows"]:
        if "seconds" in row and row.get("options", {}).get("fuse") is False:
            yield memory["gpu"], row["model"], row["batch"], row["options"], row["seconds"]


def main():
    rows = []
    for gpu, name, batch, options, seconds in sorted(measured_steps(), key=lambda step: (step[1:3], step[-1])):
        model, x, _ = runs.workload(name, batch, "meta")
        with torch.autocast("cpu", torch.bfloat16, enabled=not name.startswith("resnet:")):
            estimate = layerwise.find_plan(model, (x,), optimizer="momentum", **options).step_seconds
        budget = f"{options['memory'] >> 20:,}" if "memory" in options else "–"
        times = f"{seconds * 1e3:.1f}", f"{estimate * 1e3:.1f}", f"{estimate / seconds - 1:+.0%}"
        rows.append([f"{name}, {batch}", gpu, budget, *times])
    header = ["Model, batch", "GPU", "Budget MiB", "Measured ms", "Simulated ms", "Error"]
    caption = "A case with a budget is planned anew, so it may recompute other tensors than the measured run did."
    text = f"{caption}\n\n{runs.table(header, rows)}\n"
    (runs.RESULTS / "unfused_estimates.md").write_text(text)
    print(text)


if __name__ == "__main__":
    main()
