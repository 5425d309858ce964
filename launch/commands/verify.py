"""`layerwise verify`: a plan's results beside the plain model's."""

import copy
import json
import math
import statistics
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any

import torch
import torch.distributed as dist
import typer
from rich.table import Column, Table
from torch import Tensor, nn

from layerwise.errors import LayerwiseError
from layerwise.graph.capture.selection import OutputKeys, selected
from layerwise.launch import job
from layerwise.launch.commands import flags
from layerwise.launch.commands.terminal import print_plan
from layerwise.launch.models.sources import AMP, ExampleCall, Source, tensors_in
from layerwise.plan import Plan
from layerwise.runtime.module.parallel import ParallelModule
from layerwise.runtime.ranks.groups import join, world
from layerwise.runtime.split.tensor import whole

Results = dict[str, dict[str, Tensor | None]]  # by kind, then by name

PASSES = 2  # on a GPU, the second replays the graphs that the first recorded
TOLERANCE = 1e-5  # in float64, with room for models that compute their norms in float32 regardless
AMP_SLACK = 4  # times the plain model's own rounding error
# Some gradients are zero but for rounding, so no tensor counts as smaller than this share of its kind's largest.
FLOOR, AMP_FLOOR = 1e-3, 5e-2


@dataclass(frozen=True)
class Difference:
    kind: str
    tensors: int
    error: float
    allowed: float
    worst: str

    @property
    def agrees(self) -> bool:
        return self.error <= self.allowed


@flags.with_shared_flags
def verify(
    source: Source,
    plan: flags.PlanFile = None,
    as_json: flags.AsJson = False,
    *,
    options: dict[str, Any],
) -> None:
    """Check that a plan gives the plain model's outputs, gradients, buffers and weights. Exit status 1 if not."""
    found, rows, planned = compare(source, {**options, "plan": plan})
    agrees, console = all(row.agrees for row in rows), job.console()
    if as_json and world().rank == 0:
        results = [asdict(row) | {"error": row.error if math.isfinite(row.error) else None} for row in rows]
        print(json.dumps({"agrees": agrees, "ran_as_planned": planned, "results": results}))
    elif world().rank == 0:
        print_plan(found)
        table = Table("result", "tensors", "error", "allowed", Column("worst", overflow="fold"), "", box=None)
        for row in rows:
            verdict = "ok" if row.agrees else "DIFFERS"
            table.add_row(row.kind, str(row.tensors), f"{row.error:.1e}", f"{row.allowed:.1e}", row.worst, verdict)
        subject = "The plan" if planned else "The plan did not run. Its fallback"
        verdict, precision = "agrees with" if agrees else "DIFFERS from", source.amp or "float64"
        console.print("", table, f"{subject} {verdict} the plain model, in {precision} with dropout off.")
    world().agree("the end of verify")  # torchrun stops rank 0 as soon as another exits with an error
    if not agrees:
        raise typer.Exit(1)


def compare(source: Source, options: Mapping[str, Any]) -> tuple[Plan, list[Difference], bool]:
    """The plan, the worst error of each kind of result on any rank, and whether the plan's program ran."""
    device, ranks = join(), world()
    torch.manual_seed(0)
    plain = ranks.together("building the model", lambda: without_dropout(source.build(device)))
    for tensor in (*plain.parameters(), *plain.buffers()):
        _from_rank_0(tensor.data)
    with source.autocast(device):
        parallel = job.wrap(copy.deepcopy(plain), source.example(device), options)
    plan = parallel.plan
    calls = [source.example(device, step * plan.replicas + parallel.replica) for step in range(PASSES)]
    if source.amp is None:  # the plan is chosen for the real precision, and run in one that hides no mistake
        plain, calls = plain.double(), [_doubled(call) for call in calls]
        roomy = replace(plan, memory_bytes=2 * plan.memory_bytes, host_bytes=2 * plan.host_bytes)
        parallel = job.wrap(copy.deepcopy(plain), calls[0], {"plan": roomy})
    with job.blaming_the_input():
        _require_repeatable(copy.deepcopy(plain), calls[0])
    keys = plan.options.get("outputs")
    exact = _results(copy.deepcopy(plain), calls, replace(source, amp=None), device, keys)
    floor = AMP_FLOOR if source.amp else FLOOR
    errors = _errors(_results(parallel, calls, source, device, keys), exact, floor)
    allowed = {kind: dict.fromkeys(own, TOLERANCE) for kind, own in errors.items()}
    if source.amp is not None:
        for kind, own in _errors(_results(plain, calls, source, device, keys), exact, floor).items():
            # A small tensor's own error may be low by chance, so the median is a floor.
            least = max(statistics.median(own.values() or [0]), torch.finfo(AMP[source.amp]).eps)
            allowed[kind] = {name: AMP_SLACK * max(error, least) for name, error in own.items()}
    rows = [_worst(kind, own, allowed[kind]) for kind, own in errors.items() if own]
    return plan, rows, bool(parallel.programs())


def without_dropout(model: nn.Module) -> nn.Module:
    """A plan keeps a random operator's distribution but not its bits. Libraries store the rates in many ways."""
    for module in model.modules():
        drops = any(word in type(module).__name__ for word in ("Dropout", "StochasticDepth"))
        for name, value in list(vars(module).items()):
            if type(value) is float and ("drop" in name or (drops and name == "p")):
                setattr(module, name, 0.0)
    return model.train()


def _doubled(call: ExampleCall) -> ExampleCall:
    def double(value: Any) -> Any:
        return value.double() if isinstance(value, Tensor) and value.is_floating_point() else value

    return tuple(map(double, call[0])), {name: double(value) for name, value in call[1].items()}


def _from_rank_0(tensor: Tensor) -> None:
    if world().size > 1:
        dense = tensor.contiguous()
        dist.broadcast(dense, 0)
        if not torch.equal(dense, tensor):
            tensor.copy_(dense)


@torch.no_grad()
def _require_repeatable(model: nn.Module, call: ExampleCall) -> None:
    first, second = (tensors_in(one(*call[0], **call[1])) for one in (copy.deepcopy(model), model))
    same = all(torch.allclose(a, b, 1e-3, 1e-5, equal_nan=True) for a, b in zip(first, second, strict=True))
    if not all(world().exchange("a check for randomness", same)):
        raise LayerwiseError(
            "The model draws random numbers even with dropout off, so two runs of it cannot be compared. "
            "Turn that off in a function, and name it as file.py:function."
        )


def _results(
    model: nn.Module, calls: list[ExampleCall], source: Source, device: torch.device, keys: OutputKeys | None
) -> Results:
    """Forward and backward on each call, then an optimizer step. A plain model is synchronised as DDP would."""
    module = model.module if isinstance(model, ParallelModule) else model
    optimizer = job.make_optimizer("sgd", model, 0.1, fused=False)
    results: Results = {"outputs": {}, "gradients": {}}
    for step, (args, kwargs) in enumerate(calls, 1):
        optimizer.zero_grad()
        for buffer in model.buffers() if module is model else ():
            _from_rank_0(buffer)
        with source.autocast(device):
            outputs = tensors_in(selected(model(*args, **kwargs), keys))
        results["outputs"] |= {f"output {at}, pass {step}": t.detach() for at, t in enumerate(outputs)}
        _probe(outputs).backward()
        if module is model:
            _synchronise(model)
        for name, parameter in module.named_parameters():
            gradient = None if parameter.grad is None else whole(parameter.grad).clone()
            results["gradients"][f"{name}, pass {step}"] = gradient
    optimizer.step()
    results["buffers"] = dict(module.named_buffers())
    results["updated weights"] = {name: whole(parameter).detach() for name, parameter in module.named_parameters()}
    return results


def _probe(outputs: list[Tensor]) -> Tensor:
    """A loss with a weight of its own for each element, so that a gradient in the wrong place shows."""
    generator = torch.Generator().manual_seed(0)
    terms = [
        (t * torch.randn(t.shape, generator=generator).to(t.device)).sum() / math.sqrt(t.numel() or 1)
        for t in outputs
        if t.requires_grad
    ]
    if not terms:
        raise LayerwiseError("No output of the model depends on a parameter, so there is no gradient to compare.")
    return sum(terms[1:], terms[0])


def _synchronise(model: nn.Module) -> None:
    ranks, parameters = world(), list(model.parameters())
    if ranks.size == 1:
        return
    used = zip(*ranks.exchange("the plain gradients", [p.grad is not None for p in parameters]), strict=True)
    for parameter, users in zip(parameters, used, strict=True):
        if any(users):
            total = (torch.zeros_like(parameter) if parameter.grad is None else parameter.grad).to_dense().contiguous()
            dist.all_reduce(total)
            parameter.grad = total / ranks.size


def _errors(got: Results, want: Results, share: float) -> dict[str, dict[str, float]]:
    errors = {}
    for kind, tensors in want.items():
        floor = share * max((_size(tensor) for tensor in tensors.values() if tensor is not None), default=0)
        errors[kind] = {name: _error(got[kind].get(name), tensor, floor) for name, tensor in tensors.items()}
    return errors


def _worst(kind: str, errors: Mapping[str, float], allowed: Mapping[str, float]) -> Difference:
    if overflows := [name for name, bound in allowed.items() if math.isinf(bound)]:
        raise LayerwiseError(f"The plain model's {kind} overflow at {overflows[0]}. Verify it in another precision.")
    rows = [
        Difference(kind, len(errors), error, allowed[name], name if error else "") for name, error in errors.items()
    ]

    def share(row: Difference) -> float:
        return row.error / row.allowed

    return max(world().exchange("the errors", max(rows, key=share)), key=share)


def _size(tensor: Tensor) -> float:
    """The root mean square, with infinities taken as 0."""
    return float(tensor.to_dense().double().nan_to_num(0, 0, 0).norm()) / math.sqrt(tensor.numel() or 1)


def _error(got: Tensor | None, want: Tensor | None, floor: float) -> float:
    if got is None or want is None:
        return 0.0 if got is want else math.inf
    got, want = got.to_dense().double(), want.to_dense().double()
    if got.shape != want.shape or not bool(((got == want) | (got.isfinite() & want.isfinite())).all()):
        return math.inf
    difference = _size(got - want)
    return difference and difference / (max(_size(want), floor) or 1)
