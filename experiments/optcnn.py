"""The study of Jia, Lin, Qi and Aiken (ICML 2018, OptCNN), on a simulation of their 16 P100s.

    python experiments/optcnn.py

It rewrites results/optcnn.md and its plot, and fails if one of the paper's findings does not come out.
results/README.md explains the differences.
"""

import sys
from functools import cache
from typing import NamedTuple

from matplotlib.figure import Figure
from records import HERE, markdown
from studies import BATCH, COLOURS, gain, images_per_second, plan_for, save, splits, totals

from layerwise import Plan
from layerwise.cost_model.cluster.file import load_cluster


class Published(NamedTuple):
    gain: float  # over the best other strategy, on 16 GPUs
    scaling: float  # from 1 GPU to 16
    search_seconds: float  # for 4 GPUs
    images_per_second: float  # on 1 GPU. This and the next are read off the paper's figures.
    gigabytes: dict[str, float]  # for each step on 16 GPUs


PAPER = {
    "AlexNet": Published(2.2, 12.2, 0.02, 745, {"data": 8.9, "owt": 1.06, "layer-wise": 0.39}),
    "VGG-16": Published(1.5, 14.8, 0.1, 184, {"data": 16.5, "owt": 3.7, "layer-wise": 1.6}),
    "Inception-v3": Published(1.4, 15.5, 0.4, 157, {"data": 2.8, "owt": 2.7, "layer-wise": 2.25}),
}
PAPER_BASELINES = ("data", "model", "owt")
AS_IN_2018 = {"fuse": False, "streams": 1, "fragments": 1, "optimizer": "sgd"}
AS_PUBLISHED = "the paper's assumptions"
# The paper never splits a contracted dim.
SETTINGS = {
    AS_PUBLISHED: ("optcnn_parameter_server.toml", {"pin": {"*": {"reduce": 1}}}),
    "parameter server, all splits": ("optcnn_parameter_server.toml", {}),
    "NCCL, all splits": ("optcnn_nccl.toml", {}),
}
PLOTTED = (AS_PUBLISHED, "NCCL, all splits")
GPUS = (1, 2, 4, 8, 16)
TRAFFIC_TOLERANCE = 0.25
TIE = 0.01  # of a step


@cache
def planned(model: str, setting: str, gpus: int, strategy: str = "auto") -> Plan:
    file, options = SETTINGS[setting]
    cluster = load_cluster(HERE / "clusters" / file).resized(gpus)
    return plan_for(model, cluster, strategy=strategy, **AS_IN_2018, **(options if strategy == "auto" else {}))


def findings(model: str) -> dict[str, tuple[bool | None, str]]:
    """Whether each holds under the paper's assumptions, or None for a tie, and the evidence."""
    plan = planned(model, AS_PUBLISHED, 16)
    convolutions, linear = ([x for x in plan.layers if x["op"] == op] for op in ("conv2d", "linear"))
    by_sample = sum(layer["split"] == {"sample": 16} for layer in convolutions)
    by_channel = sum(set(layer["split"]) == {"channel"} for layer in linear)
    traffic = plan.baselines["data"]["bytes_sent"] / 1e9 / PAPER[model].gigabytes["data"] - 1
    least_gain = gain(plan, plan.baselines)
    channel: tuple[bool | None, str] = by_channel == len(linear), f"{by_channel} of {len(linear)}"
    # One weird trick is the plan with every linear layer by channel.
    if not channel[0] and (loss := gain(plan, ["owt"]) - 1) < TIE:
        channel = None, f"{channel[1]}; by channel, the step is {loss:.1%} longer"
    return {
        "Convolutions by sample": (by_sample == len(convolutions), f"{by_sample} of {len(convolutions)}"),
        "Linear layers by channel": channel,
        "At least as fast as every baseline": (least_gain >= 1, f"{least_gain:.3f}×"),
        "Data parallelism's traffic within 25% of the paper's": (abs(traffic) <= TRAFFIC_TOLERANCE, f"{traffic:+.0%}"),
    }


def summed_seconds(plan: Plan) -> float:
    """The step as the paper's cost model counts it: no transfer runs beside the compute."""
    return plan.step_seconds - plan.forecast["waiting_seconds"] + sum(x["transfer_seconds"] for x in plan.layers)


def findings_table() -> str:
    words = {True: "yes", False: "**no**", None: "no, but a tie"}
    found = [findings(model) for model in PAPER]
    return markdown(("", *PAPER), ([name, *(f"{words[f[name][0]]}: {f[name][1]}" for f in found)] for name in found[0]))


def speed_table() -> str:
    rows = []
    for model in PAPER:
        for setting in SETTINGS:
            plan = planned(model, setting, 16)
            speeds = (f"{images_per_second(plan, strategy):,.0f}" for strategy in COLOURS)
            rows.append(
                [model, setting, *speeds, f"{gain(plan, ['data']):.2f}×", f"{gain(plan, PAPER_BASELINES):.2f}×"]
            )
    return markdown(("Model", "Setting", *COLOURS, "Gain over data", "Over data, model and owt"), rows, 2)


def beside_the_paper(model: str) -> dict[str, tuple[str, object]]:
    paper, plan = PAPER[model], planned(model, AS_PUBLISHED, 16)
    alone = images_per_second(planned(model, AS_PUBLISHED, 1))
    summed = {name: summed_seconds(planned(model, AS_PUBLISHED, 16, name)) for name in ("data", "owt")}
    rows: dict[str, tuple[str, object]] = {
        "Images/s on 1 GPU": (f"{alone:,.0f}", paper.images_per_second),
        "Scaling from 1 to 16 GPUs": (f"{images_per_second(plan) / alone:.1f}×", f"{paper.scaling}×"),
        "The best other strategy's (the paper's scaling over its gain)": (
            f"{images_per_second(plan) / alone / gain(plan, PAPER_BASELINES):.1f}×",
            f"{paper.scaling / paper.gain:.1f}×",
        ),
        "Gain over the best other strategy": (f"{gain(plan, PAPER_BASELINES):.2f}×", f"{paper.gain}×"),
        "The same with no overlap": (f"{min(summed.values()) / summed_seconds(plan):.2f}×", f"{paper.gain}×"),
        "Gain over data parallelism with no overlap": (f"{summed['data'] / summed_seconds(plan):.2f}×", "-"),
    }
    for strategy, gigabytes in paper.gigabytes.items():
        rows[f"GB sent in a step: {strategy}"] = f"{totals(plan)[strategy]['bytes_sent'] / 1e9:.2f}", gigabytes
    seconds = planned(model, AS_PUBLISHED, 4).search["seconds"]
    return rows | {"Search for 4 GPUs, s (timed here, on one core)": (f"{seconds:.2f}", paper.search_seconds)}


def comparison_table() -> str:
    columns = [beside_the_paper(model) for model in PAPER]
    header = ("", *(cell for model in PAPER for cell in (model, "paper")))
    return markdown(header, ([name, *(cell for own in columns for cell in own[name])] for name in columns[0]))


def plot() -> Figure:
    figure = Figure(figsize=(11, 6), layout="constrained")
    figure.suptitle(f"Simulated P100s, batch {BATCH} for each GPU, fp32")
    for setting, row in zip(PLOTTED, figure.subplots(len(PLOTTED), len(PAPER), sharey="col"), strict=True):
        for model, axes in zip(PAPER, row, strict=True):
            for order, (strategy, colour) in enumerate(COLOURS.items()):
                speeds = [images_per_second(planned(model, setting, gpus), strategy) for gpus in GPUS]
                style = "o--" if strategy == "layer-wise" else ".-"
                axes.plot(GPUS, speeds, style, color=colour, label=strategy, zorder=10 - order)
            axes.set(title=f"{model}: {setting}", xlabel="GPUs", ylabel="images/s", xticks=GPUS)
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=len(COLOURS))
    return figure


def main() -> None:
    plans = [("AlexNet", 16), ("VGG-16", 16), ("Inception-v3", 16), ("VGG-16", 4)]
    parts = [
        "# OptCNN on 16 simulated P100s",
        "Written by `python experiments/optcnn.py`. Every figure is simulated from data sheets, except the paper's "
        "and the search's time. [README.md](README.md#optcnn) gives the settings and explains the "
        "differences.",
        *("## The paper's findings, under its assumptions", findings_table()),
        *("## Beside the paper, under its assumptions", comparison_table()),
        *("## Images/s on 16 GPUs", speed_table(), "![Images/s against GPUs](optcnn.png)"),
        "## Plans under the paper's assumptions",
        *(f"{model} on {gpus} GPUs:\n\n{splits(planned(model, AS_PUBLISHED, gpus))}" for model, gpus in plans),
        "## Plans under NCCL, with all splits",
        *(f"{model} on 16 GPUs:\n\n{splits(planned(model, 'NCCL, all splits', 16))}" for model in PAPER),
    ]
    save("optcnn", parts, plot())
    if failed := [f"{model}: {name}" for model in PAPER for name, own in findings(model).items() if own[0] is False]:
        sys.exit("These findings do not come out:\n" + "\n".join(failed))


if __name__ == "__main__":
    main()
