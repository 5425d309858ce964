"""Predicted against measured step time and peak on one GPU. Each prediction is a dry run's, with the layers timed.

python experiments/gpu_predictions.py [MODEL ...] # measure, then write the table and the plot
python experiments/gpu_predictions.py --report    # only write them, from the stored figures
"""

import statistics
import sys
import warnings

import gpu_runs as runs
from records import RESULTS, markdown, publish

import layerwise

MODELS = [
    ("alexnet", 512), ("vgg16", 128), ("resnet18", 256), ("resnet50", 256), ("resnet50", 32), ("googlenet", 256),
    ("mobilenet_v2", 256), ("convnext_tiny", 128), ("vit_b_16", 64), ("gpt2", 8), ("inception_v3", 32),
]  # fmt: skip
UNSEEN = [("squeezenet1_1", 256), ("resnext50_32x4d", 128), ("efficientnet_b0", 128)]  # no constant was fitted to these
MOST_BYTES = 14 * 2**30  # of any of them
NAME = "gpu_predictions"


def measure(case):
    warnings.simplefilter("error", layerwise.FallbackWarning)
    module, x, loss = runs.workload(case["model"], case["batch"])
    with runs.bf16():
        model = layerwise.parallelize(module, (x,), optimizer="momentum", cluster=runs.preset())
    step = runs.training_step(model, x, loss)
    with runs.room(case, MOST_BYTES):
        step()
        model.release_graphs()
    runs.take_turn(case)
    result = runs.forecasts(model, x, runs.bf16)
    model.retune()  # it was tuned while other processes used the GPU
    result |= runs.time_and_peak(step) | runs.kernel_summary(model.measurements())
    seen = model.measurements()
    result |= {"scheduled_seconds": seen["predicted_seconds"], "replay_seconds": seen["measured_seconds"]}
    return result | {"streams": seen["streams"], "graph_bytes": seen["pool_bytes"]}


def report(stored):
    rows, errors = [], []
    for row in stored["rows"]:
        name = f"{row['model']}, {row['batch']}" + " †" * ((row["model"], row["batch"]) in UNSEEN)
        if "error" in row:
            rows.append([name, f"failed: {row['error'][:90]}", "", "", "", "", ""])
            continue
        timed, estimated = (row[key] / row["seconds"] - 1 for key in ("predicted_seconds", "estimated_seconds"))
        peak = row["streams"], f"{row['peak_bytes'] >> 20:,}", f"{row['predicted_bytes'] / row['peak_bytes'] - 1:+.1%}"
        rows.append([name, f"{row['seconds'] * 1e3:.2f}", f"{timed:+.1%}", f"{estimated:+.1%}", *peak])
        errors.append(abs(timed))
    header = ["Model, batch", "Step ms", "Error, layers timed", "Error, preset alone", "Streams"]
    header += ["Peak MiB", "Error in peak"]
    caption = f"{stored['gpu']}, torch {stored['torch']}. The cost model was fitted to all but the models marked †."
    text = [caption, markdown(header, rows)]
    if errors:
        text.append(f"With layers timed: {statistics.median(errors):.1%} at the median, {max(errors):.1%} at worst.")
    publish(NAME, *text)
    plot([row for row in stored["rows"] if row.get("replay_seconds")])


def plot(rows):
    if rows:
        figure, axes = runs.panels(len(rows))
        for axis, row in zip(axes, rows, strict=True):
            runs.draw_streams(axis, row)
        axes[0].legend()
        figure.savefig(RESULTS / f"{NAME}.png", dpi=64)


if __name__ == "__main__":
    cases = [{"model": model, "batch": batch, "method": "layerwise"} for model, batch in MODELS + UNSEEN]
    runs.main(sys.argv, NAME, lambda: cases, measure, report)
