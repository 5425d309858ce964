"""What a release leaves for later versions to be held to: its files, its signatures and its flags.

    PYTHONPATH=CHECKOUT torchrun --standalone --nproc-per-node 2 samples.py FOLDER

A folder is written once, by the release that it is named after, and never edited.
"""

import inspect
import json
import pkgutil
import sys
import tomllib
from pathlib import Path

import torch
import torch.distributed as dist
import typer
from torch import nn

import layerwise

INNER_NAMES = (
    "layerwise.launch.report.layer_frame",
    "layerwise.launch.report.write_report",
    "layerwise.runtime.checkpoint.has_checkpoint",
    "layerwise.runtime.optimizers.allow",
    *(f"layerwise.Plan.{name}" for name in ("save", "load", "to_dict", "from_dict")),
)
METHODS = ("no_sync", "measurements", "release_graphs", "retune", "programs")
TYPED_CLUSTER = """\
gpus = "v100:2x2"
[device]
memory = "16 GiB"
[[node.curves]]
kind = "all_reduce"
ranks = 2
nodes = 1
sizes_bytes = [1024, 1e9]
seconds = [1e-5, 0.01]
[network]
bandwidth = "25 Gbit/s"
cards = 1
"""


def network():
    return nn.Sequential(nn.Linear(4, 6, bias=False), nn.BatchNorm1d(6), nn.Tanh(), nn.Linear(6, 2)).double()


def batch(step, replica=0):
    return torch.arange(20, dtype=torch.float64).mul(1 + step + replica / 2).cos().view(5, 4)


def weights(model):
    return {name: tensor.flatten().tolist() for name, tensor in layerwise.full_state_dict(model).items()}


def train(model, optimizer, steps):
    for step in steps:
        optimizer.zero_grad()
        model(batch(step, model.replica)).sub(1).square().mean().backward()
        optimizer.step()


def commands():
    project = tomllib.loads((Path(layerwise.__file__).parents[1] / "pyproject.toml").read_text("utf-8"))["project"]
    return typer.main.get_command(pkgutil.resolve_name(project["scripts"]["layerwise"].replace(":main", ":app")))


def interface(model):
    """For each function and command, each parameter's place (None if it goes by name) and default."""
    names = (*(f"layerwise.{name}" for name in layerwise.__all__), *INNER_NAMES)
    functions = {name: pkgutil.resolve_name(name) for name in names}
    functions |= {f"model.{name}": getattr(model, name) for name in METHODS}
    found = {name: _parameters(function) for name, function in functions.items()}
    return found | {f"layerwise {name}": _flags(command) for name, command in commands().commands.items()}


def _parameters(function):
    if isinstance(function, type) and issubclass(function, Exception):
        return {}
    found = {}
    for place, own in enumerate(inspect.signature(function).parameters.values()):
        default = "required" if own.default is own.empty else repr(own.default)
        if own.kind in (own.VAR_POSITIONAL, own.VAR_KEYWORD):
            found[own.kind.name] = [None, "empty"]
        else:
            found[own.name] = [None if own.kind is own.KEYWORD_ONLY else place, default]
    return found


def _flags(command):
    def default(own):
        return "required" if own.required else repr(own.default)

    arguments = [own for own in command.params if own.param_type_name == "argument"]
    found = {f"argument {place}": [place, default(own)] for place, own in enumerate(arguments)}
    options = (own for own in command.params if own not in arguments)
    return found | {flag: [None, default(own)] for own in options for flag in (*own.opts, *own.secondary_opts)}


def write(folder):
    torch.manual_seed(0)
    model = layerwise.parallelize(network(), (batch(0),), cluster="cpu:2", strategy="model")
    optimizer = torch.optim.AdamW(model.parameters(), 0.05, eps=1e-3)
    train(model, optimizer, range(2))
    layerwise.save(folder / "checkpoint", model, optimizer, extra={"epoch": 2})
    saved = weights(model)
    train(model, optimizer, range(2, 4))
    expected = {"saved": saved, "resumed": weights(model), **interface(model)}
    if dist.get_rank() == 0:
        model.plan.save(folder / "plan.json")
        lines = (f"{json.dumps(key)}: {json.dumps(value)}" for key, value in expected.items())
        (folder / "expected.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
        (folder / "typed.toml").write_text(TYPED_CLUSTER)
        for name in ("cluster.toml", "cluster.json"):
            commands()(["cluster", str(folder / "typed.toml"), "-o", str(folder / name)], standalone_mode=False)
    dist.barrier()


if __name__ == "__main__":
    write(Path(sys.argv[1]))
