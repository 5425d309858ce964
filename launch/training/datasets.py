"""The trainer's data: labelled images, cut into batches that depend on nothing but the seed."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from layerwise.errors import LayerwiseError
from layerwise.files import reason, user_path
from layerwise.launch.models import zoo
from layerwise.launch.training import pixels
from layerwise.launch.training.image_files import ImageArrays, read_arrays
from layerwise.launch.training.image_tree import find_parts, read_tree
from layerwise.launch.training.images import Images, ImageShape, InMemory, OnDisk, Preparation

PADDING = -100  # the label of a sample that only fills a batch; cross-entropy ignores it
IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
_DIGITS_WHITE = 16


@dataclass(frozen=True)
class Data:
    name: str
    train: Images
    test: Images
    class_names: Sequence[str]
    shape: ImageShape  # as stored, or the usual one for photographs
    files: Sequence[str | Path] = ()
    notes: Sequence[str] = ()  # what was found, and what was left out

    @property
    def classes(self) -> int:
        return len(self.class_names)

    def prepared(self, **changes: Any) -> "Data":
        """With those fields of its `Preparation` changed that are not None."""
        new = replace(self.train.preparation, **{name: value for name, value in changes.items() if value is not None})
        return replace(self, train=replace(self.train, preparation=new), test=replace(self.test, preparation=new))

    def digest(self) -> str:
        """Tells this training set from another of its size, wherever it lies."""
        with _reading("the data"):
            return self.train.digest()


def digits() -> Data:
    """scikit-learn's 8×8 digits, which it ships with. Every fifth is held out."""
    bunch = zoo.require("sklearn.datasets", "Training without --data").load_digits()
    images, labels = bunch.images[:, None].astype(np.uint8), bunch.target.astype(np.int64)
    held = np.arange(len(labels)) % 5 == 0
    return _in_memory(
        ImageArrays("digits", (images[~held], labels[~held]), (images[held], labels[held])), _DIGITS_WHITE
    )


def open_data(folder: Path, white: float | None = None) -> Data:
    """`white` is that colour's value in image files of more than 8 bits."""
    with _reading(folder):
        root = user_path(folder)
        if not root.is_dir():
            raise LayerwiseError(f"There is no data folder {folder}. Check the path, and unpack any archive.")
        if not find_parts(root) and (found := read_arrays(root)):
            return _in_memory(found, 255)
        return _image_tree(root, white)


@contextlib.contextmanager
def _reading(what: object) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise LayerwiseError(f"Cannot read {error.filename or what}: {reason(error)}.") from error


def _in_memory(stored: ImageArrays, white: int) -> Data:
    train, test = stored.train, stored.test
    _, channels, height, width = train[0].shape
    sample = torch.from_numpy(train[0][:: len(train[0]) // 4096 + 1]).float()
    std, mean = torch.std_mean(sample, (0, 2, 3), correction=0)
    moments = (tuple((values / white).tolist()) for values in (mean, std.clamp(min=1)))
    photographs = channels == 3  # shifts and mirror images suit them, but not digits
    preparation = Preparation(next(moments), next(moments), photographs, photographs)
    training, testing = (
        InMemory(torch.from_numpy(images), torch.from_numpy(labels), preparation, white)
        for images, labels in (train, test)
    )
    count = int(max(train[1].max(), test[1].max())) + 1
    names = stored.class_names if len(stored.class_names) == count else [str(number) for number in range(count)]
    notes = [f"Training and test images: {stored.files[0].parent}"] if stored.files else []
    return Data(stored.name, training, testing, names, (channels, height, width), stored.files, notes)


def _image_tree(root: Path, white: float | None) -> Data:
    tree, preparation = read_tree(root), Preparation(IMAGENET_MEAN, IMAGENET_STD, True, True)
    numbers = {name: number for number, name in enumerate(tree.classes)}
    train, test = (
        OnDisk([item.path for item in items], torch.tensor([numbers[item.kind] for item in items]), preparation, white)
        for items in (tree.train, tree.test)
    )
    if white is None:
        pixels.check_depth(train.paths)
    return Data("image folders", train, test, tree.classes, (3, 224, 224), [*train.paths, *test.paths], tree.notes)


@dataclass
class Batches(Dataset[Any]):
    """One replica's batches, for the samples of `order` taken `size × replicas` at a time.

    The last are filled up with samples labelled PADDING. So all ranks make equally many calls of one shape, and
    each sample counts exactly once.
    """

    images: Images
    order: Tensor
    shape: ImageShape
    size: int
    replica: int
    replicas: int
    seed: tuple[int, ...] | None = None  # of the augmentation, if any
    done: int = 0  # samples of `order` that a resumed run skips. The fillers stay those of an unbroken one.

    def __len__(self) -> int:
        return -((self.done - len(self.order)) // (self.size * self.replicas))

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor] | LayerwiseError:
        start = self.done + (index * self.replicas + self.replica) * self.size
        places = torch.arange(start, start + self.size)
        indices = self.order[places % len(self.order)]
        labels = self.images.labels[indices].masked_fill(places >= len(self.order), PADDING)
        with torch.random.fork_rng(devices=[]):  # the ranks of one replica must draw alike
            torch.default_generator.manual_seed(mix(*self.seed or (), int(indices[0])))
            try:
                return self.images.read(indices, self.shape, self.seed is not None), labels
            except LayerwiseError as error:
                return error  # raised in a worker, it would come wrapped in a traceback

    def load(self, workers: int, pinned: bool) -> Iterator[tuple[Tensor, Tensor]]:
        workers *= isinstance(self.images, OnDisk)
        for batch in DataLoader(self, None, num_workers=workers, pin_memory=pinned):
            if isinstance(batch, LayerwiseError):
                raise batch
            yield batch[0], batch[1]


def mix(*numbers: int) -> int:
    """One seed from several numbers."""
    return int(np.random.SeedSequence(numbers).generate_state(1)[0])
