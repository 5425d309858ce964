"""Reading and writing the files that users keep: plans, clusters, logs, reports and weights."""

import contextlib
import errno
import os
import uuid
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, BinaryIO

from charset_normalizer import from_bytes

from layerwise.errors import LayerwiseError
from layerwise.units import format_bytes

File = str | os.PathLike[str]
Content = str | Callable[[BinaryIO], object]  # text, or a function that writes bytes

# By preference, since almost any bytes are also UTF-16 without a mark, and almost any UTF-8 is also cp1252.
_ENCODINGS = {"utf_8": 0, "utf_16": 0, "utf_32": 0, "cp1252": 1, "utf_16_le": 2, "utf_16_be": 2}
# charset-normalizer's defaults suit prose. It scores any sample that holds a colour code as 1, in whatever encoding, so
# a log needs a threshold above that, and samples short enough that some hold none.
_SAMPLING: dict[str, Any] = {"threshold": 1.5, "steps": 32, "chunk_size": 16}
_NO_ROOM = {
    errno.ENOSPC: "the disk is full",
    errno.EDQUOT: "the disk is full, as far as your quota goes",
    errno.EFBIG: "the disk is full, or allows no file of this size",
}


def user_path(path: File) -> Path:
    """With `~` as the home folder. Unlike `Path.expanduser`, it takes `~draft` for a name if there is no such user."""
    return Path(os.path.expanduser(path))  # noqa: PTH111


def read_text(path: File, what: str, limit_bytes: int, check: Callable[[bytes], None] | None = None) -> str:
    """The file's text with `\\n` line ends, however an editor saved it. `what` is a noun such as "plan file".

    `check` first gets the bytes, since the text may take four times the file's size.
    """
    try:
        with user_path(path).open("rb") as file:
            data = file.read(limit_bytes + 1)
    except (OSError, ValueError) as error:
        raise LayerwiseError(f"Cannot read the {what} {path}: {reason(error)}.") from None
    if len(data) > limit_bytes:
        raise LayerwiseError(f"The {what} {path} is over the limit of {format_bytes(limit_bytes)}. Check the path.")
    if check:
        check(data)
    found = from_bytes(data, cp_isolation=list(_ENCODINGS), preemptive_behaviour=False, **_SAMPLING)
    if not found:
        raise LayerwiseError(f"The {what} {path} is not text. Unpack it if it is compressed, or save it as UTF-8.")
    text = str(min(found, key=lambda match: _ENCODINGS[match.encoding]))
    del data, found
    for old, new in (("\ufeff", ""), ("\r\r\n", "\n"), ("\r\n", "\n"), ("\r", "\n")):
        text = text.replace(old, new)
    if not text or text.isspace():
        raise LayerwiseError(f"The {what} {path} is empty.")
    return text.rstrip("\x1a")  # DOS tools end a file with Ctrl-Z


def write_text(path: File, text: str) -> None:
    write_files({path: text})


def write_files(contents: Mapping[File, Content]) -> None:
    """Replaces no file until all the new ones are whole on disk. Text is written as UTF-8."""
    drafts: dict[File, tuple[Path, Path]] = {}
    try:
        for path, content in contents.items():
            target = user_path(path)
            if target.exists() and not target.is_file():  # a pipe or a terminal must not be replaced
                _fill(target, content)
                continue
            target = target.resolve()
            if target.exists() and not os.access(target, os.W_OK):
                raise PermissionError(errno.EACCES, "it is read-only")
            target.parent.mkdir(parents=True, exist_ok=True)
            draft = target.with_name(f".{uuid.uuid4().hex}.tmp")
            drafts[path] = draft, target
            _fill(draft, content)
            sync(draft)
            if target.exists():
                draft.chmod(target.stat().st_mode)
        for path in drafts:
            Path.replace(*drafts[path])
    except (OSError, ValueError, RuntimeError) as error:
        raise LayerwiseError(f"Cannot write {path}: {reason(error)}.") from None
    finally:
        for draft, _ in drafts.values():
            with contextlib.suppress(OSError):
                draft.unlink()


def _fill(path: Path, content: Content) -> None:
    with path.open("wb") as file:
        if isinstance(content, str):
            file.write(content.encode())
        else:
            content(file)


def sync(path: Path) -> None:
    """Returns once a file, or a folder's list of names, is on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def keep_inputs(output: File | None, inputs: Iterable[File | None]) -> None:
    """Refuses an output that is one of a command's `inputs`, under any of its names."""
    if output is not None:
        for path in inputs:
            if path is not None and same_file(output, path):
                raise LayerwiseError(f"Writing {output} would overwrite the input {path}. Name another file.")


def same_file(one: File, other: File) -> bool:
    try:
        return user_path(one).samefile(user_path(other))
    except OSError:  # one of them is yet to be written
        return os.path.realpath(user_path(one)) == os.path.realpath(user_path(other))


def reason(error: BaseException) -> str:
    """Why a file could not be read or written. `torch.save` hides the system's error behind one of its own."""
    cause: BaseException | None = error
    while cause is not None and not isinstance(cause, OSError):
        cause = cause.__cause__ or cause.__context__
    if cause is None:
        return str(error)
    return _NO_ROOM.get(cause.errno or 0) or (cause.strerror or str(cause)).lower()


class RepeatedKeyError(ValueError):
    def __init__(self, key: str) -> None:
        super().__init__(f"{key!r} is given twice")
        self.key = key


def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """An `object_pairs_hook` for `json`, which would otherwise keep the last value of a repeated key."""
    data = dict(pairs)
    if len(data) < len(pairs):
        raise RepeatedKeyError(Counter(key for key, _ in pairs).most_common(1)[0][0])
    return data


def cache_folder() -> Path:
    """Where measurements are kept. It may not exist yet; `write_text` makes it."""
    if chosen := os.environ.get("LAYERWISE_CACHE"):
        return user_path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "layerwise"
