"""The simulated step in the Trace Event format, which Perfetto and chrome://tracing open."""

import json
from typing import Any

from layerwise.cost_model.cluster.collectives import KINDS
from layerwise.plan import Plan
from layerwise.plan import text as plan_text

LANES = ("compute", "link", "to host", "from host")
_KINDS = {"forward": "forward", "backward": "backward", "replay": "recompute", "offload": "host copy"}
_KINDS |= {"prefetch": "host copy", "loss": "loss and optimizer", "optimizer": "loss and optimizer"}
_KINDS |= dict.fromkeys(KINDS, "collective")


def kind_of(event_name: str) -> str:
    return _KINDS.get(event_name.partition(" ")[0], "local copy")


def lanes_of(plan: Plan) -> list[str]:
    used = dict.fromkeys(event[0] for event in plan.forecast.get("timeline", ()))
    return [lane for lane in dict.fromkeys((*LANES, *used)) if lane in used]


def as_json(plan: Plan) -> str:
    """The format counts in microseconds. Whole nanoseconds keep rounding from making neighbours overlap."""
    threads = {lane: index for index, lane in enumerate(lanes_of(plan), 1)}
    title = f"Simulated rank: {plan_text.title(plan)}"
    events: list[dict[str, Any]] = [{"ph": "M", "name": "process_name", "args": {"name": title}}]
    events += [{"ph": "M", "name": "thread_name", "tid": i, "args": {"name": lane}} for lane, i in threads.items()]
    for lane, name, start, stop in plan.forecast.get("timeline", ()):
        first, last = round(start * 1e9), round(stop * 1e9)
        span = {"ts": first / 1e3, "dur": (last - first) / 1e3}
        events.append({"ph": "X", "name": name, "cat": kind_of(name), "tid": threads[lane], **span})
    for seconds, size_bytes in plan.forecast.get("memory", ()):
        events.append({"ph": "C", "name": "memory", "ts": round(seconds * 1e6, 3), "args": {"bytes": size_bytes}})
    return json.dumps({"displayTimeUnit": "ms", "traceEvents": [{"pid": 1, **event} for event in events]}) + "\n"
