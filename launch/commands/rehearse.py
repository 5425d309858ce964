"""`layerwise rehearse`: runs one rank's real program here, with modelled delays for its collectives."""

import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import torch
import typer
from torch import Tensor, nn

from layerwise import _torch
from layerwise.cost_model.simulate.compute import busiest_rank
from layerwise.errors import CaptureError, LayerwiseError
from layerwise.graph.capture import capture
from layerwise.graph.ir import Value, empty
from layerwise.graph.layout import stored
from layerwise.launch.api import adopt, tensors_of
from layerwise.launch.job import optimizer_for
from layerwise.launch.models.sources import Source
from layerwise.plan import Plan
from layerwise.program.tasks import Collective, Forward, Program
from layerwise.runtime.cuda.graphs import Graphed, Pool
from layerwise.runtime.cuda.streams import Rates
from layerwise.runtime.execute import fusion
from layerwise.runtime.execute.executor import Executor
from layerwise.runtime.ranks.exchange import Exchange
from layerwise.runtime.ranks.lanes import Links, Transport
from layerwise.search.builder import ProgramBuilder
from layerwise.search.options import Options
from layerwise.units import format_bytes, format_seconds


class Rehearsal(NamedTuple):
    step_seconds: float
    peak_bytes: int | None  # on a GPU
    rank: int = 0


def rehearse(
    plan_file: Annotated[Path, typer.Argument(metavar="PLAN", help="A plan that `layerwise plan` wrote.")],
    model: Annotated[str | None, typer.Option(help="The plan's model again, if that is file.py:function.")] = None,
    steps: Annotated[int, typer.Option(min=1, help="Steps to time.")] = 10,
) -> None:
    """Run one rank of a plan on this machine's device, and print measured beside predicted time and peak."""
    plan = Plan.load(plan_file)
    if not plan.source:
        raise LayerwiseError(f"{plan_file} does not name its model. Make it with `layerwise plan -o`.")
    source = Source.from_dict(plan.source).confirmed(model)
    on_gpu = plan.cluster["device"]["kind"] == "cuda"
    if on_gpu and not torch.cuda.is_available():
        raise LayerwiseError(f"The plan is for GPUs ({plan.cluster['name']}), and this machine has none.")
    device = torch.device("cuda", torch.cuda.current_device()) if on_gpu else torch.device("cpu")
    with source.autocast(device):
        result = run_rank(plan, source.build(torch.device("meta")), *source.example(device), device, steps)
    name = torch.cuda.get_device_name(device) if on_gpu else "this CPU"
    typer.echo(
        f"Rank {result.rank} of {plan.ranks} on {name}, planned for {plan.cluster['device']['name']}. "
        "Collectives are simulated."
    )
    rows = [("step", result.step_seconds, plan.step_seconds, format_seconds)]
    rows += [("peak", result.peak_bytes, plan.peak_bytes, format_bytes)] if result.peak_bytes else []  # type: ignore[list-item]
    for what, measured, predicted, show in rows:
        typer.echo(f"{what}  measured {show(measured)}  predicted {show(predicted)}  ({predicted / measured - 1:+.1%})")


def run_rank(plan: Plan, model: nn.Module, args: Any, kwargs: Any, device: torch.device, steps: int) -> Rehearsal:
    """Runs the busiest rank. Only its shards are allocated, with small random numbers, so the results mean nothing."""
    builder = ProgramBuilder(adopt(plan, model, plan.ranks, {}, Options()))
    try:
        program = builder(capture(model, args, kwargs, device, compact=plan.compact))
    except CaptureError as error:
        raise LayerwiseError(f"The model has no program to rehearse, because {error}.") from error
    rank = busiest_rank(task.placed for task in program.forward if isinstance(task, Forward))
    with torch.autocast(device.type, enabled=False):
        executor = Executor(program, Links(rank, device, delays(builder, device)))
        given = stand_ins(program, tensors_of(args, kwargs), rank, device)
        if plan.fuse:
            fusion.fuse(executor, given)
        passes = (
            graphed_passes(executor, given, builder.rates, plan)
            if device.type == "cuda"
            else plain_passes(executor, given)
        )
        shards = [given[value] for value in program.gradients if value.kind == "parameter"]
        return time_steps(passes, shards, program, plan, steps)._replace(rank=rank)


def delays(builder: ProgramBuilder, device: torch.device) -> Callable[[Collective, Exchange], Transport]:
    link_free = 0.0
    cycles_per_second = clock_rate() if device.type == "cuda" else 0

    def collective(task: Collective, _: Exchange) -> Transport:
        seconds = builder.simulator.timing.alone(task)

        def transport(destination: Tensor, source: Tensor) -> Callable[[], None] | None:
            nonlocal link_free
            if destination.data_ptr() != source.data_ptr():  # so that what arrives is numbers, and valid indices
                destination.fill_(0.01 if destination.is_floating_point() else 0)
            if device.type == "cuda":
                _torch.cuda_sleep(int(seconds * cycles_per_second))
                return None
            done = link_free = max(link_free, time.perf_counter()) + seconds
            return lambda: time.sleep(max(done - time.perf_counter(), 0))

        return transport

    return collective


def clock_rate() -> float:
    start, stop, cycles = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True), 10**8
    _torch.cuda_sleep(cycles)  # an idle GPU's clock is slow
    start.record()
    _torch.cuda_sleep(cycles)
    stop.record()
    stop.synchronize()
    return cycles / float(start.elapsed_time(stop)) * 1e3


def stand_ins(program: Program, tensors: list[Tensor], rank: int, device: torch.device) -> dict[Value, Tensor]:
    graph = program.graph
    given = dict(zip(graph.inputs, tensors, strict=False))
    for value in (*graph.inputs[len(tensors) :], *graph.parameters, *graph.buffers):
        storage = program.storage[value.name] if value.kind == "parameter" else ()
        shape = stored(value, program.mesh, storage).shape(program.mesh, rank)
        tensor = empty(shape, value.order, value.dtype, device)
        given[value] = (
            tensor.uniform_(-0.02 * (value.kind == "parameter"), 0.02) if tensor.is_floating_point() else tensor.zero_()
        )
    return given


def plain_passes(executor: Executor, given: dict[Value, Tensor]) -> Callable[[], list[Tensor]]:
    def passes() -> list[Tensor]:
        call = executor.new_call()
        outputs = executor.forward(call, given)
        return executor.backward(call, [outputs[index] * 1e-3 for index in executor.program.output_gradients])

    return passes


def graphed_passes(
    executor: Executor, given: dict[Value, Tensor], rates: Rates, plan: Plan
) -> Callable[[], list[Tensor]]:
    graphed = Graphed(executor, Pool(), given, True, {})
    graphed.plan(rates)
    graphed.capture(plan.streams or graphed.choose_streams(plan.memory_bytes, bool(plan.options.get("memory"))))

    def passes() -> list[Tensor]:
        outputs, _ = graphed.forward(given)
        return graphed.backward([outputs[index] * 1e-3 for index in executor.program.output_gradients], {})

    return passes


def time_steps(
    passes: Callable[[], list[Tensor]], shards: list[Tensor], program: Program, plan: Plan, steps: int
) -> Rehearsal:
    on_gpu, kind = plan.cluster["device"]["kind"] == "cuda", plan.options.get("optimizer", "adamw")
    optimizer = optimizer_for(kind, shards, 0.0, fused=on_gpu)

    def run(count: int) -> float:
        start = time.perf_counter()
        for _ in range(count):
            gradients = (g for value, g in zip(program.gradients, passes(), strict=True) if value.kind == "parameter")
            for shard, gradient in zip(shards, gradients, strict=True):
                shard.grad = (
                    gradient
                    if gradient.stride() == shard.stride()
                    else gradient.as_strided(shard.shape, shard.stride())
                )
            optimizer.step()
            optimizer.zero_grad()
            gradient = None  # type: ignore[assignment]  # or the graphs would have to move it
            del gradients
        if on_gpu:
            torch.cuda.synchronize()
        return (time.perf_counter() - start) / count

    run(2)
    if on_gpu:
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
    seconds = statistics.median(run(steps) for _ in range(3))
    return Rehearsal(seconds, torch.cuda.max_memory_reserved() if on_gpu else None)
