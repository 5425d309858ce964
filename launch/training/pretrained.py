"""Starts a classifier from the trained weights that its name points at."""

import contextlib
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from layerwise.errors import LayerwiseError
from layerwise.files import user_path
from layerwise.launch.models import zoo
from layerwise.launch.training.image_tree import some
from layerwise.launch.training.images import ImageShape

_NUMBER = re.compile(r"(label_)?\d+|n\d{8}")  # names that only number the classes, ImageNet's among them


@dataclass(frozen=True)
class Trained:
    """What is known of the weights, beside themselves."""

    classes: Sequence[str]
    shape: ImageShape | None
    mean: tuple[float, ...] | None
    std: tuple[float, ...] | None


def names_weights(model: str | None) -> bool:
    """Whether it is a timm name with a tag, a repository on the hub, or a folder with more than a config."""
    library, _, name = (model or "").partition(":")
    if library == "hf" and (folder := user_path(name)).is_dir():
        return any(any(folder.glob(pattern)) for pattern in (*zoo.HF_WEIGHTS, "*.h5", "*.msgpack", "*.onnx"))
    return library == "hf" or (library == "timm" and "." in name)


def load_into(module: nn.Module, model: str, classes: Sequence[str]) -> tuple[Trained, str]:
    """Copies the weights into `module`, which `zoo.build` made for `classes`. Also returns a note on the head."""
    library, _, name = model.partition(":")
    try:
        with torch.random.fork_rng(devices=[]):
            weights, trained = _timm(name) if library == "timm" else _hugging_face(name)
    except LayerwiseError:
        raise
    except Exception as error:  # the hub's client and each file format have their own kinds
        raise LayerwiseError(
            f"Cannot load the trained weights of {model} ({zoo.summary(error)}). Add --fresh for random ones."
        ) from error
    own = module.state_dict()
    with torch.random.fork_rng(devices=[]):
        wider = zoo.build(model, len(classes) + 1).state_dict()
    head = {key for key in own if own[key].shape != wider[key].shape}
    if lacking := sorted(own.keys() - head - weights.keys()):
        raise LayerwiseError(f"The weights of {model} lack {some(lacking, 3)}. Add --fresh for random ones.")
    kept = {key: weights[key] for key in own.keys() - head}
    rows = _rows(trained.classes, classes) if head <= weights.keys() else None
    if rows is not None:
        kept |= {key: weights[key][rows] for key in head}
    module.load_state_dict(own | kept)
    return trained, "with a new head" if rows is None else "head included"


def _rows(theirs: Sequence[str], ours: Sequence[str]) -> list[int] | None:
    """For each of our classes, its row of the trained head. None if the classes differ."""
    if len(theirs) != len(ours):
        return None
    old, new = ([re.sub(r"[\s_-]+", "_", name.casefold()) for name in names] for names in (theirs, ours))
    rows = {name: row for row, name in enumerate(old)}
    if len(rows) == len(old) and rows.keys() == set(new):
        return [rows[name] for name in new]
    unnamed = any(all(map(_NUMBER.fullmatch, names)) for names in (old, new))
    return list(range(len(ours))) if unnamed or old == new else None


def _timm(name: str) -> tuple[Mapping[str, Tensor], Trained]:
    model = zoo.require("timm", f"timm:{name}").create_model(name, pretrained=True)
    config = model.pretrained_cfg
    classes = config.get("label_names") or [str(number) for number in range(model.num_classes)]
    return model.state_dict(), Trained(classes, config["input_size"], config["mean"], config["std"])


def _hugging_face(name: str) -> tuple[Mapping[str, Tensor], Trained]:
    transformers, config, place = zoo.require("transformers", f"hf:{name}"), zoo.hf_config(name), str(user_path(name))
    if getattr(config, "quantization_config", None):
        raise LayerwiseError(f"The weights of hf:{name} are quantised, so they cannot be trained. Name the originals.")
    with _quiet(transformers.logging):
        model, report = zoo.hf_class(name, classifier=True).from_pretrained(
            place,
            config=config,
            dtype=torch.get_default_dtype(),
            output_loading_info=True,
            trust_remote_code=False,
        )
    weights = {key: value for key, value in model.state_dict().items() if key not in report["missing_keys"]}
    try:
        processor = transformers.ImageProcessingMixin.get_image_processor_dict(place)[0]
    except OSError:
        if (user_path(name) / "preprocessor_config.json").exists():
            raise
        processor = {}  # the model came without one
    if of_timm := getattr(config, "pretrained_cfg", None):  # a timm repository has it in its config
        processor = {"image_mean": of_timm["mean"], "image_std": of_timm["std"], "size": of_timm["input_size"][1:]}
    channels = getattr(config, "num_channels", 3)
    mean, std = (_per_channel(processor.get(key), channels) for key in ("image_mean", "image_std"))
    if processor.get("do_normalize") is False:
        mean, std = (0.0,) * channels, (1.0,) * channels
    cropped = processor.get("do_center_crop", True) and processor.get("crop_size")
    size = cropped or processor.get("size") or getattr(config, "image_size", None)
    classes = [str(config.id2label[number]) for number in sorted(config.id2label)]
    return weights, Trained(classes, (channels, *_sides(size)) if size else None, mean, std)


def _per_channel(value: Any, channels: int) -> tuple[float, ...] | None:
    return (value,) * channels if isinstance(value, int | float) else tuple(value) if value else None


def _sides(size: Any) -> tuple[int, int]:
    if isinstance(size, Mapping):
        size = (size["height"], size["width"]) if "height" in size else min(filter(None, size.values()))
    return (size, size) if isinstance(size, int) else (size[0], size[1])


@contextlib.contextmanager
def _quiet(logging: Any) -> Iterator[None]:
    """Without transformers' own report on the keys, which `load_into` makes good or refuses."""
    with contextlib.ExitStack() as stack:
        stack.callback(logging.set_verbosity, logging.get_verbosity())
        if logging.is_progress_bar_enabled():
            stack.callback(logging.enable_progress_bar)
        logging.set_verbosity_error()
        logging.disable_progress_bar()
        yield
