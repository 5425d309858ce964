"""Labelled images, in memory or on disk, and how they become a model's input."""

import hashlib
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from layerwise.launch.models import zoo
from layerwise.launch.training.pixels import read_image

ImageShape = tuple[int, int, int]  # channels, height, width

_SHIFT_PIXELS = 4
_TEST_MARGIN = 256 / 224  # a test image is resized to this much of the input, and its centre is taken
_HASHED_FILES, _HASHED_BYTES = 2048, 2**18


@dataclass(frozen=True)
class Preparation:
    mean: tuple[float, ...]  # of each channel, with white as 1
    std: tuple[float, ...]
    crop: bool
    mirror: bool

    def normalised(self, images: Tensor, channels: int) -> Tensor:
        mean, std = (images.new_tensor(values).view(-1, 1, 1) for values in (self.mean, self.std))
        images = (images - mean) / std
        return images if images.shape[1] == channels else images.mean(1, keepdim=True).repeat(1, channels, 1, 1)


@dataclass(frozen=True)
class InMemory:
    pixels: Tensor
    labels: Tensor
    preparation: Preparation
    white: int = 255

    def read(self, indices: Tensor, shape: ImageShape, augment: bool) -> Tensor:
        """Normalised images. Augmentation draws from torch's generator."""
        images = self.preparation.normalised(self.pixels[indices].float() / self.white, shape[0])
        count, _, height, width = images.shape
        if augment and self.preparation.crop:
            padded = functional.pad(images, (_SHIFT_PIXELS,) * 4)
            corners = torch.randint(2 * _SHIFT_PIXELS + 1, (count, 2)).tolist()
            images = torch.stack([padded[i, :, y : y + height, x : x + width] for i, (y, x) in enumerate(corners)])
        if augment and self.preparation.mirror:
            images = torch.where(torch.rand(count, 1, 1, 1) < 0.5, images.flip(3), images)
        if (height, width) != shape[1:]:
            images = functional.interpolate(images, shape[1:], mode="bilinear", antialias=True)
        return images

    def test_steps(self, shape: ImageShape) -> dict[str, Any]:
        """What `read` does without augmentation, before it normalises."""
        mode = "RGB" if self.pixels.shape[1] == 3 else "L"
        return {"mode": mode, "resize": shape[1:], "center_crop": None, "divide_by": self.white}

    def digest(self) -> str:
        digest = hashlib.sha256(self.labels.numpy().tobytes())
        digest.update(self.pixels.contiguous().numpy().data)
        return digest.hexdigest()[:16]


@dataclass(frozen=True)
class OnDisk:
    paths: Sequence[str]
    labels: Tensor
    preparation: Preparation
    white: float | None = None  # in images of more than 8 bits

    def read(self, indices: Tensor, shape: ImageShape, augment: bool) -> Tensor:
        steps, test = zoo.require("torchvision.transforms", "Reading image files"), self.test_steps(shape)
        if augment and self.preparation.crop:
            chosen = [steps.RandomResizedCrop(shape[1:])]
        else:
            chosen = [steps.Resize(test["resize"]), steps.CenterCrop(shape[1:])]
        if augment and self.preparation.mirror:
            chosen.append(steps.RandomHorizontalFlip())
        prepare = steps.Compose([*chosen, steps.ToTensor()])
        images = [prepare(read_image(self.paths[index], self.white)) for index in indices.tolist()]
        return self.preparation.normalised(torch.stack(images), shape[0])

    def test_steps(self, shape: ImageShape) -> dict[str, Any]:
        size, crop = shape[1:], self.preparation.crop
        steps = {"resize": round(max(size) * _TEST_MARGIN) if crop else size, "center_crop": size if crop else None}
        return {"mode": "RGB", **({"white": self.white} if self.white else {}), **steps, "divide_by": 255}

    def digest(self) -> str:
        """Of the labels, every file's size, and a sample of the contents: to read them all would take an epoch."""
        digest = hashlib.sha256(self.labels.numpy().tobytes())
        digest.update(repr([os.path.getsize(path) for path in self.paths]).encode())  # noqa: PTH202
        for path in self.paths[:: -(-len(self.paths) // _HASHED_FILES)]:
            with Path(path).open("rb") as file:
                digest.update(file.read(_HASHED_BYTES))
        return digest.hexdigest()[:16]


Images = InMemory | OnDisk
