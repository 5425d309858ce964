"""Each example learns on two ranks, under a plan that splits it."""

import runpy
from pathlib import Path
from unittest import mock

import pytest
import torch
import torchvision

EXAMPLES = Path(__file__).parents[3] / "examples"


def example(name, **arguments):
    torch.set_default_dtype(torch.float32)
    with mock.patch("torch.cuda.is_available", return_value=False):
        return runpy.run_path(str(EXAMPLES / f"{name}.py"))["main"](cluster="cpu:2", **arguments)


def test_classifier(ranks, tmp_path):
    losses, _ = ranks(2).run(example, "classifier", epochs=1, output=tmp_path / "weights.pt", strategy="model")
    assert losses[-1] < 0.5 * losses[0]
    torchvision.models.resnet18(num_classes=10).load_state_dict(torch.load(tmp_path / "weights.pt"))


def test_gpt(ranks):
    losses, _ = ranks(2).run(example, "gpt", steps=12, strategy="model")
    assert losses[-1] < 0.8 * losses[0]


def test_segmentation(ranks):
    first, second = ranks(2).run(example, "segmentation", steps=20, pixels=32, pin={"*": {"height": 2}})
    assert first == pytest.approx(second) and first[-1] < 0.7 * first[0]


def fit(**arguments):
    """The pool's ranks are already started, as they would be under torchrun."""
    variables = {"TORCHELASTIC_RUN_ID": "test", "GROUP_RANK": "0", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0"}
    with mock.patch.dict("os.environ", variables):
        return example("lightning_strategy", **arguments).state_dict()


def test_lightning_resumes_under_another_plan(ranks, tmp_path):
    straight, _ = ranks(2).run(fit, epochs=2, folder=tmp_path / "straight", strategy="data")
    half, _ = ranks(2).run(fit, epochs=1, folder=tmp_path / "halves", strategy="model")
    (checkpoint,) = tmp_path.glob("halves/checkpoints/*.ckpt")
    torch.testing.assert_close(torch.load(checkpoint)["state_dict"], half)
    resumed, _ = ranks(2).run(fit, epochs=2, folder=tmp_path / "halves", resume=checkpoint, strategy="sharded")
    for name, weight in straight.items():
        assert (resumed[name] - weight).norm() < 0.02 * (half[name] - weight).norm()
