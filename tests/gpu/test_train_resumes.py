"""On a GPU too, a resumed `train` repeats the dropout of an unbroken run."""

from unittest import mock

import pytest
import torch
from commands import write_mnist, write_models
from typer.testing import CliRunner

from layerwise.launch.commands.cli import app
from layerwise.launch.training.trainer import TrainingRun

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def train(words, steps=None):
    """Stops as by Ctrl-C after so many `steps`."""
    torch.set_default_dtype(torch.float32)
    step, taken = TrainingRun._step, []

    def counted(*args):
        if len(taken) == steps:
            raise KeyboardInterrupt
        taken.append(1)
        return step(*args)

    with mock.patch.object(TrainingRun, "_step", counted):
        return CliRunner().invoke(app, list(map(str, words)), catch_exceptions=False).exit_code


def test_dropout_is_repeated(doomed, tmp_path):
    words = ("train", f"{write_models(tmp_path)}:net", "--data", write_mnist(tmp_path / "data"), "--input", "8x3x8x8")
    words += ("--epochs", 2, "--optimizer", "momentum", "--cluster", "h100:1", "--save-every", 3)
    whole, stopped = ((*words, "--checkpoint", tmp_path / name, "-o", tmp_path / f"{name}.pt") for name in "ab")
    pool = doomed(1, cuda=True)
    assert pool.run(train, whole) == [0] and pool.run(train, stopped, 11) == [130]
    pool.close()  # Ctrl-C has aborted its group
    assert pool.run(train, stopped) == [0]
    torch.testing.assert_close(torch.load(tmp_path / "b.pt"), torch.load(tmp_path / "a.pt"), rtol=1e-3, atol=1e-4)
