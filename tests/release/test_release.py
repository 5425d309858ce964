"""Files that a release wrote still open whole, and calls and command lines written for it still work."""

import json
from pathlib import Path

import pytest
import torch
from release.samples import batch, interface, network, train, weights

import layerwise
from layerwise.runtime.checkpoint import has_checkpoint

RELEASES = sorted(path.parent for path in Path(__file__).parent.glob("*/expected.json"))
OPTIONS = {
    "strategy": "auto", "pin": {"3": {"channel": 2}}, "optimizer": "momentum", "replicas": 2, "memory": "12GiB",
    "host_memory": 0, "memory_policy": "auto", "fuse": False, "streams": 1, "fragments": 1, "measure": False,
    "candidates": 10,
}  # fmt: skip
UNDOCUMENTED = {("layerwise.Rule", name) for name in ("completes", "all_replicas", "names")}  # layerwise fills these in
each_release = pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.name)


def read(path):
    return json.loads(path.read_text())


def assert_holds(now, then):
    """Later versions may add keys."""
    if isinstance(then, dict):
        for key, value in then.items():
            assert_holds(now[key], value)
    elif isinstance(then, list):
        for pair in zip(now, then, strict=True):
            assert_holds(*pair)
    else:
        assert now == (pytest.approx(then, rel=1e-9, abs=0) if isinstance(then, float) else then)


def test_no_release_is_lost():
    assert [release.name for release in RELEASES] == ["960e1e6"]


@each_release
def test_a_plan_opens_whole(release):
    plan, written = layerwise.Plan.load(release / "plan.json"), read(release / "plan.json")
    del written["format"]
    assert_holds({key: getattr(plan, key) for key in written}, written)
    assert plan.ranks == 2 and layerwise.Plan.from_dict(plan.to_dict()) == plan


@each_release
@pytest.mark.parametrize("name", ["cluster.toml", "cluster.json", "typed.toml"])
def test_a_cluster_file_opens_whole(release, name):
    cluster = layerwise.find_plan(network(), (batch(0),), cluster=release / name, strategy="data").cluster
    written = read(release / "cluster.json")
    if name == "typed.toml":  # its other figures are a preset's, which may be fitted again
        typed = {"device": ["memory_bytes"], "node": ["curves"], "network": ["bytes_per_second", "cards"]}
        written = {table: {key: written[table][key] for key in keys} for table, keys in typed.items()}
    assert_holds(cluster, written)


def resume(release, options):
    model = layerwise.parallelize(network(), (batch(0),), **options)
    optimizer = torch.optim.AdamW(model.parameters())
    assert has_checkpoint(release / "checkpoint")
    assert layerwise.load(release / "checkpoint", model, optimizer) == {"epoch": 2}
    saved = weights(model)
    train(model, optimizer, range(2, 4))
    return {"saved": saved, "resumed": weights(model)}


@each_release
@pytest.mark.parametrize("own_plan", [True, False])
def test_a_checkpoint_resumes_as_the_release_went_on(ranks, release, own_plan):
    options = {"plan": release / "plan.json"} if own_plan else {"cluster": "cpu:2", "strategy": "data"}
    expected = read(release / "expected.json")
    found = ranks(2).run(resume, release, options)[0]
    assert found["saved"] == expected["saved"]
    torch.testing.assert_close(found["resumed"], expected["resumed"], rtol=1e-9, atol=1e-9)


def offered():
    model = layerwise.parallelize(network(), (batch(0),), cluster="cpu:2", **OPTIONS)
    assert model.require_backward_grad_sync and (model.replicas, model.plan.ranks, len(model.module)) == (2, 2, 4)
    return interface(model)


@each_release
def test_signatures_and_flags_stay(ranks, release):
    now, then = ranks(2).run(offered)[0], read(release / "expected.json")
    for name in then.keys() - {"saved", "resumed"}:
        for parameter, (place, default) in then[name].items():
            if (name, parameter) in UNDOCUMENTED:
                continue
            place_now, default_now = now[name][parameter]
            assert place in (None, place_now) and default in ("required", default_now), (name, parameter)
        required = {parameter for parameter, (_, default) in now[name].items() if default == "required"}
        assert required <= then[name].keys(), name
