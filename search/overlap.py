"""Hides time by overlapping work: kernels on streams, transfers behind fragments, and halos behind interiors."""

import math
from dataclasses import replace

from layerwise.cost_model.simulate import constants
from layerwise.graph.ir import Graph
from layerwise.program.tasks import Forward, Program, Slot
from layerwise.runtime.cuda.stream_policy import STREAM_COUNTS, has_room, saves_time
from layerwise.search.fitting import FRAGMENT_COUNTS, fastest_that_fits, fit, fragmented
from layerwise.search.setting import Candidate, Setting, simulate

FRAGMENT_GAIN = 0.02  # what one more count must save


def set_stream_gain(setting: Setting, data: Candidate) -> dict[int, float]:
    """What streams gain under data parallelism is taken to hold for every plan. Returns the time of each count."""
    if setting.cluster.device.kind != "cuda":
        return {}
    simulator, asked = setting.simulator, setting.options.streams
    seconds = simulator.stream_seconds(data.fitted.program, tuple(sorted({*STREAM_COUNTS, asked or 1})))
    used = seconds[asked] if asked else min(seconds.values())
    branches = max(branch_share(setting, data.fitted.program) - constants.LEAST_BRANCHES, 0) * (
        1 - 1 / (asked or math.inf)
    )
    saved = constants.STREAMS_REALISED * (1 - used / seconds[1]) + constants.BRANCHES_SAVED * branches if used else 0
    beside = "branches" if branches else side_work(setting.graph)
    pays = saves_time(1 - saved, 1) or (beside == "grouped convolutions" and asked != 1)
    simulator.stream_gain, simulator.streams_share = 1 - saved, constants.STREAMS_SHARES[beside] * pays
    data.fitted.forecast = simulator.run(data.fitted.program)
    return seconds


def side_work(graph: Graph) -> str:
    """What further streams would run, in a model without branches. Grouped convolutions leave much of a GPU idle."""
    products = [layer for layer in graph.layers if layer.rule.flops and "attention" not in layer.traits]
    dense = [layer for layer in products if "reduce" in layer.rule.sizes]
    if 2 * sum(len(layer.operands) > 2 for layer in dense) > len(dense):
        return "biases' sums"
    grouped = sum(layer.is_convolution and layer.arguments["groups"] > 1 for layer in products)
    return "grouped convolutions" if 10 * grouped > len(products) else "little"


def branch_share(setting: Setting, program: Program) -> float:
    """Of the convolutions' time in forward, the share that lies off their longest chain."""
    done, total = dict[Slot, float](), 0.0
    for task in program.forward:
        own = (
            setting.simulator.timing.alone(task)
            if isinstance(task, Forward) and task.placed.layer.is_convolution
            else 0
        )
        done.update(dict.fromkeys(task.writes, own + max([done.get(slot, 0) for slot in task.reads], default=0)))
        total += own
    return 1 - max(done.values()) / total if total else 0


def with_streams_memory(setting: Setting, candidate: Candidate) -> Candidate:
    """A run takes further streams only where memory is to spare, so theirs is counted once a plan fits."""
    forecast, simulator = candidate.fitted.forecast, setting.simulator
    if not (saves_time(simulator.stream_gain, 1) or simulator.streams_share):
        return candidate
    if not has_room(forecast.peak_bytes, setting.memory_bytes):
        if setting.options.streams or not setting.fitter.fits(candidate.fitted):
            return candidate
        slower = 1 + (1 / simulator.stream_gain - 1) * (1 - forecast.waiting_seconds / forecast.step_seconds)
        events = [event._replace(start=slower * event.start, stop=slower * event.stop) for event in forecast.events]
        return candidate.with_forecast(replace(forecast, step_seconds=slower * forecast.step_seconds, events=events))
    return candidate.with_forecast(forecast.holding(int(simulator.streams_share * forecast.as_expected().peak_bytes)))


def may_gain_from_fragments(whole: Candidate) -> bool:
    """They hide only the compute's waiting."""
    return not whole.choices.is_data_parallel and whole.fitted.forecast.waiting_seconds > FRAGMENT_GAIN * whole.seconds


def with_fragments(setting: Setting, whole: Candidate, notes: list[str]) -> tuple[Candidate, dict[int, float]]:
    """With the time of each count tried."""
    seconds, best, asked = {whole.choices.fragments: whole.seconds}, whole, setting.options.fragments
    if asked == 1 or whole.choices.fragments > 1:
        return whole, seconds
    if asked:
        if cut := fastest_that_fits(setting.fitter, fragmented(setting, whole, asked), {}):
            return cut, seconds | {asked: cut.seconds}
        notes.append(f"No layer's batch can be cut into {asked} fragments within the budget, so there is one.")
        return whole, seconds
    if not may_gain_from_fragments(whole):
        return whole, seconds
    for count in FRAGMENT_COUNTS:
        if (cut := fastest_that_fits(setting.fitter, fragmented(setting, whole, count), {})) is None:
            break
        seconds[count] = cut.seconds
        if cut.seconds > best.seconds * (1 - FRAGMENT_GAIN):
            break
        best = cut
    return best, seconds


def with_interiors(setting: Setting, plain: Candidate) -> Candidate:
    spatial = any({"height", "width", "depth"}.intersection(labels) for labels in plain.choices.splits.values())
    if not spatial or plain.choices.fragments > 1:
        return plain
    tried = fit(setting.fitter, simulate(setting, plain.picks, replace(plain.choices, interiors=True), plain.gap))
    return tried if setting.fitter.fits(tried.fitted) and tried.seconds < plain.seconds else plain
