"""Reads, checks and writes the JSON form of a plan, which docs/plans.md describes."""

import itertools
import json
import math
import operator
import os
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from layerwise import schema
from layerwise.errors import LayerwiseError
from layerwise.files import RepeatedKeyError, read_text, without_repeats
from layerwise.garbage import without_collection
from layerwise.graph.factors import LABELS
from layerwise.graph.splits import degrees
from layerwise.json_limits import check_json
from layerwise.mesh import Mesh, prime_factors
from layerwise.program.saved import FATES
from layerwise.schema import Check, Mismatch, flag, list_of, mapping, number, one_of, optional, record, row, text

FORMAT = 1
LIMIT_BYTES = 64 * 2**20
LIMIT_DEPTH = 12
LIMIT_LAYERS = 100_000  # and as many points in a forecast's curves
LIMIT_RANKS = 2**17
LIMIT_STREAMS = 16
OPTIMIZERS = ("sgd", "momentum", "adamw")
MEMORY_POLICIES = ("auto", "offload_all", "offload_convolutions", "recompute_all")

_SECONDS, _CHANGE, _BYTES = number(0, 1e12), number(-1e12, 1e12), number(0, 1e30)
_RANKS, _COUNT = number(1, LIMIT_RANKS, whole=True), number(1, 2**31, whole=True)
_SHAPE = list_of(number(0, 2**63, whole=True), 64)
_SPLIT = mapping(_RANKS, LABELS)
_TOTALS = {"step_seconds": _SECONDS, "peak_bytes": _BYTES, "bytes_sent": _BYTES}
_LAYER = record(
    {"name": text, "op": text, "split": _SPLIT, "axes": list_of(optional(one_of(*LABELS)), 64), "shape": _SHAPE},
    {
        "inputs": list_of(text, LIMIT_LAYERS),
        **dict.fromkeys(("has_rule", "measured", "sharded"), flag),
        **dict.fromkeys(("forward_seconds", "backward_seconds", "transfer_seconds"), _SECONDS),
        **dict.fromkeys(
            ("parameter_bytes", "saved_bytes", "recomputed_bytes", "offloaded_bytes", "bytes_sent"), _BYTES
        ),
        "runner_up": optional(
            record({"split": _SPLIT, "extra_compute_seconds": _CHANGE, "extra_transfer_seconds": _CHANGE})
        ),
    },
)
_FORECAST = {
    "timeline": list_of(row(text, text, _SECONDS, _SECONDS), LIMIT_LAYERS),
    "memory": list_of(row(_SECONDS, _BYTES), LIMIT_LAYERS),
    "fixed_bytes": _BYTES,
    "host_bytes": _BYTES,
    "waiting_seconds": _SECONDS,
    "link_bytes": mapping(_BYTES),
    "stream_seconds": mapping(_SECONDS),
    "fragment_seconds": mapping(_SECONDS),
    "without_rule": mapping(number(0, 1.001)),
    "measured": mapping(flag),
}
_OPTIONS = {
    "strategy": text,
    "pin": mapping(_SPLIT),
    "optimizer": one_of(*OPTIMIZERS),
    "memory_policy": one_of(*MEMORY_POLICIES),
    **dict.fromkeys(("replicas", "streams", "fragments", "candidates"), optional(_COUNT)),
    **dict.fromkeys(("memory", "host_memory"), optional(_BYTES)),
    **dict.fromkeys(("fuse", "measure"), optional(flag)),
    "autocast": optional(text),
}
_REQUIRED: dict[str, Check] = {
    "mesh": list_of(number(2, LIMIT_RANKS, whole=True), 64),
    "replicas": _RANKS,
    "parameters": mapping(_SHAPE),
    "layers": list_of(_LAYER, LIMIT_LAYERS),
    "storage": mapping(list_of(optional(number(0, 63, whole=True)), 64)),
    "saved": mapping(one_of(*FATES)),
    # The cost model checks the cluster's figures when it reads them.
    "cluster": record({"name": text, "nodes": _RANKS, "per_node": _RANKS, "device": record({"name": text})}),
    "memory_bytes": number(1, 1e30),
    **_TOTALS,
}
_OTHERS: dict[str, Check] = {
    **dict.fromkeys(("tight", "fuse", "compact", "light_fragments", "interiors"), flag),
    "streams": optional(number(1, LIMIT_STREAMS, whole=True)),
    "fragments": _COUNT,
    "fallback": optional(text),
    "options": record({}, _OPTIONS),
    "host_bytes": _BYTES,
    "baselines": mapping(optional(record(_TOTALS, {"fits": flag}))),
    "search": record({}, {"seconds": _SECONDS, "total_seconds": _SECONDS, "gap": _CHANGE, "memory_gap": _CHANGE}),
    "notes": list_of(text, 1000),
    "forecast": record({}, _FORECAST),
    "source": schema.any_object,
}
_LEADING = ("format", *_TOTALS, "baselines", "search", "notes", "source")
_ONE_ENTRY_A_LINE = ("baselines", "parameters", "layers", "storage", "saved", "forecast")


def read(path: str | os.PathLike[str]) -> Any:
    try:
        content = read_text(path, "plan file", LIMIT_BYTES, lambda text: check_json(text, LIMIT_DEPTH, LIMIT_LAYERS))
        with without_collection():
            return json.loads(content, object_pairs_hook=without_repeats)
    except Mismatch as error:
        problem = error.problem
    except json.JSONDecodeError as error:
        at_end = error.pos >= len(content.rstrip()) - len("false") or "\n" not in content.rstrip()[error.pos :]
        cut = content.lstrip().startswith("{") and at_end and error.msg != "Extra data"
        problem = "is truncated or damaged" if cut else "is not valid JSON"
        problem += f" (line {error.lineno}, column {error.colno}: {error.msg.removesuffix(' at')})"
    except RepeatedKeyError as error:
        problem = f"gives the key {error.key!r:.80} twice in one object"
    except ValueError:
        problem = "holds a number with too many digits"
    raise LayerwiseError(f"Plan file {path} {problem}. Copy it again, or plan again.")


def checked(data: Any, where: str, names: Collection[str]) -> dict[str, Any]:
    """The fields of a plan, which `names` lists."""
    if not isinstance(data, dict) or "format" not in data or ("per_node" in data and "layers" not in data):
        raise LayerwiseError(f"{where} is not a plan. Write one with `layerwise plan -o FILE` or `Plan.save`.")
    if type(data["format"]) is int and data["format"] > FORMAT:
        raise LayerwiseError(
            f"{where} has format {data['format']}, but this layerwise reads up to format {FORMAT}. "
            "Upgrade layerwise, or plan again."
        )
    try:
        if type(data["format"]) is not int or data["format"] < 1:
            raise Mismatch(f"must be a whole number such as {FORMAT}, not {data['format']!r:.40}", "format")
        fields = {key: value for key, value in data.items() if key != "format"}
        for key in (key for key in fields if key not in names):
            schema.unknown(str(key), names)
        short = {key: value for key, value in fields.items() if key not in _ONE_ENTRY_A_LINE}  # the rest takes seconds
        schema.plain(LIMIT_DEPTH)(short)
        record({key: _REQUIRED[key] for key in ("mesh", "replicas", "cluster")}, _OTHERS)(short)
        mesh = _check_mesh(fields)
        schema.plain(LIMIT_DEPTH)(fields)
        record(_REQUIRED, _OTHERS)(fields)
        _check_layers(fields, mesh)
        _check_storage(fields, mesh)
        _check_forecast(fields.get("forecast", {}))
    except Mismatch as error:
        raise LayerwiseError(f"{where}: {error.field or 'it'} {error.problem}. Correct it, or plan again.") from None
    return fields


def _check_mesh(fields: Mapping[str, Any]) -> Mesh:
    mesh, cluster = Mesh(tuple(fields["mesh"])), fields["cluster"]
    for axis, size in enumerate(mesh.sizes):
        if prime_factors(size) != (size,):
            raise Mismatch(f"must be a prime, not {size}", "mesh", axis)
    if mesh.ranks > LIMIT_RANKS:
        raise Mismatch(f"has {mesh.ranks:,} ranks, over the limit of {LIMIT_RANKS:,}", "mesh")
    if mesh.ranks != cluster["nodes"] * cluster["per_node"]:
        raise Mismatch(f"has {mesh.ranks} ranks, but the cluster has {cluster['nodes']}x{cluster['per_node']}", "mesh")
    if fields["replicas"] not in itertools.accumulate(mesh.sizes, operator.mul, initial=1):
        raise Mismatch(f"must be the product of the mesh's leading axes, not {fields['replicas']}", "replicas")
    return mesh


def _check_layers(fields: Mapping[str, Any], mesh: Mesh) -> None:
    if fields.get("fallback") and (fields["layers"] or fields["storage"] or fields["saved"]):
        raise Mismatch("says that the model is not captured, yet the plan has choices for it", "fallback")
    earlier: set[str] = set()
    for index, layer in enumerate(fields["layers"]):
        name = f"of layer {layer['name']!r:.200}"
        if layer["name"] in earlier:
            raise Mismatch(f"{name} is an earlier layer's too", "layers", index, "name")
        if len(layer["axes"]) != len(mesh.sizes):
            raise Mismatch(f"{name} needs one entry for each of {len(mesh.sizes)} axes", "layers", index, "axes")
        own = degrees(layer["axes"], mesh)
        if {factor: degree for factor, degree in layer["split"].items() if degree > 1} != own:
            problem = f"{name} is {layer['split']}, but its axes give {own}. Use `pin` to choose a split, or edit both"
            raise Mismatch(problem, "layers", index, "split")
        for source in layer.get("inputs", ()):
            if source not in earlier:
                raise Mismatch(f"{name} names {source!r:.80}, which is no earlier layer", "layers", index, "inputs")
        earlier.add(layer["name"])


def _check_storage(fields: Mapping[str, Any], mesh: Mesh) -> None:
    for name, dims in fields["storage"].items():
        if (shape := fields["parameters"].get(name)) is None:
            raise Mismatch("is not among the plan's parameters", "storage", name)
        if len(dims) != len(mesh.sizes):
            raise Mismatch(f"needs one entry for each of {len(mesh.sizes)} axes", "storage", name)
        for dim in set(dims) - {None}:
            if dim >= len(shape):
                raise Mismatch(f"cuts dim {dim}, which shape {shape} lacks", "storage", name)
            parts = [size for size, own in zip(mesh.sizes, dims, strict=True) if own == dim]
            if _shortest_chunk(shape[dim], parts) < 1:
                problem = f"cuts {shape[dim]} elements {math.prod(parts)} ways, which leaves a shard empty"
                raise Mismatch(problem, "storage", name)


def _shortest_chunk(size: int, parts: Sequence[int]) -> int:
    """As `mesh.chunks` cuts, without listing a chunk for each rank."""
    lengths = {size}
    for count in parts:
        steps = ((length, -(-length // count)) for length in lengths)
        lengths = {own for length, step in steps for own in (step, max(length - step * (count - 1), 0))}
    return min(lengths)


def _check_forecast(forecast: Mapping[str, Any]) -> None:
    for index, (_, _, start, stop) in enumerate(forecast.get("timeline", ())):
        if stop < start:
            raise Mismatch("stops before it starts", "forecast", "timeline", index)


def dumps(data: Mapping[str, Any]) -> str:
    """The totals come first, and each layer has a line of its own, so that two plans diff well."""

    def entry(key: str, value: Any) -> str:
        return f"{json.dumps(key)}: {json.dumps(value, allow_nan=False)}"

    def field(key: str, value: Any) -> str:
        if key not in _ONE_ENTRY_A_LINE or not value:
            return entry(key, value)
        if isinstance(value, dict):
            return f'"{key}": {{\n  ' + ",\n  ".join(itertools.starmap(entry, value.items())) + "\n }"
        return f'"{key}": [\n  ' + ",\n  ".join(json.dumps(own, allow_nan=False) for own in value) + "\n ]"

    keys = dict.fromkeys((*(key for key in _LEADING if key in data), *data))
    try:
        content = "{\n " + ",\n ".join(field(key, data[key]) for key in keys) + "\n}\n"
    except (TypeError, ValueError) as error:
        raise LayerwiseError(f"The plan cannot be written as JSON: {error}. Plan again.") from None
    if len(content) > LIMIT_BYTES or len(data["layers"]) > LIMIT_LAYERS:
        raise LayerwiseError(
            f"The plan is over a plan file's limits of {LIMIT_BYTES >> 20} MiB and {LIMIT_LAYERS:,} layers. "
            "Pass the Plan itself to `parallelize`."
        )
    return content
