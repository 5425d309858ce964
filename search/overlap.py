"""Hides time by overlapping work: kernels on streams, transfers behind fragments, and halos behind interiors."""

from dataclasses import replace

from layerwise.cost_model.simulate.constants import STREAMS_BYTES, STREAMS_REALISED
from layerwise.runtime.cuda.stream_policy import STREAM_COUNTS, STREAMS_MEMORY, has_room, saves_time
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
    simulator.stream_gain = 1 - STREAMS_REALISED * (1 - used / seconds[1]) if used else 1
    data.fitted.forecast = simulator.run(data.fitted.program)
    return seconds


def with_streams_memory(setting: Setting, candidate: Candidate) -> Candidate:
    """A run takes further streams only where memory is to spare, so theirs is counted once a plan fits."""
    forecast = candidate.fitted.forecast
    if not saves_time(setting.simulator.stream_gain, 1) or not has_room(forecast.peak_bytes, setting.memory_bytes):
        return candidate
    added = int(min(STREAMS_BYTES, STREAMS_MEMORY * forecast.peak_bytes))
    forecast = replace(
        forecast,
        peak_bytes=forecast.peak_bytes + added,
        fixed_bytes=forecast.fixed_bytes + added,
        memory=forecast.memory + added,
    )
    return replace(candidate, fitted=replace(candidate.fitted, forecast=forecast))


def with_fragments(setting: Setting, whole: Candidate, notes: list[str]) -> tuple[Candidate, dict[int, float]]:
    """With the time of each count tried. Fragments hide only the compute's waiting, so without any, none are tried."""
    seconds, best, asked = {whole.choices.fragments: whole.seconds}, whole, setting.options.fragments
    if asked == 1 or whole.choices.fragments > 1:
        return whole, seconds
    if asked:
        if cut := fastest_that_fits(setting.fitter, fragmented(setting, whole, asked), {}):
            return cut, seconds | {asked: cut.seconds}
        notes.append(f"No layer's batch can be cut into {asked} fragments within the budget, so there is one.")
        return whole, seconds
    if whole.choices.is_data_parallel or whole.fitted.forecast.waiting_seconds <= FRAGMENT_GAIN * whole.seconds:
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
