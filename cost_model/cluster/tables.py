"""The top table of a cluster's file, which holds the others."""

from typing import Annotated, Any

from pydantic import TypeAdapter
from typing_extensions import TypedDict

from layerwise.cost_model.cluster.collectives import Curves, LinkFields, RankCount
from layerwise.cost_model.cluster.device import DeviceFields
from layerwise.cost_model.cluster.fields import LENIENT, Fields, Switch, Time, Words, as_typed, folded
from layerwise.schema import Mismatch, number, validated, whole

FORMAT = 1


class _NetworkFields(LinkFields, total=False):
    cards: Annotated[float, number(1, 1024), LENIENT]


class _Versioned(TypedDict, total=False):
    format: Annotated[int, whole(1, 10**9), LENIENT]


class _ClusterFields(_Versioned, total=False):
    name: Words
    nodes: RankCount
    per_node: RankCount
    slots: RankCount
    host_latency_seconds: Time
    cpu_seconds_per_byte: Annotated[float, number(0, 1e-3), LENIENT]
    cpu_seconds_per_call: Annotated[float, number(0, 10), LENIENT]
    parameter_server: Switch
    device: Annotated[DeviceFields, as_typed(DeviceFields)]
    node: Annotated[LinkFields, as_typed(LinkFields)]
    network: Annotated[_NetworkFields, as_typed(_NetworkFields)]
    runs: Curves


class _FileFields(_ClusterFields, total=False):
    gpus: Words


_VERSIONED = TypeAdapter(_Versioned)
_CLUSTER: TypeAdapter[Any] = TypeAdapter(Annotated[_ClusterFields, as_typed(_ClusterFields)])
_FILE: TypeAdapter[Any] = TypeAdapter(Annotated[_FileFields, as_typed(_FileFields)])


def read_cluster_fields(data: object, from_file: bool = False) -> Fields:
    """The checked fields that `data` gives. Only a file may name a preset, under `gpus`."""
    if (version := validated(_VERSIONED, folded(data)).get("format", FORMAT)) > FORMAT:
        raise Mismatch(f"is {version}, but this layerwise reads up to format {FORMAT}. Upgrade layerwise", "format")
    fields: Fields = validated(_FILE if from_file else _CLUSTER, data)
    fields.pop("format", None)
    return fields
