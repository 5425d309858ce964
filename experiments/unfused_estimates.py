"""Dry runs with `fuse=False`, from a preset alone, against the GPU steps that the other benchmarks have stored.

It needs no GPU, so it shows at once what a change to the cost model does.
"""

import gpu_runs as runs
import torch
from records import load, markdown, publish

import layerwise


def measured_steps():
    """The GPU, model, batch, options and seconds of each."""
    for record in map(load, ("gpu_unfused", "gpu_memory")):
        for row in record["rows"]:
            if "seconds" in row and row.get("options", {}).get("fuse") is False:
                options = {"cluster": runs.preset(record["gpu"]), **row["options"]}
                yield record["gpu"], row["model"], row["batch"], options, row["seconds"]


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
    publish("unfused_estimates", caption, markdown(header, rows, 2))


if __name__ == "__main__":
    main()
