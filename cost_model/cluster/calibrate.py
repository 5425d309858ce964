"""Replaces a cluster's links by what nccl-tests measured."""

import math
import statistics
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace

from layerwise.cost_model.cluster import Cluster
from layerwise.cost_model.cluster.collectives import Curve, Kind, Link
from layerwise.cost_model.cluster.nccl_tests import LoggedRun
from layerwise.cost_model.cluster.presets import smallest_variant


def calibrate(cluster: Cluster, runs: Iterable[LoggedRun]) -> Cluster:
    """Runs on one node set the node's links, and runs with one rank on each node the network's.

    Runs that use both tiers correct the model for such groups. A tier that no run used keeps its figures.
    A GPU that the logs name with less memory than the cluster's takes its place.
    """
    runs = list(runs)
    cluster = replace(cluster, device=smallest_variant(cluster.device, {gpu for run in runs for gpu in run.devices}))
    curves = _curves(runs)
    if inside := [curve for curve in curves if curve.nodes == 1]:
        cluster = replace(cluster, node=cluster.node.with_curves(inside, "nccl-tests", measured=True))
    spanning = tuple(curve for curve in curves if 1 < curve.nodes < curve.ranks)
    if between := [curve for curve in curves if curve.nodes == curve.ranks]:
        network = cluster.network.with_curves(between, "nccl-tests", measured=True)
        return replace(cluster, network=network, runs=spanning)
    if spanning:
        run = max(spanning, key=lambda curve: (curve.kind != "send", curve.sizes_bytes[-1], curve.nodes))
        return replace(cluster, network=_network_behind(run, replace(cluster, runs=())), runs=spanning)
    return cluster


def _curves(runs: Iterable[LoggedRun]) -> list[Curve]:
    """One curve for each collective and group. A size that was timed several times takes the median."""
    times: dict[tuple[Kind, int, int], dict[float, list[float]]] = defaultdict(lambda: defaultdict(list))
    for run in runs:
        for size_bytes, seconds in run.rows:
            times[run.kind, run.ranks, run.nodes][size_bytes].append(seconds)
    curves = []
    for group, by_size in sorted(times.items()):
        sizes = sorted(by_size)
        if len(sizes) > 64:  # a sweep in fixed steps; keep four sizes in each doubling
            sizes = list({round(4 * math.log2(size)): size for size in sizes}.values())
        curves.append(Curve(*group, tuple(sizes), tuple(statistics.median(by_size[size]) for size in sizes)))
    return curves


def _network_behind(run: Curve, cluster: Cluster) -> Link:
    """The cluster's network, scaled until the model gives the run's time at its largest size."""

    def error(factor: float) -> float:
        scaled = replace(cluster, network=cluster.network.with_bandwidth(factor), per_node=run.ranks // run.nodes)
        return scaled.seconds(run.kind, run.sizes_bytes[-1], run.ranks, run.nodes) / run.seconds[-1]

    low, high = 1e-5, 1e3
    if abs(error(1) - 1) < 0.1 or error(high) > 1:  # the node's links set the pace, so the run says little more
        low = high = 1
    while high / low > 1.001:
        middle = math.sqrt(low * high)
        low, high = (middle, high) if error(middle) > 1 else (low, middle)
    network = cluster.network.with_bandwidth(high)
    alone = replace(cluster, network=network)
    sizes = (2.0**10, 2.0**20, 2.0**30)
    seconds = tuple(alone.seconds("all_reduce", size, 2, 2) for size in sizes)
    curves = network.curves or [Curve("all_reduce", 2, 2, sizes, seconds)]
    return network.with_curves(curves, f"inferred from nccl-tests on {run.nodes} whole nodes", measured=True)
