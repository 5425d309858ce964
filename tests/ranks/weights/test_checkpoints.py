"""Checkpoints cross plans and rank counts, and a bad one changes nothing."""

import hashlib
import json
import pickle
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist
from stored import Stored, assert_same, network, train
from torch import nn
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

from layerwise import LayerwiseError
from layerwise.runtime.checkpoint import has_checkpoint, load, save


def build(model, kind="AdamW", **options):
    outsider = nn.Parameter(torch.ones(2))
    first, *rest = model.parameters()
    optimizer = getattr(torch.optim, kind)([{"params": [first, outsider]}, {"params": rest}], 0.01, **options)
    return optimizer, torch.optim.lr_scheduler.MultiStepLR(optimizer, [1, 3])


def run(model, optimizer, scheduler, steps):
    for step in steps:
        train(model, optimizer, [step])
        scheduler.step()


def first_half(folder, kind="AdamW", variant=1):
    model = Stored(network(), variant)
    optimizer, scheduler = build(model, kind)
    run(model, optimizer, scheduler, range(2))
    model.module[1].running_mean += 1 + dist.get_rank()
    for _ in range(2):
        save(folder, model, optimizer, extra={"scheduler": scheduler.state_dict(), "seed": torch.arange(3)})


def second_half(folder, kind, variant, options):
    model, plain = Stored(network(7), variant), network()
    optimizer, scheduler = build(model, kind, **options)
    extra = load(folder, model, optimizer)
    scheduler.load_state_dict(extra["scheduler"])
    run(model, optimizer, scheduler, range(2, 5))
    run(plain, *build(plain, kind), range(5))
    assert_same(model.parameters(), plain.parameters())
    assert_same([model.module[1].running_mean, extra["seed"]], [torch.ones(7), torch.arange(3)])


@pytest.mark.parametrize(("kind", "options"), [("AdamW", {"fused": True}), ("NAdam", {}), ("Adafactor", {})])
def test_resumes_on_other_ranks(ranks, tmp_path, kind, options):
    assert not has_checkpoint(tmp_path)
    ranks(4).run(first_half, tmp_path, kind)
    assert has_checkpoint(tmp_path)
    assert len(list(tmp_path.iterdir())) == 2
    for size, variant in ((4, 2), (3, 0), (1, None)):
        ranks(size).run(second_half, tmp_path, kind, variant, options)


def test_resumes_split_from_one_rank(ranks, tmp_path):
    ranks(1).run(first_half, tmp_path, variant=None)
    ranks(4).run(second_half, tmp_path, "AdamW", 1, {})


def test_torch_reads_the_data_folder(ranks, tmp_path):
    ranks(4).run(first_half, tmp_path)
    dcp_to_torch_save(next(tmp_path.glob("data-*")), tmp_path / "whole.pt")
    assert torch.load(tmp_path / "whole.pt")["model.3.weight"].shape == (10, 28)


def is_refused(folder, message, kind="AdamW", change=None):
    module, plain = network(7), network(7)
    for each in (module, plain) if change else ():
        torch.manual_seed(0)
        each.add_module(change, nn.Linear(28, 11))
    model = Stored(module)
    optimizer, _ = build(model, kind)
    with pytest.raises(LayerwiseError, match=message):
        load(folder, model, optimizer)
    assert_same(model.parameters(), plain.parameters())
    assert not optimizer.state


def test_damage_is_refused(ranks, tmp_path):
    ranks(3).run(first_half, tmp_path)
    for file in [path for path in tmp_path.rglob("*") if path.is_file()]:
        good = file.read_bytes()
        middle = len(good) // 2
        for bad in (good[:middle], good[:middle] + bytes([good[middle] ^ 1]) + good[middle + 1 :]):
            file.write_bytes(bad)
            ranks(3).run(is_refused, tmp_path, f"damaged.*{file.name}")
        file.unlink()
        ranks(3).run(is_refused, tmp_path, file.name)
        file.write_bytes(good)
    ranks(3).run(second_half, tmp_path, "AdamW", 0, {})


def test_a_misfit_is_refused(ranks, tmp_path):
    ranks(3).run(first_half, tmp_path)
    ranks(3).run(is_refused, tmp_path, "AdamW there and SGD here", "SGD")
    ranks(3).run(is_refused, tmp_path, r"3.weight has shape \(10, 28\) there", change="3")
    ranks(3).run(is_refused, tmp_path, "head.bias here but not there", change="head")
    manifest = tmp_path / "checkpoint.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"format": 2}))
    ranks(3).run(is_refused, tmp_path, "format 2")


class Touch:
    """Unpickling it creates a file."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def reseal(folder):
    manifest = json.loads((folder / "checkpoint.json").read_text())
    content = manifest["content"]
    for name in content["files"]:
        content["files"][name] = hashlib.sha256((folder / content["data"] / name).read_bytes()).hexdigest()
    manifest["sha256"] = hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()
    (folder / "checkpoint.json").write_text(json.dumps(manifest))


def test_loading_runs_no_code(ranks, tmp_path):
    ranks(3).run(first_half, tmp_path)
    data, mark = next(tmp_path.glob("data-*")), tmp_path / "mark"
    (data / ".metadata").write_bytes(pickle.dumps(Touch(mark)))
    reseal(tmp_path)
    ranks(3).run(second_half, tmp_path, "AdamW", 0, {})
    torch.save(Touch(mark), data / "objects.pt")
    reseal(tmp_path)
    ranks(3).run(is_refused, tmp_path, "more than tensors")
    assert not mark.exists()


def bad_saves(folder):
    model = Stored(network(3))
    with pytest.raises(LayerwiseError, match="without running code"):
        save(folder, model, extra=np.random.default_rng(0))
    with pytest.raises(LayerwiseError, match="could not be written"):
        save(folder / "checkpoint.json", model)
    with pytest.raises(LayerwiseError, match="folder"):
        save(folder / str(dist.get_rank()), model)
    with pytest.raises(LayerwiseError, match="that `parallelize` returned"):
        save(folder, model.module)
    save(folder / "bare", model)
    is_refused(folder / "bare", "holds no optimizer")


def test_a_refused_save_keeps_the_checkpoint(ranks, tmp_path):
    ranks(3).run(first_half, tmp_path)
    ranks(3).run(bad_saves, tmp_path)
    ranks(3).run(second_half, tmp_path, "AdamW", 0, {})
