"""Frozen weights, and saves that go on beside training."""

import os
import threading
from unittest import mock

import pytest
import torch
from beside_ddp import mine, network
from pool import RankError
from same_as_ddp import Lambda, assert_close, loss_of, rank, wrap
from torch import nn

import layerwise
from layerwise.runtime.checkpoint import archive, has_checkpoint
from layerwise.runtime.checkpoint.folder import Draft
from layerwise.runtime.split.tensor import local, whole

WIDTH = 256


def adapted(seed):
    torch.manual_seed(0)
    base = nn.Linear(WIDTH, WIDTH).requires_grad_(False)
    torch.manual_seed(seed)
    return Lambda(lambda m, x: m.base(x) + m.up(m.down(x)), base=base, down=nn.Linear(WIDTH, 2), up=nn.Linear(2, WIDTH))


def trained(module, x, strategy):
    model = wrap(module, x, strategy=strategy)
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    return model, optimizer, lambda: (loss_of(model(x)).backward(), optimizer.step(), optimizer.zero_grad())


def weights(model):
    return [whole(parameter.detach()).clone() for parameter in model.parameters()]


def assert_has(model, wanted):
    for got, want in zip(model.parameters(), wanted, strict=True):
        assert_close(got, want, "a weight")


def without_the_frozen(folder):
    x = mine(0, (3, WIDTH))
    (model, optimizer, step), (other, its_optimizer, its_step) = (
        trained(adapted(seed), x, strategy) for seed, strategy in ((1, "sharded"), (2, "model"))
    )
    step()
    base = model.module.base.weight
    assert 2 * local(base).numel() == base.numel() and base not in optimizer.state
    owners = [owner for bucket in model._router.job.memory._buckets for owner in bucket.owners]
    assert owners and all(owner.requires_grad for owner in owners)
    layerwise.save(folder, model, optimizer, frozen=False)
    assert sum(file.stat().st_size for file in folder.glob("data-*/*")) < base.numel() * 8 / 4
    layerwise.load(folder, other, its_optimizer)
    step(), its_step()
    assert_has(other, weights(model))


def test_frozen_weights_are_sharded_and_can_be_left_out(ranks, tmp_path):
    ranks(2).run(without_the_frozen, tmp_path)


def held_back(go):
    write = archive._write_data
    return mock.patch.object(archive, "_write_data", lambda *args: go.wait() and write(*args))


def beside_training(folder):
    (model, optimizer, step), go = trained(network(), mine(0), "sharded"), threading.Event()
    step()
    before = weights(model)
    with held_back(go):
        saving = layerwise.save(folder, model, optimizer, extra=(extra := [1]), background=True)
        extra.append(2)
        step()
        after = weights(model)
        assert not saving.done()
        go.set()
        model(mine(1, (2, 2, 6, 4)).cumsum(0))  # a capture, while the thread writes
        assert has_checkpoint(folder) and saving.done()
    assert layerwise.load(folder, model, optimizer) == [1]
    assert_has(model, before)
    step()
    assert_has(model, after)

    with mock.patch.object(Draft, "commit", side_effect=OSError(28, "No space left on device")):
        layerwise.save(folder, model, extra="lost", background=True)
        with pytest.raises(layerwise.LayerwiseError, match="could not be written"):
            layerwise.save(folder, model)
    assert layerwise.load(folder, model) == [1]


def test_a_background_save_holds_the_state_of_its_call(ranks, tmp_path):
    ranks(2).run(beside_training, tmp_path)


def killed_while_writing(folder):
    model, optimizer, step = trained(network(), mine(0), "sharded")
    layerwise.save(folder, model, optimizer, extra="first", background=True)
    step()
    layerwise.save(folder, model, optimizer, extra="finished", background=True).result()
    with mock.patch.object(Draft, "commit", lambda *_: os._exit(9)):
        layerwise.save(folder, model, optimizer, extra="unfinished", background=True).result()


def last_extra(folder):
    return rank(), layerwise.load(folder, wrap(network(), mine(0), strategy="data"))


def test_a_kill_during_a_background_save_keeps_the_last_checkpoint(ranks, doomed, tmp_path):
    with pytest.raises(RankError, match="rank 0: the process died"):
        doomed(2).run(killed_while_writing, tmp_path)
    assert ranks(2).run(last_extra, tmp_path) == [(0, "finished"), (1, "finished")]
