import importlib
from pathlib import Path

import pytest

EXPERIMENTS = Path(__file__).parents[2] / "experiments"


@pytest.fixture
def optcnn(monkeypatch):
    monkeypatch.syspath_prepend(EXPERIMENTS)
    return importlib.import_module("optcnn")


@pytest.mark.parametrize("model", ["AlexNet", "VGG-16"])
def test_the_papers_findings_come_out_under_its_assumptions(optcnn, model):
    assert {name: evidence for name, (holds, evidence) in optcnn.findings(model).items() if not holds} == {}


def test_a_p100_is_estimated_near_the_papers_speed_on_vgg(optcnn):
    speed = optcnn.images_per_second(optcnn.planned("VGG-16", optcnn.AS_PUBLISHED, 1))
    assert speed == pytest.approx(optcnn.PAPER["VGG-16"].images_per_second, rel=0.4)


def test_a_pin_that_data_parallelism_meets_never_costs_time(optcnn, monkeypatch):
    monkeypatch.setattr("layerwise.search.planner.EXPOSED", (1.0,))  # blind to overlap, the search alone loses
    cluster = optcnn.HERE / "clusters" / "optcnn_nccl.toml"
    plan = optcnn.plan_for("VGG-16", cluster, pin={"*": {"reduce": 1}}, **optcnn.AS_IN_2018)
    assert optcnn.gain(plan, ["data"]) >= 1


@pytest.mark.parametrize("name", ["gpu_memory", "gpu_predictions", "gpu_unfused"])
def test_stored_figures_are_in_the_shared_fields(monkeypatch, name):
    monkeypatch.syspath_prepend(EXPERIMENTS)
    records = importlib.import_module("records")
    record = records.load(name)
    assert record.keys() == records.Record.__required_keys__ and record["rows"]
    for row in record["rows"]:
        assert row.keys() >= records.Row.__required_keys__
        assert "error" in row or row["seconds"] > 0
