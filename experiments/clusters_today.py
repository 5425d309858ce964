"""OptCNN's comparison on simulations of today's clusters, from one workstation to 1,024 GPUs.

    python experiments/clusters_today.py

It rewrites results/clusters_today.md and its plot, and fails if a plan is slower than data parallelism.
"""

import sys
from functools import cache

import torch
from matplotlib.figure import Figure
from records import markdown
from studies import BATCH, COLOURS, MODELS, gain, images_per_second, plan_for, save, splits

from layerwise import Plan
from layerwise.plan import text as plan_text

SCALING = ("h100:1", "h100:8", "h100:8x8", "h100:128x8")
OTHERS = ("a100:8x8", "l40s:8", "workstation:2x4")


@cache
def planned(model: str, cluster: str) -> Plan:
    print(f"Planning {model} on {cluster}", file=sys.stderr)
    with torch.autocast("cpu", torch.bfloat16):
        return plan_for(model, cluster, optimizer="momentum")


def table(model: str) -> str:
    rows = []
    for cluster in (*SCALING, *OTHERS):
        plan = planned(model, cluster)
        data = plan.baselines["data"]
        speeds = {strategy: f"{images_per_second(plan, strategy):,.0f}" for strategy in COLOURS}
        speeds |= {name: f"({speeds[name]})" for name, own in plan.baselines.items() if not plan_text.fits(plan, own)}
        traffic = f"{plan.bytes_sent / data['bytes_sent']:.0%}" if data["bytes_sent"] else "-"
        gains = (f"{gain(plan, over):.2f}×" for over in (["data"], plan.baselines))
        rows.append([f"`{cluster}`", plan.ranks, *speeds.values(), *gains, traffic, f"{plan.search['seconds']:.1f}"])
    header = ("Cluster", "GPUs", *COLOURS, "Gain over data", "Over the best", "Bytes, of data's", "Search, s")
    return markdown(header, rows)


def plot() -> Figure:
    figure = Figure(figsize=(14, 6.5), layout="constrained")
    figure.suptitle(f"Simulated, batch {BATCH} for each GPU, bf16")
    for model, (upper, lower) in zip(MODELS, figure.subplots(2, len(MODELS)).T, strict=True):
        plans = [planned(model, cluster) for cluster in SCALING]
        gpus = [plan.ranks for plan in plans]
        for order, (strategy, colour) in enumerate(COLOURS.items()):
            speeds = [images_per_second(plan, strategy) / plan.ranks for plan in plans]
            style = "o--" if strategy == "layer-wise" else ".-"
            upper.plot(gpus, speeds, style, color=colour, label=strategy, zorder=10 - order)
        upper.set(title=model, xscale="log", xlabel="H100s", ylabel="images/s for each GPU", ylim=(0, None))
        upper.set_xticks(gpus, map(str, gpus))
        upper.minorticks_off()
        clusters = (*SCALING[1:], *OTHERS)
        bars = lower.barh(clusters, [gain(planned(model, own), ["data"]) for own in clusters], color=COLOURS["data"])
        lower.bar_label(bars, fmt="%.2f×", padding=2)
        lower.margins(x=0.4)
        lower.tick_params(labelleft=model == next(iter(MODELS)))
        lower.set(xlabel="gain over data parallelism", yinverted=True)
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside right upper")
    return figure


def main() -> None:
    parts = [
        "# Today's clusters, simulated",
        "Written by `python experiments/clusters_today.py`. Figures are simulated images/s, and those in brackets "
        "need more memory than the GPU has. Only the search is timed, on one core. "
        "[README.md](README.md#todays-clusters) gives the settings.",
        "![Speed and gain by cluster](clusters_today.png)",
        *(f"## {model}\n\n{table(model)}" for model in MODELS),
        *(
            f"## The plan for VGG-16 on `{own}`\n\n{splits(planned('VGG-16', own))}"
            for own in (SCALING[-1], OTHERS[-1])
        ),
    ]
    save("clusters_today", parts, plot())
    if slow := [f"{m} on {c}" for m in MODELS for c in (*SCALING, *OTHERS) if gain(planned(m, c), ["data"]) < 1]:
        sys.exit("These plans are slower than data parallelism:\n" + "\n".join(slow))


if __name__ == "__main__":
    main()
