"""One GPU's training step under layerwise, beside eager PyTorch and `torch.compile(mode="reduce-overhead")`.

python experiments/gpu_speed.py [MODEL ...] # measure, then write the table and the plot
python experiments/gpu_speed.py --report    # only write them, from your last run's figures
"""

import faulthandler
import itertools
import multiprocessing
import os
import statistics
import sys
import time
import warnings
from concurrent.futures import ProcessPoolExecutor

import gpu_runs as runs
import torch
from records import RESULTS, markdown, publish, store

import layerwise

SMALL = [("alexnet", 128), ("resnet50", 32), ("googlenet", 32), ("inception_v3", 32), ("inception_v3", 8)]
LIBRARIES = [("retinanet", 4), ("unet", 8)]
LARGE = [("resnet50", 256), ("gpt2", 8), *LIBRARIES]
FRAGMENTS = [("alexnet", 128, 2), ("alexnet", 128, 4)]
ROUNDS, ROUND_SECONDS, SWEEPS = 9, 0.12, 3
NAME = "gpu_speed"


def start(case):
    """Returns the wrapped model, its input, its step, its loss, and the seconds to the end of the first step."""
    model, x, loss = runs.workload(case["model"], case["batch"])
    began = time.perf_counter()
    if case["method"] == "compile":
        # RetinaNet keeps its anchors from call to call, which torch's CUDA graphs refuse.
        model = torch.compile(model, mode=None if case["model"] == "retinanet" else "reduce-overhead")
    elif case["method"] != "eager":
        with runs.bf16():
            model = layerwise.parallelize(
                model, (x,), optimizer="momentum", cluster=runs.preset(), **case.get("options", {})
            )
    step = runs.training_step(model, x, loss)
    step().item()
    return model, x, step, loss, time.perf_counter() - began


def unfused(case):
    """Eager, and one CUDA graph on one stream. Neither compiles, so one process serves all the models."""
    steps = []
    for (name, batch), method in itertools.product(SMALL, ("eager", "graph")):
        own = {"model": name, "batch": batch, "method": method, "options": {"fuse": False, "streams": 1}}
        steps.append((own, start(own)[2]))
    torch.cuda.empty_cache()
    runs.take_turn(case)
    return {"rows": [own | {"seconds": runs.median_seconds(step, 0.4)} for own, step in steps]}


class Peer:
    """`torch.compile`'s step, which lives in a process of its own so that the peaks stay apart."""

    @classmethod
    def start(cls, case):
        cls.model, cls.x, cls.step, cls.loss, _ = start({**case, "method": "compile"})
        for _ in range(3):
            cls.step()
        torch.cuda.empty_cache()

    @classmethod
    def figures(cls):
        return figures(cls.model, cls.x, cls.step, cls.loss)

    @classmethod
    def seconds(cls):
        return runs.median_seconds(cls.step, ROUND_SECONDS, 1)


def figures(model, x, step, loss):
    runs.use_one_core()
    return runs.time_and_peak(step, 0.3) | {"host_seconds": runs.host_seconds(model, x, loss)}


def beside(peer, step):
    """The host's speed drifts and the GPU warms up, so the two take turns."""
    theirs = peer.submit(Peer.figures).result()
    rounds = [(runs.median_seconds(step, ROUND_SECONDS, 1), peer.submit(Peer.seconds).result()) for _ in range(ROUNDS)]
    peer.submit(os._exit, 0).exception()
    own_seconds, their_seconds = map(statistics.median, zip(*rounds, strict=True))
    return {"seconds": own_seconds, "compile": theirs | {"seconds": their_seconds}, "rounds": rounds}


def sweep(model, step, counts):
    """The counts take turns, and each keeps its best, since a slow spell of the host only adds time."""
    turns = {count: [] for count in counts}
    for count in counts * SWEEPS:
        model.release_graphs(streams=count)
        step()
        turns[count].append(runs.median_seconds(step, ROUND_SECONDS, 3))
    return {count: min(seconds) for count, seconds in turns.items()}


def measure(case):
    warnings.simplefilter("error", layerwise.FallbackWarning)
    if case["method"] == "unfused":
        return unfused(case)
    if case["method"] == "second start":  # one that outlasts the first shows where it is, and ends
        faulthandler.dump_traceback_later(case["first_seconds"], exit=True)
    result, compares = {}, case["method"] == "layerwise"
    if compares:
        peer = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        compiling = peer.submit(Peer.start, case)
    model, x, step, loss, result["start_seconds"] = start(case)
    if case["method"] == "second start":
        return result
    if case["method"] == "eager":
        torch.cuda.empty_cache()
        runs.take_turn(case)
        return result | figures(model, x, step, loss)
    step().item()  # a part's graphs are recorded at its second call
    model.release_graphs()
    torch.cuda.empty_cache()
    if compares:
        compiling.result()
    runs.take_turn(case)
    model.retune()  # it was tuned while other processes used the GPU
    result |= figures(model, x, step, loss) | (beside(peer, step) if compares else {})
    seen = model.measurements()
    if any(name == case["model"] for name, *_ in FRAGMENTS):  # for the plot
        result |= runs.forecasts(model, x, runs.bf16)
    result |= runs.kernel_summary(seen)
    result |= {"streams": seen["streams"], "fragments": model.plan.fragments}
    result |= {"scheduled_seconds": seen["predicted_seconds"], "replay_seconds": seen["measured_seconds"]}
    counts = list(seen["predicted_seconds"]) * compares
    return result | {"graph_bytes": seen["pool_bytes"], "sweep_seconds": sweep(model, step, counts)}


def second_start(row):
    if row["method"] != "layerwise":
        return {}
    case = {"model": row["model"], "batch": row["batch"], "method": "second start"}
    again = runs.in_process(__file__, case | {"first_seconds": row["start_seconds"]})
    return {"second_start_seconds": again.get("start_seconds")}


def cases():
    rows = [{"model": m, "batch": b, "method": "layerwise"} for m, b in SMALL + LARGE]
    rows += [{"model": m, "batch": b, "method": "eager"} for m, b in LIBRARIES]
    rows += [{"model": "all", "batch": 0, "method": "unfused"}]
    return rows + [
        {"model": m, "batch": b, "method": "fragments", "options": {"fragments": n}} for m, b, n in FRAGMENTS
    ]


def report(stored):
    by_model = {}
    for row in (row for row in stored["rows"] if "error" not in row):
        by_model.setdefault((row["model"], row["batch"]), {}).setdefault(row["method"], []).append(row)
    unfused_rows = [own for row in stored["rows"] for own in row.get("rows", ())]
    plain = {(row["model"], row["batch"], row["method"]): row["seconds"] for row in unfused_rows}
    if graphed := [row for row in unfused_rows if row["method"] == "graph"]:  # for unfused_estimates.py
        store("gpu_unfused", {**stored, "rows": graphed})
    by_model = {key: rows for key, rows in by_model.items() if "layerwise" in rows}
    steps, costs, gains = [], [], []
    for (name, batch), methods in by_model.items():
        own, peer = methods["layerwise"][0], methods["layerwise"][0]["compile"]
        best = {method: min(row["seconds"] for row in rows) for method, rows in methods.items()}
        ablation = [
            plain.get((name, batch, "eager")) or best.get("eager"),
            plain.get((name, batch, "graph")),
            own["sweep_seconds"].get("1"),
            own["seconds"],
            best.get("fragments"),
        ]
        gains += [peer["seconds"] / own["seconds"]] * ((name, batch) in SMALL)
        times = ["–" if seconds is None else f"{seconds * 1e3:.2f}" for seconds in (*ablation, peer["seconds"])]
        steps.append([f"{name}, {batch}", *times, f"**{peer['seconds'] / own['seconds']:.2f}×**"])
        sweep = own["sweep_seconds"]
        costs.append([
            f"{name}, {batch}", own["streams"],
            f"{sweep[str(own['streams'])] / min(sweep.values()) - 1:+.1%}" if sweep else "–",
            f"{own['peak_bytes'] >> 20:,} ({own['peak_bytes'] / peer['peak_bytes']:.2f}×)",
            ", ".join(f"{own[key]:.0f}" if own.get(key) else "–" for key in ("start_seconds", "second_start_seconds")),
        ])  # fmt: skip
    text = [
        f"{stored['gpu']}, torch {stored['torch']}. Milliseconds a step.",
        markdown(
            [
                "Model, batch",
                "Eager",
                "Graph",
                "+ fusion",
                "+ streams (default)",
                "+ fragments",
                "`torch.compile`",
                "Gain",
            ],
            steps,
        ),
        f"Geometric mean of the gain over the {len(gains)} small-batch rows: "
        f"**{statistics.geometric_mean(gains):.2f}×**.",
        markdown(
            [
                "Model, batch",
                "Streams",
                "Over the sweep's best",
                "Peak MiB (of `torch.compile`'s)",
                "First and second start, s",
            ],
            costs,
        ),
    ]
    publish(NAME, *text)
    plot(by_model)


def plot(by_model):
    cut = {
        key: methods["layerwise"] + methods["fragments"] for key, methods in by_model.items() if "fragments" in methods
    }
    figure, axes = runs.panels(len(by_model) + len(cut))
    for axis, methods in zip(axes, by_model.values(), strict=False):
        runs.draw_streams(axis, methods["layerwise"][0])
    for axis, ((name, batch), rows) in zip(axes[len(by_model) :], cut.items(), strict=True):
        rows.sort(key=lambda row: row["fragments"])
        for key, label, style in (("predicted_seconds", "predicted", "o--"), ("seconds", "measured", "o-")):
            axis.plot([row["fragments"] for row in rows], [1e3 * row[key] for row in rows], style, label=label)
        axis.set(
            title=f"{name}, {batch}", xlabel="fragments", ylabel="step, ms", xticks=[row["fragments"] for row in rows]
        )
        axis.set_ylim(0, 1.1 * axis.get_ylim()[1])
        axis.legend()
    axes[0].legend()
    figure.savefig(RESULTS / f"{NAME}.png", dpi=80)


if __name__ == "__main__":
    runs.main(sys.argv, NAME, cases, measure, report, second_start)
