"""A save loses nothing: not the last checkpoint, another job's, or a user's files."""

import errno
import json
import shutil
from unittest import mock

import pytest
import torch
from full_disk import room_for
from stored import Stored
from torch import nn

from layerwise import LayerwiseError
from layerwise.runtime.checkpoint import archive, has_checkpoint, load, save
from layerwise.runtime.checkpoint import folder as checkpoint_folder


@pytest.fixture
def model():
    return Stored(nn.Linear(200, 200), None)


def names(folder):
    return sorted(path.name[:5] for path in folder.iterdir())


def meanwhile(owner, name, action):
    """Runs `action` once, just before the first call of a function."""
    function, actions = getattr(owner, name), [action]

    def delayed(*args):
        if actions:
            actions.pop()()
        return function(*args)

    return mock.patch.object(owner, name, delayed)


MOMENTS = [(archive, "_write_data"), (archive, "_sha256"), (checkpoint_folder.Draft, "commit")]


@pytest.mark.parametrize(("owner", "name"), [*MOMENTS, (checkpoint_folder.Draft, "close")])
def test_of_two_saves_at_once_the_last_to_finish_stays(model, tmp_path, owner, name):
    save(tmp_path, model, extra="old")
    with meanwhile(owner, name, lambda: save(tmp_path, model, extra="inner")):
        save(tmp_path, model, extra="outer")
    assert load(tmp_path, model) == ("inner" if name == "close" else "outer")
    assert names(tmp_path) == ["check", "data-"]


@pytest.mark.parametrize(("owner", "name"), MOMENTS)
def test_without_locks_one_of_two_saves_is_refused(model, tmp_path, owner, name):
    with (
        mock.patch("fcntl.flock", side_effect=OSError(errno.ENOSYS, "no locks")),
        meanwhile(owner, name, lambda: save(tmp_path, model, extra="inner")),
        pytest.raises(LayerwiseError, match="Another job is saving"),
    ):
        save(tmp_path, model, extra="outer")
    assert load(tmp_path, model) == "inner" and names(tmp_path) == ["check", "data-"]


def test_a_load_follows_a_save_that_overtakes_it(model, tmp_path):
    save(tmp_path, model, extra="old")
    with meanwhile(archive.Archive, "_verify", lambda: save(tmp_path, model, extra="new")):
        assert load(tmp_path, model) == "new"


def test_a_killed_save_is_cleared_away(model, tmp_path):
    with meanwhile(archive, "_sha256", lambda: shutil.copytree(tmp_path / "a", tmp_path / "b")):
        save(tmp_path / "a", model)
    assert names(tmp_path / "b") == [".data", "data-"] and not has_checkpoint(tmp_path / "b")
    save(tmp_path / "b", model)
    assert names(tmp_path / "b") == ["check", "data-"]


def test_data_under_an_unsigned_name_goes_once_it_is_replaced(model, tmp_path):
    with mock.patch.object(checkpoint_folder, "_signed", lambda token: "data-0123456789abcdef"):
        save(tmp_path, model)
    save(tmp_path, model)
    assert names(tmp_path) == ["check", "data-"] and not (tmp_path / "data-0123456789abcdef").exists()


def test_a_users_files_stay(model, tmp_path):
    save(tmp_path, model)
    theirs = [next(tmp_path.glob("data-*")) / "notes.txt", tmp_path / "data-2026122908300000/objects.pt"]
    for path in theirs:
        path.parent.mkdir(exist_ok=True)
        path.write_text("mine")
    save(tmp_path, model)
    assert [path.read_text() for path in theirs] == ["mine", "mine"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"epoch": 7}', "no index that this layerwise has written"),
        ('{"format": 1, "epoch": 7}', "no index"),
        ("epoch 7", "no index"),
        ('{"format": 2, "sha256": "", "content": {}}', "has format 2"),
    ],
)
def test_an_index_that_is_not_ours_stays(model, tmp_path, text, message):
    (tmp_path / "checkpoint.json").write_text(text)
    with pytest.raises(LayerwiseError, match=message):
        save(tmp_path, model)
    assert [path.read_text() for path in tmp_path.iterdir()] == [text]


def test_a_damaged_index_of_ours_is_replaced(model, tmp_path):
    save(tmp_path, model)
    (tmp_path / "checkpoint.json").write_text((tmp_path / "checkpoint.json").read_text()[:200])
    save(tmp_path, model, extra=2)
    assert load(tmp_path, model) == 2 and names(tmp_path) == ["check", "data-"]


@pytest.mark.parametrize("size_bytes", [0, 5000, 100_000])
def test_a_full_disk_is_named_and_leaves_no_part(model, tmp_path, size_bytes):
    save(tmp_path, model, extra="old")
    before = sorted(tmp_path.rglob("*"))
    with pytest.raises(LayerwiseError, match="the disk is full"), room_for(size_bytes):
        save(tmp_path, model, extra="new")
    assert sorted(tmp_path.rglob("*")) == before and load(tmp_path, model) == "old"


def test_a_tilde_is_the_home_folder(model, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    save("~/run", model, extra=1)
    assert has_checkpoint(tmp_path / "run") and has_checkpoint("~/run") and load("~/run", model) == 1
    assert torch.equal(Stored(nn.Linear(200, 200), None, "~/run").module.weight, model.module.weight)


def test_an_index_past_its_limits_is_refused(model, tmp_path, monkeypatch):
    save(tmp_path, model, extra="old")
    index = tmp_path / "checkpoint.json"
    good = index.read_text()
    index.write_text("[" * 2000 + "]" * 2000)
    with pytest.raises(LayerwiseError, match="deeper than the limit of 12"):
        load(tmp_path, model)
    with index.open("wb") as file:
        file.truncate(checkpoint_folder.LIMIT_BYTES + 1)
    with pytest.raises(LayerwiseError, match="over the limit of 256 MiB"):
        load(tmp_path, model)
    index.write_text(json.dumps(json.loads(good), indent=1))  # as an editor leaves it
    monkeypatch.setattr(checkpoint_folder, "LIMIT_BYTES", index.stat().st_size)
    with pytest.raises(LayerwiseError, match="would be over the limit"):
        save(tmp_path, [model, *(nn.Linear(1, 1) for _ in range(9))])
    assert load(tmp_path, model) == "old"
