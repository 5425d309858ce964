"""When further streams are worth their memory. The runtime decides by it, and the planner predicts by it."""

from collections.abc import Mapping

STREAM_COUNTS = (1, 2, 3, 4, 6, 8)
ROOM_FOR_STREAMS = 0.5  # of the peak: what must be to spare for several stream counts to be tried
STREAMS_MEMORY = 0.35  # of the peak: what they may add, unless the user's budget allows more
MEMORY_PRICE = 0.15  # without a budget, each share of the peak that they add must save this share of the time
WORTHWHILE = 0.99  # more streams take more memory, so they must save this much


def has_room(peak_bytes: float, memory_bytes: float) -> bool:
    return memory_bytes - peak_bytes >= ROOM_FOR_STREAMS * peak_bytes


def saves_time(seconds: float, one_stream_seconds: float) -> bool:
    return seconds < WORTHWHILE * one_stream_seconds


def best_count(
    seconds: Mapping[int, float], pool_bytes: Mapping[int, int], peak_bytes: int, budget_bytes: int | None
) -> int:
    """The least count that is about as fast as any whose memory is allowed. Half of a budget's rest is free to use."""
    added = {count: (size - min(pool_bytes.values())) / peak_bytes for count, size in pool_bytes.items()}
    most, price = STREAMS_MEMORY, MEMORY_PRICE
    if budget_bytes is not None:
        most, price = (budget_bytes - peak_bytes) / 2 / peak_bytes, 0.0
    costs = {count: own * (1 + price * added[count]) for count, own in seconds.items() if added[count] <= most}
    return min(count for count, cost in costs.items() if cost * WORTHWHILE <= min(costs.values()))
