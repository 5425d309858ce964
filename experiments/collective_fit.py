"""Fits the presets' collective curves to published timings, and checks the model on data left out of a fit.

    python experiments/collective_fit.py DATA_FOLDER [--write-presets]

results/README.md lists the files that DATA_FOLDER holds, and where they come from.
"""

import argparse
import itertools
import tomllib
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from unittest import mock

import numpy as np
import pandas as pd
from records import HERE, markdown, publish

from layerwise.cost_model.cluster import Cluster
from layerwise.cost_model.cluster.calibrate import calibrate
from layerwise.cost_model.cluster.collectives import Curve, parse_kind
from layerwise.cost_model.cluster.file import load_cluster, toml_lines
from layerwise.cost_model.cluster.nccl_tests import LoggedRun, read_runs
from layerwise.cost_model.simulate import constants

KNOTS_BYTES = 2.0 ** np.array([10, 15, 19, 22, 25, 29])
CANDIDATES = {"TREE_FILL": (2, 3, 4, 5, 6, 7), "TREE_EXPOSED": (0.05, 0.1, 0.15, 0.2)}


def read_aiconfigurator(folder: Path, device: str) -> list[LoggedRun]:
    table = pd.read_csv(next(folder.glob(f"aiconfigurator_{device}_*.csv"))).query("nccl_dtype == 'half'")
    return [
        LoggedRun(
            parse_kind(name),
            int(ranks),
            1,
            device,
            tuple(zip(2.0 * rows.message_size, rows.latency / 1e3, strict=True)),
        )
        for (name, ranks), rows in table.sort_values("message_size").groupby(["op_name", "num_gpus"])
    ]


def read_vidur(folder: Path) -> list[LoggedRun]:
    """About a thousand noisy sizes a group, reduced to the median of each half doubling."""
    table = pd.read_csv(folder / "vidur_a100_dgx_all_reduce.csv")
    runs = []
    for (ranks, per_node), rows in table.groupby(["num_workers", "devices_per_node"]):
        bins = rows.groupby((2 * np.log2(rows.size_bytes)).round()).median()
        points = tuple(zip(bins.size_bytes, bins.median_ms / 1e3, strict=True))
        runs.append(LoggedRun("all_reduce", int(ranks), int(ranks // per_node), "a100", points))
    return runs


def read_many_nodes() -> dict[str, list[LoggedRun]]:
    """By source. A run's device is the preset that stands for it."""
    return {
        name: [
            LoggedRun(
                run["kind"],
                8 * run["nodes"],
                run["nodes"],
                source["preset"],
                tuple((run["first_mib"] * 2.0**20 * 4**i, time / 1e6) for i, time in enumerate(run["microseconds"])),
            )
            for run in source["runs"]
        ]
        for name, source in tomllib.loads((HERE / "many_node_runs.toml").read_text()).items()
    }


def fit(run: LoggedRun, knots: np.ndarray) -> Curve:
    """The line through `knots`, straight between them, with the least squared relative error."""
    sizes, seconds = np.array(run.rows).T
    basis = np.stack([np.interp(sizes, knots, unit) for unit in np.eye(len(knots))], axis=1)
    basis[:, -1] *= np.maximum(sizes / knots[-1], 1)
    times = np.linalg.lstsq(basis / seconds[:, None], np.ones(len(sizes)))[0]
    return Curve(run.kind, run.ranks, run.nodes, tuple(knots.tolist()), tuple(float(f"{t:.3g}") for t in times))


def write_presets(folder: Path) -> None:
    links = {
        f"{device}_node": {
            "source": f"fitted to ai-dynamo/aiconfigurator's {device.upper()} timings",
            "curves": [fit(run, KNOTS_BYTES).to_dict() for run in read_aiconfigurator(folder, device)],
        }
        for device in ("a100", "h100", "l40s")
    }
    network = read_runs(folder / "nccltests_h100_10node_10gpu.log")
    links["h100_network"] = {
        "source": "fitted to xxrjun/nccl-tests-cluster's timings on ten H100 nodes",
        "curves": [fit(run, 2.0 ** np.array([25, 27, 32])).to_dict() for run in network],
    }
    header = "# Written by experiments/collective_fit.py. experiments/results/README.md credits their data."
    (HERE.parent / "cost_model" / "cluster" / "fitted_curves.toml").write_text(
        "\n".join([header, *toml_lines(links), ""])
    )


def errors(cluster: Cluster, runs: list[LoggedRun]) -> np.ndarray:
    return np.array(
        [abs(cluster.seconds(run.kind, size, run.ranks, run.nodes) / t - 1) for run in runs for size, t in run.rows]
    )


def checks(folder: Path) -> Iterator[tuple[str, str, np.ndarray]]:
    nodes = {device: read_aiconfigurator(folder, device) for device in ("a100", "h100", "l40s")}
    inside = read_runs(folder / "nccltests_h100_1node_8gpu.log")
    between = read_runs(folder / "nccltests_h100_10node_10gpu.log")
    vidur = read_vidur(folder)
    sets = [(f"{device}:8", f"{device.upper()} node, aiconfigurator", runs) for device, runs in nodes.items()]
    sets += [("h100:8", "H100 node, nccl-tests", inside), ("h100:10x1", "H100 network, nccl-tests", between)]
    for spec, name, runs in [*sets, ("a100:2x8", "A100, 1 and 2 nodes, Vidur", vidur)]:
        kept, left_out = ([replace(run, rows=run.rows[start::2]) for run in runs] for start in (0, 1))
        yield "every other size", name, errors(calibrate(load_cluster(spec), kept), left_out)
    for spec, name, runs in sets[:3]:
        kept, left_out = ([run for run in runs if (run.ranks == 4) == held] for held in (False, True))
        yield "groups of 4, from 2 and 8", name, errors(calibrate(load_cluster(spec), kept), left_out)
    small = [replace(run, rows=tuple(row for row in run.rows if row[0] < 2**25)) for run in nodes["h100"]]
    small = [run for run in small if run.ranks == 8]
    yield (
        "sizes below a log's 32 MiB",
        "H100 node, aiconfigurator",
        errors(calibrate(load_cluster("h100:8"), inside), small),
    )
    yield "the machine: preset `h100`", "H100 node, nccl-tests", errors(load_cluster("h100:8"), inside)
    tiers = [run for run in vidur if run.nodes in (1, run.ranks)]
    for cards in (1, 2, 4, 8):  # the data does not say
        cluster = calibrate(replace(load_cluster("a100:2x8"), cards=cards), tiers)
        spanning = [run for run in vidur if run not in tiers]
        yield f"groups on both tiers, taking {cards} card(s)", "A100, 2 nodes, Vidur", errors(cluster, spanning)
    for spec, name, runs in sets[:3] + sets[4:]:
        yield "nothing: the preset's own data", name, errors(load_cluster(spec), runs)


def many_node_checks(folder: Path) -> Iterator[tuple[str, str, np.ndarray]]:
    """H100s are calibrated on the logs of one node and of the network alone, which come from yet another cluster."""
    logs = [run for name in ("1node_8gpu", "10node_10gpu") for run in read_runs(folder / f"nccltests_h100_{name}.log")]
    clusters = {"h100": calibrate(load_cluster("h100:10x8"), logs), "a100": load_cluster("a100:2x8")}

    def of(runs: list[LoggedRun]) -> np.ndarray:
        return np.concatenate([errors(clusters[run.device], [run]) for run in runs])

    sources = read_many_nodes()
    runs = sorted(itertools.chain(*sources.values()), key=lambda run: (run.kind, run.device, run.nodes))
    for (kind, device, nodes), group in itertools.groupby(runs, lambda run: (run.kind, run.device, run.nodes)):
        yield "nothing", f"{kind}, `{device}:{nodes}x8`", of(list(group))
    sources = {name: runs for name, runs in sources.items() if runs[0].kind != "send"}  # no candidate bears on a send
    runs = list(itertools.chain(*sources.values()))
    yield "nothing", "all but send", of(runs)
    trials = {}
    for values in itertools.product(*CANDIDATES.values()):
        with mock.patch.multiple(constants, **dict(zip(CANDIDATES, values, strict=True))):
            trials[values] = {name: of(own) for name, own in sources.items()}

    def best(without: str | None) -> tuple[float, ...]:
        return min(trials, key=lambda values: sum(trials[values][name].sum() for name in sources if name != without))

    print("Least mean error on all sources:", dict(zip(CANDIDATES, best(None), strict=True)))
    unseen = {name: trials[best(name)][name] for name in sources}
    for name, found in unseen.items():
        yield "its source", name, found
    found = np.concatenate(list(unseen.values()))
    large = np.array([size >= 2**25 for run in runs for size, _ in run.rows])
    yield "its source", "all but send", found
    yield "its source", "all but send, under 32 MiB", found[~large]
    yield "its source", "all but send, from 32 MiB", found[large]


def error_table(checked: Iterator[tuple[str, str, np.ndarray]]) -> str:
    rows = (
        [left_out, name, len(found), *(f"{error:.1%}" for error in np.percentile(found, [50, 90, 100]))]
        for left_out, name, found in checked
    )
    return markdown(["Left out", "Data", "Points", "Median error", "90th percentile", "Worst"], rows, 2)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument(
        "--write-presets", action="store_true", help="refit cost_model/cluster/fitted_curves.toml first"
    )
    args = parser.parse_args()
    if not list(args.folder.glob("aiconfigurator_*.csv")):
        parser.error(f"{args.folder} does not hold the data files")
    if args.write_presets:
        write_presets(args.folder)
    parts = ["# Error of the collective model", error_table(checks(args.folder))]
    parts += ["## Many nodes", "The runs are in `../many_node_runs.toml`.", error_table(many_node_checks(args.folder))]
    publish("collective_fit", *parts)


if __name__ == "__main__":
    main()
