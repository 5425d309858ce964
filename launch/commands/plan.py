"""`layerwise plan`: the dry run."""

import json
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import typer

from layerwise.cost_model.cluster.file import load_cluster
from layerwise.errors import LayerwiseError
from layerwise.files import keep_inputs
from layerwise.launch import progress
from layerwise.launch.api import find_plan
from layerwise.launch.commands import flags
from layerwise.launch.commands.terminal import print_plan
from layerwise.launch.models import zoo
from layerwise.launch.models.sources import Source
from layerwise.plan import Plan


@flags.with_planning_flags
def plan(
    model: flags.Model,
    inputs: flags.Inputs = None,
    amp: flags.Amp = None,
    channels_last: flags.ChannelsLast = False,
    output: Annotated[Path | None, typer.Option("--output", "-o", metavar="FILE", help="Save the plan.")] = None,
    as_json: flags.AsJson = False,
    *,
    options: dict[str, Any],
) -> None:
    """Plan a model for a cluster. It needs no GPU and no torchrun."""
    source = Source(model, tuple(inputs or ()), amp, channels_last)
    if "cluster" not in options:
        raise LayerwiseError("Name the cluster, as in --cluster h100:4x8. `layerwise cluster` lists the presets.")
    keep_inputs(output, [*zoo.files_of(model), options["cluster"]])
    found = dry_run(source, options)
    if output:
        found.save(output)
    if as_json:
        print(json.dumps(found.to_dict()))
    else:
        print_plan(found)
    if output:
        progress.say(f"wrote {output}")


def dry_run(source: Source, options: Mapping[str, Any]) -> Plan:
    """`options` are those of `find_plan`, with `cluster`."""
    cluster = load_cluster(options["cluster"])
    model = source.build("meta")
    args, kwargs = source.example("meta")
    with source.autocast("cpu"):
        found = find_plan(model, args, kwargs, **{**options, "cluster": cluster})
    return replace(found, source=source.to_dict())
