"""Runs the command line inside a test's process or a pool's rank, and writes small models and data sets for it."""

import gzip
from dataclasses import dataclass
from unittest import mock

import numpy as np
import torch
from typer.testing import CliRunner

from layerwise.launch.commands.cli import app

MODELS = """
import torch
from torch import nn

def net(num_classes=10):
    model = nn.Sequential()
    model.features = nn.Sequential(nn.Conv2d(3, 4, 3, padding=1), nn.BatchNorm2d(4), nn.ReLU(), nn.Dropout(0.3))
    model.head = nn.Sequential(nn.Flatten(), nn.Linear(256, 32), nn.Tanh(), nn.Linear(32, num_classes))
    return model

def linear(num_classes=10):
    return nn.Sequential(nn.Flatten(), nn.Linear(64, 16), nn.Tanh(), nn.Linear(16, num_classes))

class Noisy(nn.Linear):
    def forward(self, x):
        return super().forward(x + torch.randn_like(x))

def noisy():
    return Noisy(8, 8)

def reads_values():
    return nn.Linear(int(torch.tensor(8).item()), 2)

def two_scores():
    return linear(2)

def no_module():
    return 3

def broken():
    return 1 / 0

class Pair(nn.Sequential):
    def forward(self, x):
        return super().forward(x), self[1](x)

def pair():
    return Pair(*linear())
"""


@dataclass
class Outcome:
    status: int
    out: str
    err: str


def layerwise(*words):
    """On the CPU in fp32, whatever the machine has."""
    before = torch.get_default_dtype()
    torch.set_default_dtype(torch.float32)
    try:
        with mock.patch("torch.cuda.is_available", return_value=False):
            result = CliRunner().invoke(app, list(map(str, words)), prog_name="layerwise", catch_exceptions=False)
    finally:
        torch.set_default_dtype(before)
    return Outcome(result.exit_code, result.stdout, result.stderr)


def refusal(*words):
    """The one line of a command that must be refused."""
    outcome = layerwise(*words)
    assert outcome.status == 2 and len(outcome.err.splitlines()) == 1, outcome
    return outcome.err


def write_models(folder):
    (folder / "models.py").write_text(MODELS)
    return folder / "models.py"


def idx(array):
    return bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">u4").tobytes() + array.astype(np.uint8).tobytes()


def write_mnist(folder, train=50, test=23):
    """8×8 noise in which the class's row is bright."""
    folder.mkdir(parents=True, exist_ok=True)
    generator = np.random.default_rng(0)
    for part, count in (("train", train), ("t10k", test)):
        images, labels = generator.integers(100, size=(count, 8, 8)), np.arange(count) % 4
        images[np.arange(count), labels] += 150
        (folder / f"{part}-images-idx3-ubyte.gz").write_bytes(gzip.compress(idx(images)))
        (folder / f"{part}-labels-idx1-ubyte").write_bytes(idx(labels))
    return folder
