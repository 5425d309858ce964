"""Plans a model that is not captured whole: all its parts in one search, around what its eager code keeps."""

import re
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from layerwise import _torch
from layerwise.cost_model.cluster import Cluster
from layerwise.cost_model.simulate.constants import MATRIX_EFFICIENCY
from layerwise.cost_model.simulate.simulator import LOSS_COPIES, UNREAD_COPIES
from layerwise.errors import LayerwiseError
from layerwise.graph.capture.sharing import shares_memory
from layerwise.graph.ir import Graph
from layerwise.graph.outputs import behind_a_loss
from layerwise.graph.parts.find import Division
from layerwise.graph.parts.joint import EAGER, join
from layerwise.plan import Plan
from layerwise.plan.data import EagerStretch, PlannedPart
from layerwise.program.transfers import BUCKET_BYTES
from layerwise.search.options import Options

PASSES = 3  # forward, and backward for the operands and the weights
BOUNDARY_COPIES = {"cpu": 0, "cuda": 2}  # of a part's outputs, beyond the next part's input: a graph's, and its seed


def plan_parts(
    blank: Plan,
    division: Division,
    model: nn.Module,
    device: torch.device,
    cluster: Cluster,
    options: Options,
    search: Callable[[Plan, Graph, Options], Plan],
) -> Plan:
    notes, parameters = [], dict(model.named_parameters())
    if division.stopped:
        unseen = f"could be followed only until {division.stopped}"
        if options.memory:
            raise LayerwiseError(f"`memory` cannot be held for a call that {unseen}. Remove the cause, or the budget.")
        notes.append(f"The example {unseen}, so {division.unseen_share:.0%} of the parameters are not planned.")
    if cause := why_whole(division, model, options):
        options = replace(options, strategy="data", pin={})
        notes += [f"No parameter is cut, since {cause}."] * (cluster.ranks > 1)
    ordinary = {name: p for name, p in parameters.items() if p.layout is torch.strided}
    graph = join(division, ordinary, device, options.compact)
    graph.outside_bytes = outside_bytes(division, graph, cluster)
    plan = search(blank, graph, options) if graph.layers else blank
    # A part under `checkpoint` is run again as a whole, so its program need not recompute anything.
    again = {layer.name for call in division.calls if call.checkpointed for layer in call.graph.layers}
    saved = {name: fate for name, fate in plan.saved.items() if layer_of(name) not in again}
    rate = MATRIX_EFFICIENCY * cluster.device.flops_per_second(getattr(torch, plan.options["autocast"] or "float32"))
    seconds = PASSES * division.eager_flops / rate
    without_rule = {op: share for op, share in plan.forecast.get("without_rule", {}).items() if op != EAGER[1:]}
    return replace(
        plan,
        layers=[layer for layer in plan.layers if not layer["name"].endswith(EAGER)],
        saved={first_call(name): fate for name, fate in saved.items()} | saved,
        fallback=division.eager[""].cause,
        eager_share=division.eager_share,
        parts=list_parts(division),
        eager=[
            EagerStretch(module=path, cause=own.cause, line=own.line, share=division.share(own.flops))
            for path, own in division.eager.items()
        ],
        step_seconds=plan.step_seconds + seconds,
        baselines={name: own and slower(own, seconds) for name, own in plan.baselines.items()},
        notes=[*notes, *plan.notes],
        forecast=plan.forecast and {**plan.forecast, "without_rule": without_rule},
    )


def first_call(tensor_name: str) -> str:
    """A module's calls share its programs, so what one of them must not keep, none does."""
    return re.sub(r"@\d+", "", tensor_name)


def layer_of(tensor_name: str) -> str:
    return tensor_name.partition(" ")[0].partition("#")[0].partition("/")[0]


def slower(baseline: dict[str, Any], seconds: float) -> dict[str, Any]:
    return {**baseline, "step_seconds": baseline["step_seconds"] + seconds}


def list_parts(division: Division) -> list[PlannedPart]:
    parts: dict[str, PlannedPart] = {}
    for call in division.calls:
        part = parts.setdefault(call.path, PlannedPart(module=call.path, calls=0, share=0.0))
        part["calls"] += 1
        part["share"] += division.share(call.flops)
    return list(parts.values())


def why_whole(division: Division, model: nn.Module, options: Options) -> str | None:
    """Why the model's eager code needs its parameters as they are."""
    parameters = list(model.parameters())
    if division.sparse or any(parameter.layout is not torch.strided for parameter in parameters):
        return "one is sparse or has a sparse gradient"
    if division.writes and options.strategy == "auto" and not (options.memory or options.pin):
        return "the model changes one, which each rank may do in its own way"
    if any(map(_torch.overrides_operators, parameters)):
        return "one has operators of its own"
    shares = division.aliased or shares_memory(parameters, list(model.buffers()))
    return "one shares memory with another tensor" if shares else None


def outside_bytes(division: Division, graph: Graph, cluster: Cluster) -> int:
    """What the simulator would miss, less the copies for a loss that it adds to the outputs of every part.

    Eager code holds a whole parameter and the next one, and a whole gradient on its way into a bucket.
    """
    gathered = [layer.operands[0].size_bytes for layer in graph.layers if layer.name.endswith(EAGER)]
    in_transit = min(sum(gathered), 2 * max(gathered, default=0) + BUCKET_BYTES) * (cluster.ranks > 1)
    between, unread = (
        graph.outputs[: sum(len(call.graph.outputs) for call in division.calls[:-1])],
        behind_a_loss(graph),
    )
    copies = ((UNREAD_COPIES if index in unread else LOSS_COPIES) for index in range(len(between)))
    spared = (
        value.size_bytes * (n - BOUNDARY_COPIES[cluster.device.kind]) for value, n in zip(between, copies, strict=True)
    )
    return division.saved_bytes + in_transit - sum(spared)
