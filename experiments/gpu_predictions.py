"""Predicted against measured step time and peak on one GPU.

python experiments/gpu_predictions.py [MODEL ...] # measure, then write the table
python experiments/gpu_predictions.py --report    # only write it: the preset's predictions need no GPU
"""

import statistics
import sys
import warnings

import gpu_runs as runs
import torch
from prediction_workloads import workload
from records import load, markdown, publish

import layerwise

# A model, its batch, and a budget in MiB. Constants of the cost model were set on the profiles of these.
STUDIED = [
    ("resnet50", 128, None), ("resnet50", 128, 3072), ("efficientnet_b0", 128, None), ("convnext_tiny", 64, None),
    ("googlenet", 128, None), ("vit_b_16", 64, None), ("gpt2", 8, None), ("bert", 32, None), ("llama", 4, None),
    ("llama", 4, 7168), ("mixtral", 4, None), ("denoiser", 32, None),
    ("resnet34", 256, None), ("wide_resnet50_2", 96, 4096), ("regnet_x_1_6gf", 128, None), ("mnasnet1_0", 192, None),
    ("vit_b_32", 256, None), ("distilbert", 24, None), ("pythia", 8, None), ("qwen3", 2, None), ("qwen3", 2, 8704),
    ("olmoe", 8, None), ("segmenter", 16, None), ("segmenter", 16, 2560),
]  # fmt: skip
# Nothing was fitted to these. Move one up, and choose another, once its profile has changed the cost model.
UNSEEN = [
    ("resnet101", 96, None), ("vgg13_bn", 96, 4096), ("mobilenet_v3_large", 256, None), ("resnext101_32x8d", 48, None),
    ("vit_l_32", 96, None), ("roberta", 32, None), ("opt", 4, None), ("gemma", 8, None), ("gemma", 8, 9216),
    ("qwen3_moe", 4, None), ("volumes", 4, None), ("volumes", 4, 2560),
]  # fmt: skip
MOST_BYTES = 12 * 2**30  # of any of them
NAME = "gpu_predictions"


def options_of(case, own, gpu=None):
    return {"cluster": runs.preset(gpu), "optimizer": own.optimizer, **case["options"]}


def training_step(model, own):
    """An ordinary loop's, with a fused optimizer. AdamW's gradients are clipped."""
    parameters, clips = list(model.parameters()), own.optimizer == "adamw"
    kind, settings = (torch.optim.AdamW, (1e-5,)) if clips else (torch.optim.SGD, (1e-4, 0.9))
    optimizer = kind(parameters, *settings, fused=True)

    def step():
        with runs.bf16():
            loss = own.loss(model(*own.args, **own.kwargs))
        loss.backward()
        if clips:
            torch.nn.utils.clip_grad_norm_(parameters, 1.0)
        optimizer.step()
        optimizer.zero_grad()

    return step


def measure(case):
    warnings.simplefilter("error", layerwise.FallbackWarning)
    own = workload(case["model"], case["batch"], "cuda")
    with runs.bf16():
        model = layerwise.parallelize(own.model, own.args, own.kwargs, **options_of(case, own))
    step = training_step(model, own)
    with runs.room(case, MOST_BYTES):
        step()
        model.release_graphs()
    runs.take_turn(case)
    with runs.bf16():
        timed = layerwise.find_plan(own.model, own.args, own.kwargs, measure=True, **options_of(case, own))
    model.retune()  # it was tuned while other processes used the GPU
    result = runs.time_and_peak(step, 0.6)
    result |= {"predicted_seconds": timed.step_seconds, "streams": model.measurements()["streams"]}
    return result | {"estimated_seconds": model.plan.step_seconds, "predicted_bytes": model.plan.peak_bytes}


def dry_run(row, gpu):
    own = workload(row["model"], row["batch"], "meta")
    with torch.autocast("cpu", torch.bfloat16):
        return layerwise.find_plan(own.model, own.args, own.kwargs, **options_of(row, own, gpu))


def cases(listed):
    options = ({"memory": budget << 20} if budget else {} for _, _, budget in listed)
    return [
        {"model": model, "batch": batch, "method": "layerwise", "options": own}
        for (model, batch, _), own in zip(listed, options, strict=True)
    ]


def errors_of(row, gpu):
    """Of the preset's step, the step with layers timed, and the peak. Another budgeted plan would be another run."""
    seconds, peak_bytes = row["estimated_seconds"], row["predicted_bytes"]
    if not row["options"]:
        plan = dry_run(row, gpu)
        seconds, peak_bytes = plan.step_seconds, plan.peak_bytes
    pairs = (seconds, row["seconds"]), (row.get("predicted_seconds"), row["seconds"]), (peak_bytes, row["peak_bytes"])
    return [predicted and predicted / measured - 1 for predicted, measured in pairs]


def section(stored, listed):
    lines = []
    for row in stored["rows"]:
        if "error" in row or {key: row[key] for key in ("model", "batch", "method", "options")} not in cases(listed):
            continue
        words = f"{row['model']}, {row['batch']}", f"{row['options']['memory'] >> 20:,}" if row["options"] else "–"
        lines.append((words, row, errors_of(row, stored["gpu"])))
    return table(lines) if lines else "Not measured yet."


def earlier_steps():
    """Steps of `gpu_runs.workload` on another GPU than the tables', under an earlier version of layerwise."""
    stored, lines = load("gpu_steps_h100"), []
    for row in stored["rows"]:
        model, x, _ = runs.workload(row["model"], row["batch"], "meta")
        with torch.autocast("cpu", torch.bfloat16):
            plan = layerwise.find_plan(model, (x,), cluster=runs.preset(stored["gpu"]), optimizer="momentum")
        errors = [plan.step_seconds / row["seconds"] - 1, None, plan.peak_bytes / row["peak_bytes"] - 1]
        lines.append(((f"{row['model']}, {row['batch']}", "–"), row, errors))
    return f"{stored['gpu']}, with an earlier version's kernels:", table(lines)


def table(lines):
    rows = []
    for words, row, errors in lines:
        preset, timed, peak = ("–" if error is None else f"{error:+.1%}" for error in errors)
        rows.append([*words, f"{row['seconds'] * 1e3:.2f}", preset, timed, f"{row['peak_bytes'] >> 20:,}", peak])
    columns = [[e for e in column if e is not None] for column in zip(*(line[2] for line in lines), strict=True)]
    medians = [f"{statistics.median(map(abs, own)):.1%}" if own else "–" for own in columns]
    ranges = [f"{min(own):+.1%} to {max(own):+.1%}" if own else "–" for own in columns]
    rows += [[name, "", "", *own[:2], "", own[2]] for name, own in (("Median size", medians), ("Range", ranges))]
    header = "Model, batch", "Budget MiB", "Step ms", "Error, preset alone", "Error, layers timed"
    return markdown([*header, "Peak MiB", "Error in peak"], rows)


def report(stored):
    caption = f"{stored['gpu']}, torch {stored['torch']}. An error is the prediction over the measurement, less 1."
    failures = [
        f"{row['model']}, {row['batch']} failed: {row['error'][:90]}" for row in stored["rows"] if "error" in row
    ]
    unseen, studied = "Workloads that nothing was fitted to:", "Workloads on which constants were set:"
    sections = unseen, section(stored, UNSEEN), studied, section(stored, STUDIED), *earlier_steps()
    publish(NAME, caption, *failures, *sections)


if __name__ == "__main__":
    runs.main(sys.argv, NAME, lambda: cases(UNSEEN + STUDIED), measure, report)
