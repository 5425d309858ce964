import dataclasses
import json
import re
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import layerwise
from layerwise import LayerwiseError, Plan
from layerwise.cost_model.cluster.collectives import MAX_RANKS
from layerwise.cost_model.simulate.simulator import OPTIMIZERS
from layerwise.launch.commands.terminal import print_plan
from layerwise.launch.report import page, tables, trace
from layerwise.launch.report.what_if import WhatIf, cluster_of
from layerwise.mesh import chunks
from layerwise.plan import data as plan_data
from layerwise.plan import file as plan_file
from layerwise.search.memory.fates import POLICIES
from layerwise.search.options import MOST_STREAMS

SAMPLE = Path(__file__).parents[1] / "samples" / "plan_format_1.json"
TEXT = SAMPLE.read_text()
ABSENT = ...


def edited(path, value):
    data = json.loads(TEXT)
    holder = data
    for key in path[:-1]:
        holder = holder[key]
    if value is ABSENT:
        del holder[path[-1]]
    else:
        holder[path[-1]] = value
    return data


def refusal(tmp_path, content):
    path = tmp_path / "bad.json"
    path.write_text(content if isinstance(content, str) else json.dumps(content))
    with pytest.raises(LayerwiseError) as error:
        Plan.load(path)
    assert str(path) in str(error.value) and len(str(error.value)) < 600
    return str(error.value)


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.mix, self.out = nn.Embedding(32, 8), nn.Linear(8, 8), nn.Linear(8, 32)
        self.out.weight = self.embed.weight

    def forward(self, tokens):
        return self.out(self.mix(self.mix(self.embed(tokens)).tanh()))


@pytest.mark.parametrize(
    ("cluster", "options"),
    [
        ("h100:1", {}),
        ("cpu:3", {"strategy": "sharded"}),
        ("h100:2x2", {"strategy": "random:1", "fragments": 2}),
        ("cpu:3x2", {"strategy": "random:2", "replicas": 2}),
        ("v100:4", {"pin": {"mix": {"channel": 2}}, "memory_policy": "offload_all", "memory": "1GiB"}),
    ],
)
def test_a_plan_survives_its_file_with_a_line_for_each_layer(tmp_path, cluster, options):
    plan = layerwise.find_plan(Tied(), (torch.zeros(6, 4, dtype=torch.long),), cluster=cluster, **options)
    plan.save(tmp_path / "plan.json")
    assert Plan.load(tmp_path / "plan.json") == plan
    lines = [line.rstrip(",") for line in (tmp_path / "plan.json").read_text().splitlines()]
    assert [json.loads(line) for line in lines if line.startswith('  {"name"')] == plan.layers


def test_the_released_format_loads():
    splits = {layer["name"]: layer["split"] for layer in Plan.load(SAMPLE).layers}
    assert (splits["0"], splits["5"], splits["7"]) == ({"height": 2}, {"channel": 2}, {"reduce": 2})


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_windows_files_read_the_same(tmp_path, encoding):
    (tmp_path / "plan.json").write_text(TEXT, encoding, newline="\r\n")
    assert Plan.load(tmp_path / "plan.json") == Plan.load(SAMPLE)


@pytest.mark.parametrize(
    ("path", "value", "words"),
    [
        (["format"], 2, "has format 2, but this layerwise reads up to format 1"),
        (["format"], "1", "format must be a whole number"),
        (["format"], ABSENT, "is not a plan"),
        (["layers"], ABSENT, "layers is missing"),
        (["fusee"], True, "fusee is not known (perhaps fuse)"),
        (["mesh"], [4], "mesh[0] must be a prime"),
        (["mesh"], [2, 2], "mesh has 4 ranks, but the cluster has 1x2"),
        (["mesh"], [2] * 60, "over the limit of 131,072"),
        (["replicas"], 3, "replicas must be the product"),
        (["replicas"], True, "replicas must be a whole number"),
        (["streams"], 17, "streams must be a whole number from 1 to 16"),
        (["fragments"], 0, "fragments must be"),
        (["step_seconds"], -1, "step_seconds must be a number"),
        (["step_seconds"], float("nan"), "step_seconds must be text or a finite number"),
        (["forecast", "later"], [float("inf")], "forecast.later[0] must be"),
        (["layers", 0, "split"], {"sample": 2}, "layers[0].split of layer '0' is {'sample': 2}, but its axes give"),
        (["layers", 0, "split"], {"hight": 2}, "perhaps height"),
        (["layers", 0, "axes"], ["height", None], "one entry for each of 1 axes"),
        (["layers", 0, "axes"], ["replica"], "layers[0].axes[0] must be one of sample"),
        (["layers", 1, "name"], "0", "an earlier layer's too"),
        (["layers", 1, "op"], "\ud800", "valid Unicode"),
        (["layers", 1, "inputs"], ["7"], "no earlier layer"),
        (["storage", "5.weight"], [2], "storage['5.weight'] cuts dim 2"),
        (["storage", "5.weight"], [], "one entry for each"),
        (["storage", "nobody"], [0], "not among the plan's parameters"),
        (["parameters", "5.weight"], [1, 144], "leaves a shard empty"),
        (["saved", "2"], "forget", "must be one of recompute, nested, offload"),
        (["options", "optimizer"], "lion", "options.optimizer must be one of"),
        (["baselines", "data"], {}, "baselines.data.step_seconds is missing"),
        (["forecast", "timeline", 0], ["compute", "x", 2, 1], "stops before it starts"),
        (["fallback"], "a branch", "yet the plan has choices"),
    ],
)
def test_a_wrong_field_is_named(tmp_path, path, value, words):
    assert words in refusal(tmp_path, edited(path, value))


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("[" * 200_000, "nested deeper than the limit"),
        (TEXT.replace('"source": {}', '"source": {"a": ' + "[" * 20 + "]" * 20 + "}"), "nested deeper than the limit"),
        (TEXT.replace('"replicas": 2,', '"replicas": 2, "replicas": 1,'), "'replicas' twice"),
        (TEXT.replace('"replicas": 2,', f'"replicas": {"9" * 5000},'), "too many digits"),
        (TEXT.replace('"mesh": [2],', '"mesh": [2]'), "is not valid JSON (line"),
        (json.dumps(json.loads(TEXT)["cluster"]), "is not a plan"),
        ("[1]", "is not a plan"),
    ],
    ids=["brackets", "deep field", "repeated key", "digits", "comma", "a cluster", "a list"],
)
def test_a_damaged_file_is_refused(tmp_path, content, words):
    assert words in refusal(tmp_path, content)


def test_a_file_cut_anywhere_is_refused(tmp_path):
    for length in [*range(1, len(TEXT) - 1, 97), len(TEXT) - 2]:
        assert "truncated" in refusal(tmp_path, TEXT[:length])


def test_a_file_over_the_size_limit_is_refused(tmp_path):
    with (tmp_path / "large.json").open("wb") as file:
        file.truncate(plan_file.LIMIT_BYTES + 1)
    with pytest.raises(LayerwiseError, match="over the limit of 64 MiB"):
        Plan.load(tmp_path / "large.json")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
@pytest.mark.parametrize(
    ("path", "value", "words"),
    [
        (["mesh"], [2] * 18, "mesh has 262,144 ranks, over the limit"),
        (["cluster", "nodes"], 2**18, "cluster.nodes must be a whole number from 1 to 131072"),
        (["notes"], [""] * 1001, "notes has a list over the limit of 1,000"),
        (["parameters", "5.weight"], [1] * 65, "parameters has a list over the limit of 64"),
        (["layers", 1, "shape"], [1] * 65, "layers has a shape or axes over the limit of 64"),
    ],
)
def test_a_large_file_past_a_limit_is_never_parsed(tmp_path, monkeypatch, encoding, path, value, words):
    padding = {"source": {"mesh": [999, 999], "text": '\u2022\\"{,' * 300_000}}
    for name, data in (("good", json.loads(TEXT)), ("bad", edited(path, value))):
        (tmp_path / name).write_text(json.dumps(padding | data | padding, ensure_ascii=False), encoding)
    assert Plan.load(tmp_path / "good").source == padding["source"]
    monkeypatch.setattr(plan_file, "without_repeats", lambda pairs: pytest.fail("it was parsed"))
    with pytest.raises(LayerwiseError, match=words):
        Plan.load(tmp_path / "bad")


@pytest.mark.parametrize("holder", ["forecast", "search", "options"])
def test_detail_has_room_for_later_keys(holder):
    assert getattr(Plan.from_dict(edited([holder, "later"], {"a": [1]})), holder)["later"] == {"a": [1]}


def test_the_checks_and_the_manual_know_what_the_planner_does():
    assert (set(plan_data.OPTIMIZERS), set(plan_data.MEMORY_POLICIES)) == (set(OPTIMIZERS), set(POLICIES))
    assert (plan_data.LIMIT_RANKS, plan_data.LIMIT_STREAMS) == (MAX_RANKS, MOST_STREAMS)
    documented = set(re.findall(r"`(\w+)`", (Path(__file__).parents[3] / "docs" / "plans.md").read_text("utf-8")))
    assert {field.name for field in dataclasses.fields(Plan)} <= documented


@settings(max_examples=200, derandomize=True, deadline=None)
@given(st.integers(0, 200), st.lists(st.sampled_from([2, 3, 5]), min_size=1, max_size=4))
def test_empty_shards_are_found_as_the_mesh_cuts(size, parts):
    shortest = min(stop - start for start, stop in chunks(size, tuple(parts)))
    assert plan_file._shortest_chunk(size, parts) == shortest


def paths_in(value, path=()):
    """Every field, with two entries of each list."""
    entries = value.items() if isinstance(value, dict) else enumerate(value[:2]) if isinstance(value, list) else ()
    for key, own in entries:
        yield (*path, key)
        yield from paths_in(own, (*path, key))


@pytest.mark.parametrize(
    "value", [ABSENT, None, 0, 5e-324, 1e12, -1, 10**29, True, "", "\x1b[2J<b>", [], {}, [[]], {"a": 1}], ids=str
)
def test_what_passes_the_checks_can_be_reported(value, capsys):
    reported = 0
    for path in paths_in(json.loads(TEXT)):
        try:
            plan = Plan.from_dict(edited(path, value))
            assert "\x1b" not in str(plan) and plan.choices.mesh.ranks == 2
            cluster_of(plan)
        except LayerwiseError:
            continue
        assert "<b>" not in page.render(plan, WhatIf(missing="none")), path
        json.loads(trace.as_json(plan), parse_constant=pytest.fail)
        if path[0] == "layers":
            print_plan(plan)
            assert tables.as_csv(plan).count("\n") == 1 + len(plan.layers)
            json.loads(tables.as_json(plan, WhatIf()), parse_constant=pytest.fail)
        reported += 1
    assert "\x1b" not in capsys.readouterr().out
    assert reported or value == [[]]
