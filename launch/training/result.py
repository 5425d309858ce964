"""What `train -o` writes: the weights, and beside them what it takes to use them."""

import json
import os
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch

from layerwise.errors import LayerwiseError
from layerwise.files import Content, File, keep_inputs, same_file, user_path, write_files
from layerwise.launch.training.datasets import Data
from layerwise.launch.training.images import ImageShape
from layerwise.runtime.checkpoint.folder import MANIFEST


def _targets(output: Path) -> list[Path]:
    """The weights and their description, which cannot lie beside a pipe or a device."""
    is_stream = user_path(output).exists() and not user_path(output).is_file()
    return [output] if is_stream else [output, Path(f"{output}.json")]


def check_output(output: Path, inputs: Sequence[File | None], checkpoint: Path | None) -> None:
    """Refuses now what would fail, or do harm, after the training."""
    for target in _targets(output):
        path = Path(os.path.realpath(user_path(target)))
        if path.is_dir() or not path.parent.is_dir():
            raise LayerwiseError(f"Cannot write {target}. Name a file in a folder that exists.")
        needed = [path, path.parent] if path.is_file() else [path] if path.exists() else [path.parent]
        if barred := [each for each in needed if not os.access(each, os.W_OK)]:
            raise LayerwiseError(f"Cannot write {target}: {barred[0]} is read-only. Name another file.")
        if path.exists():
            keep_inputs(target, inputs)
        if checkpoint:
            keep_inputs(target, [checkpoint, checkpoint / MANIFEST])
            if path.parent.name.startswith("data-") and same_file(path.parent.parent, checkpoint):
                raise LayerwiseError(f"{target} is among the checkpoint's own files. Name another file.")


def write(output: Path, state: Mapping[str, Any], model: str | None, data: Data, shape: ImageShape) -> list[Path]:
    """Returns the files that it wrote."""
    preparation = data.test.preparation
    description = {
        "model": model,
        "classes": list(data.class_names),
        "input_shape": shape,
        "preprocessing": data.test.test_steps(shape) | {"mean": preparation.mean, "std": preparation.std},
        "augmentation": {"crop": preparation.crop, "mirror": preparation.mirror},
    }
    # A name that is not UTF-8 holds surrogates, which become JSON's own escapes.
    text = json.dumps(description, indent=1, ensure_ascii=False).encode(errors="backslashreplace").decode()
    contents: list[Content] = [partial(torch.save, state), text + "\n"]
    targets = _targets(output)
    write_files(dict(zip(targets, contents, strict=False)))
    return targets
