"""A checkpoint's folder: its index, and how a save replaces that and clears away the data of earlier saves.

    checkpoint.json       the index: the format, the live data folder, its files' SHA-256, and where each shard lies
    data-<token>/         the files of one save
    .data-<token>.draft   while that save runs, the index that it will rename to checkpoint.json

Jobs may save to one folder at once, and cluster file systems often have no working locks. So safety rests on this
alone: a data folder can become live only by the rename of its draft, which is made before the folder and never again.
Whoever clears a folder away first deletes its draft, and only then checks that the index does not name it. A save also
locks its draft, which asks the others to let it finish.
"""

import contextlib
import fcntl
import hashlib
import json
import os
import re
import secrets
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
from pydantic import TypeAdapter

from layerwise import schema
from layerwise.errors import LayerwiseError
from layerwise.files import sync
from layerwise.json_limits import PIECE_BYTES, check_json
from layerwise.units import format_bytes

FORMAT = 1
MANIFEST = "checkpoint.json"
OBJECTS = "objects.pt"
LIMIT_BYTES = 256 * 2**20  # about 4 million shards
LIMIT_DEPTH = 12

_DATA_FOLDER = re.compile(r"data-[0-9a-f]{16}")
_DATA_FILE = re.compile(r"objects\.pt|\.metadata(\.tmp)?|__\d+_\d+\.distcp")
_OPENING = re.compile(rb'\W*format":\s*(\d{1,9}),\s*"sha256":\s*"(?:\w+\W+content\W+data\W+(data-[0-9a-f]{16})")?')
_SHAPE = TypeAdapter(schema.Shape)


class Draft:
    """Rank 0's part of one save. Whatever happens after `begin`, `close` must follow."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.data = folder, folder / _signed(secrets.token_hex(4))
        self._descriptor: int | None = None
        self._replaced: str | None = None
        self._may_be_live = False

    def begin(self, objects: bytes) -> str:
        """Makes the data folder, and returns its name."""
        self.folder.mkdir(parents=True, exist_ok=True)
        self._replaced = _replaceable(self.folder)
        _clear_away(self.folder, None)  # a job that is always killed while saving must not fill the disk
        self._descriptor = os.open(_draft_of(self.data), os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666)
        with contextlib.suppress(OSError):
            fcntl.flock(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        self.data.mkdir()
        (self.data / OBJECTS).write_bytes(objects)
        sync(self.data / OBJECTS)
        return self.data.name

    def commit(self, content: Mapping[str, Any]) -> None:
        assert self._descriptor is not None
        text = json.dumps({"format": FORMAT, "sha256": _digest(content), "content": content}).encode()
        if len(text) > LIMIT_BYTES:
            raise LayerwiseError(
                f"The index of the checkpoint {self.folder} would be over the limit of {format_bytes(LIMIT_BYTES)}. "
                "Save each model to a folder of its own."
            )
        with os.fdopen(self._descriptor, "wb", closefd=False) as file:
            file.write(text)
        os.fsync(self._descriptor)
        sync(self.data)
        sync(self.folder)
        self._replaced = _replaceable(self.folder)
        self._may_be_live = True
        _draft_of(self.data).replace(self.folder / MANIFEST)
        sync(self.folder)

    @property
    def was_displaced(self) -> bool:
        """Whether another job took this unfinished save for a dead one."""
        if self._descriptor is None or _draft_of(self.data).exists():
            return False
        return live_data(self.folder) != self.data.name

    def close(self) -> None:
        """Clears away the checkpoint that was replaced, or else what this save has written."""
        if self._descriptor is not None:
            with contextlib.suppress(OSError):  # a network file system repeats a failed write's error here
                os.close(self._descriptor)
            with contextlib.suppress(OSError):
                _draft_of(self.data).unlink(missing_ok=True)
                if not self._may_be_live:
                    _remove(self.data)
                _clear_away(self.folder, self._replaced)


def _signed(token: str) -> str:
    """A data folder's name ends in a checksum of its start, which tells it from a user's folder."""
    return f"data-{token}{hashlib.sha256(token.encode()).hexdigest()[:8]}"


def _draft_of(data: Path) -> Path:
    return data.with_name(f".{data.name}.draft")


def _clear_away(folder: Path, replaced: str | None) -> None:
    """Removes the data of dead and replaced saves. The name of the `replaced` one need not be signed."""
    own = [entry for entry in folder.iterdir() if entry.name in (replaced, _signed(entry.name[5:13]))]
    ended = [data for data in own if not data.is_symlink() and _end(_draft_of(data))]
    if {data.name for data in ended} <= {live_data(folder)}:
        return
    try:
        live = read_index(folder)["data"] if (folder / MANIFEST).exists() else None
    except LayerwiseError:
        return  # nothing is known to be dead
    for data in ended:
        if data.name != live:
            _remove(data)


def _end(draft: Path) -> bool:
    """Deletes a draft unless its save still runs. Returns whether it is gone."""
    try:
        with draft.open("r+b") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                return False
            except OSError:
                pass  # this file system has no locks
        draft.unlink()
    except OSError as error:
        return isinstance(error, FileNotFoundError)
    return True


def _remove(data: Path) -> None:
    """Only what a save writes. A folder in which the user has put something stays."""
    with contextlib.suppress(OSError):
        for file in data.iterdir():
            if _DATA_FILE.fullmatch(file.name):
                file.unlink(missing_ok=True)
        data.rmdir()


def _replaceable(folder: Path) -> str | None:
    """The live data folder, if any. Refuses an index that a save may not replace."""
    if not os.path.lexists(folder / MANIFEST):
        return None
    opening = _opening(folder)
    if opening is None or int(opening[1]) != FORMAT:
        with contextlib.suppress(LayerwiseError):
            return str(read_index(folder)["data"])  # a tool may have sorted its keys
        what = f"has format {int(opening[1])}" if opening else "is no index that this layerwise has written"
        raise LayerwiseError(
            f"{folder / MANIFEST} {what}, so `save` leaves it alone. Save to another folder, or move that file."
        )
    return live_data(folder)


def _opening(folder: Path) -> re.Match[bytes] | None:
    """The format and the data folder, with which every index that a save wrote starts, even if it is damaged later."""
    with (folder / MANIFEST).open("rb") as file:
        return _OPENING.match(file.read(300))


def live_data(folder: Path) -> str | None:
    """The data folder that the index names, at a glance: unlike `read_index`, this checks nothing."""
    with contextlib.suppress(OSError):
        if (opening := _opening(folder)) and opening[2]:
            return opening[2].decode()
    return None


def read_index(folder: Path) -> dict[str, Any]:
    if not (folder / MANIFEST).is_file():
        raise LayerwiseError(f"{folder} holds no finished checkpoint ({MANIFEST}). Pass a folder that `save` wrote.")
    try:
        with (folder / MANIFEST).open("rb") as file:
            if os.fstat(file.fileno()).st_size > LIMIT_BYTES:
                raise schema.Mismatch(f"is over the limit of {format_bytes(LIMIT_BYTES)}")
            check_json(iter(partial(file.read, PIECE_BYTES), b""), LIMIT_DEPTH)
            file.seek(0)
            manifest = json.loads(file.read().decode("utf-8-sig"))
        if not isinstance(manifest, dict) or "format" not in manifest:
            raise LayerwiseError(f"{folder / MANIFEST} is not a layerwise checkpoint. Pass a folder that `save` wrote.")
        if manifest["format"] != FORMAT:
            raise LayerwiseError(
                f"The checkpoint {folder} has format {manifest['format']!r:.40}, and this layerwise reads format "
                f"{FORMAT}. Load it with the version that wrote it."
            )
        content: dict[str, Any] = manifest["content"]
        if _digest(content) != manifest["sha256"]:
            raise schema.Mismatch("does not match its checksum")
        _check_content(content)
    except schema.Mismatch as error:
        raise damaged(folder, f"{MANIFEST} {error.problem}") from None
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        raise damaged(folder, f"{MANIFEST} cannot be read ({type(error).__name__}: {error!s:.200})") from error
    return content


def _check_content(content: Mapping[str, Any]) -> None:
    used = {OBJECTS} | shard_files(content["tensors"])
    inside = _DATA_FOLDER.fullmatch(content["data"]) and all(Path(name).name == name for name in content["files"])
    if not inside or not used <= content["files"].keys():
        raise schema.Mismatch("names a file that is not its own")
    if not set(content["aliases"].values()) <= content["tensors"].keys():
        raise schema.Mismatch("ties a weight to one that it lacks")
    for entry in content["tensors"].values():
        schema.validated(_SHAPE, entry["shape"])
        if not isinstance(vars(torch).get(entry["dtype"]), torch.dtype):
            raise schema.Mismatch(f"has the dtype {entry['dtype']!r:.40}, which this torch lacks")


def shard_files(tensors: Mapping[str, Any]) -> set[str]:
    return {name for entry in tensors.values() for _, _, name, _, _ in entry["shards"]}


def damaged(folder: Path, cause: str) -> LayerwiseError:
    return LayerwiseError(f"The checkpoint {folder} is damaged: {cause}. Nothing was loaded. Use another copy.")


def _digest(content: object) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()
