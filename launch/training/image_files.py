"""Finds and reads CIFAR and MNIST-format files. Reading them runs no code."""

import gzip
import math
import pickle
import re
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt

from layerwise.errors import LayerwiseError
from layerwise.launch.models import zoo

Arrays = tuple[npt.NDArray[np.uint8], npt.NDArray[np.int64]]  # images as N×C×H×W, and labels

_CIFAR_SHAPE = (3, 32, 32)
_CIFAR_10 = [f"data_batch_{number}" for number in range(1, 6)]
# Training files, the test file, and the number of classes.
_CIFAR_LAYOUTS = (
    (_CIFAR_10, "test_batch", 10),
    ([f"{name}.bin" for name in _CIFAR_10], "test_batch.bin", 10),
    (["train"], "test", 100),
    (["train.bin"], "test.bin", 100),
)
_CIFAR_NAMES = ("batches.meta", "meta", "batches.meta.txt", "fine_label_names.txt")
_IDX = re.compile(r"(.*?)(train|t10k|test)-(images|labels)[-.]idx\d-ubyte(\.gz)?")
_ARRAY_NAMES = {"_reconstruct", "_frombuffer", "ndarray", "dtype", "scalar"}
# What Synology, QNAP, macOS, Windows, Linux and Python leave in a folder, beside hidden files.
_CLUTTER = {
    "@eadir", "#recycle", "#snapshot", "@tmp", "@recycle", "@recently-snapshot", "@__thumb", "@transcode", "__macosx",
    "icon\r", "$recycle.bin", "system volume information", "thumbs.db", "desktop.ini", "lost+found", "__pycache__",
}  # fmt: skip


class ImageArrays(NamedTuple):
    name: str  # the format's
    train: Arrays
    test: Arrays
    class_names: Sequence[str] = ()
    files: Sequence[Path] = ()


def is_clutter(name: str) -> bool:
    """Whether a file or folder is a system's own."""
    return name.startswith(".") or name.lower() in _CLUTTER


def damaged(path: Path, cause: str) -> LayerwiseError:
    return LayerwiseError(f"The data file {path} is damaged: {cause}. Fetch it again.")


def read_arrays(root: Path) -> ImageArrays | None:
    """The files may lie up to two folders down."""
    for depth in ("", "*/", "*/*/"):
        folders = sorted(filter(Path.is_dir, root.glob(depth))) if depth else [root]
        folders = [folder for folder in folders if not any(map(is_clutter, folder.relative_to(root).parts))]
        found = [(folder, data) for folder in folders for data in _read_folder(folder)]
        if len(found) > 1:
            raise LayerwiseError(f"There is a data set in both {found[0][0]} and {found[1][0]}. Name one of them.")
        if found:
            return found[0][1]
    return None


def _read_folder(folder: Path) -> Iterator[ImageArrays]:
    names = sorted(path.name for path in folder.iterdir() if not is_clutter(path.name) and path.is_file())
    for training, test, classes in _CIFAR_LAYOUTS:
        if {*training, test} & set(names):
            if missing := [name for name in (*training, test) if name not in names]:
                raise LayerwiseError(f"{folder} looks like CIFAR-{classes} but lacks {missing[0]}. Unpack it again.")
            images, labels = zip(*(_read_cifar(folder / name, classes) for name in training), strict=True)
            train = np.concatenate(images), np.concatenate(labels)
            paths = [folder / name for name in (*training, test, *_CIFAR_NAMES)]
            yield ImageArrays(
                f"CIFAR-{classes}", train, _read_cifar(folder / test, classes), _cifar_names(folder), paths
            )
            return
    if matches := [match for name in names if (match := _IDX.fullmatch(name))]:
        if len(prefixes := sorted({match[1] for match in matches})) > 1:
            raise LayerwiseError(f"{folder} holds both {prefixes[0]}* and {prefixes[1]}*. Give each its own folder.")
        files = {("train" if match[2] == "train" else "test", match[3]): folder / match[0] for match in matches}
        train, test_set = (_read_idx_pair(folder, files, part) for part in ("train", "test"))
        if train[0].shape[1:] != test_set[0].shape[1:]:
            raise damaged(files["test", "images"], "its images differ in size from the training images")
        yield ImageArrays("MNIST-format", train, test_set, (), list(files.values()))


def _read_idx_pair(folder: Path, files: dict[tuple[str, str], Path], part: str) -> Arrays:
    for kind in ("images", "labels"):
        if (part, kind) not in files:
            raise LayerwiseError(f"{folder} holds MNIST-format files, but not the {part} {kind}. Fetch all four.")
    images, labels = _read_idx(files[part, "images"], 3), _read_idx(files[part, "labels"], 1)
    if len(images) != len(labels):
        raise damaged(files[part, "labels"], f"it has {len(labels)} labels for {len(images)} images")
    return images[:, None], labels.astype(np.int64)


def _read_idx(path: Path, dims: int) -> npt.NDArray[np.uint8]:
    """Two zero bytes, the type (8 is bytes), the number of dims, their big-endian sizes, and the values."""
    data, start = path.read_bytes(), 4 + 4 * dims
    try:
        data = gzip.decompress(data) if data.startswith(b"\x1f\x8b") else data
    except (OSError, EOFError, zlib.error) as error:
        raise damaged(path, zoo.summary(error)) from error
    if data[:4] != bytes([0, 0, 8, dims]) or len(data) < start:
        raise damaged(path, f"it does not start as an IDX file of {dims}-D bytes")
    shape = np.frombuffer(data, ">u4", dims, 4).tolist()
    if not 0 < math.prod(shape) == len(data) - start:
        raise damaged(path, f"it holds {len(data) - start} values where its header says {math.prod(shape)}")
    return np.frombuffer(data, np.uint8, offset=start).reshape(shape).copy()


class _ArraysOnly(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        module = module.replace("numpy.core", "numpy._core") if hasattr(np, "_core") else module
        array = name in _ARRAY_NAMES and re.fullmatch(r"numpy(\._?core\.(multiarray|numeric))?", module)
        if not array and (module, name) != ("_codecs", "encode"):
            raise pickle.UnpicklingError(f"it would run {module}.{name}")
        return super().find_class(module, name)


def _unpickle(path: Path) -> dict[str, Any]:
    with path.open("rb") as file:
        return {_text(key): value for key, value in _ArraysOnly(file, encoding="latin1").load().items()}


def _text(word: str | bytes) -> str:
    return word.decode() if isinstance(word, bytes) else str(word)


def _cifar_names(folder: Path) -> list[str]:
    if not (path := next((folder / name for name in _CIFAR_NAMES if (folder / name).is_file()), None)):
        return []
    try:
        if path.suffix == ".txt":
            return path.read_text("utf-8-sig").split()
        entries = _unpickle(path)
        return [_text(name) for name in entries.get("label_names") or entries["fine_label_names"]]
    except Exception as error:  # a cut pickle can raise anything
        raise damaged(path, zoo.summary(error)) from error


def _read_cifar(path: Path, classes: int) -> Arrays:
    try:
        if path.suffix == ".bin":
            label_bytes = 1 if classes == 10 else 2  # CIFAR-100's coarse label comes first
            rows = np.fromfile(path, np.uint8).reshape(-1, label_bytes + math.prod(_CIFAR_SHAPE))
            pixels, labels = rows[:, label_bytes:], rows[:, label_bytes - 1].astype(np.int64)
        else:
            entries = _unpickle(path)
            pixels = np.asarray(entries["data"], np.uint8)
            labels = np.asarray(entries["labels" if classes == 10 else "fine_labels"], np.int64)
        images = pixels.reshape(len(labels), *_CIFAR_SHAPE)
    except OSError:
        raise
    except Exception as error:  # a cut pickle can raise anything
        raise damaged(path, zoo.summary(error)) from error
    if labels.ndim != 1 or not len(labels) or labels.min() < 0 or labels.max() >= classes:
        raise damaged(path, f"it is empty, or has labels outside 0 to {classes - 1}")
    return images, labels
