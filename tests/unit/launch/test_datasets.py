"""The trainer's data: each format, damaged folders, and how batches are dealt."""

import pickle

import numpy as np
import pytest
import torch
from commands import idx, layerwise, refusal, write_mnist
from PIL import Image

from layerwise import LayerwiseError
from layerwise.launch.training.datasets import PADDING, Batches, open_data
from layerwise.launch.training.images import InMemory, Preparation

PIXELS = np.random.default_rng(0).integers(256, size=(6, 3072), dtype=np.uint8)


def write_cifar(folder, classes, binary):
    folder.mkdir(parents=True)
    labels = [0, 1, 2, 3, 4, classes - 1]
    names = [*(f"data_batch_{n}" for n in range(1, 6)), "test_batch"] if classes == 10 else ["train", "test"]
    for name in names:
        if binary:
            columns = [labels] if classes == 10 else [[7] * 6, labels]
            np.column_stack([*columns, PIXELS]).astype(np.uint8).tofile(folder / f"{name}.bin")
        else:
            key = "labels" if classes == 10 else "fine_labels"
            (folder / name).write_bytes(pickle.dumps({"data": PIXELS, key: labels}, 2))
    return folder


def write_tree(folder, parts=("train", "val"), count=6):
    for part in parts:
        for name, colour in (("red", (250, 0, 0)), ("teal", (0, 200, 200))):
            (folder / part / name).mkdir(parents=True)
            for number in range(count):
                Image.new("RGB", (20 + number, 12), colour).save(folder / part / name / f"{number}.PNG")
            (folder / part / name / "._0.PNG").write_text("a file system's own")
    return folder


@pytest.mark.parametrize("binary", [False, True])
@pytest.mark.parametrize("classes", [10, 100])
def test_cifar(tmp_path, classes, binary):
    write_cifar(tmp_path / "unpacked", classes, binary)
    data = open_data(tmp_path)
    assert (data.name, data.classes, data.shape) == (f"CIFAR-{classes}", classes, (3, 32, 32))
    assert len(data.train.labels) == (30 if classes == 10 else 6)
    assert data.test.labels.tolist() == [0, 1, 2, 3, 4, classes - 1]
    assert np.array_equal(data.test.pixels.flatten(1), PIXELS)


def test_cifar_has_its_class_names(tmp_path):
    names = [f"thing{number}" for number in range(10)]
    (write_cifar(tmp_path / "a", 10, False) / "batches.meta").write_bytes(pickle.dumps({"label_names": names}, 2))
    (write_cifar(tmp_path / "b", 10, True) / "batches.meta.txt").write_text("\n".join(names) + "\n\n")
    assert open_data(tmp_path / "a").class_names == open_data(tmp_path / "b").class_names == names


def test_mnist_as_torchvision_stores_it(tmp_path):
    write_mnist(tmp_path / "MNIST" / "raw")
    (tmp_path / "MNIST/raw/._t10k-labels-idx1-ubyte").write_text("a file system's own")
    data = open_data(tmp_path)
    assert (len(data.train.labels), len(data.test.labels), data.classes) == (50, 23, 4)
    images = data.test.read(torch.arange(23), (3, 8, 8), augment=False)
    assert images.shape == (23, 3, 8, 8) and images.sum((1, 3)).argmax(1).equal(data.test.labels)


def test_a_tree_without_a_test_folder_holds_some_out(tmp_path):
    data = open_data(write_tree(tmp_path, [""], count=10))
    assert len(data.test.paths) == 2 and len({*data.train.paths, *data.test.paths}) == 20


def test_training_on_a_tree_and_on_a_damaged_image(tmp_path):
    words = ("train", "--data", write_tree(tmp_path), "--input", "5x3x8x8", "--cluster", "cpu:1", "--epochs", 2)
    assert "Test accuracy: 100.00% on 12 images" in layerwise(*words, "--workers", 0).out
    (tmp_path / "train/red/3.PNG").write_text("cut")
    assert "train/red/3.PNG is damaged" in refusal(*words, "--workers", 1)


class Code:
    def __reduce__(self):
        return print, ("ran",)


def cut(path):
    path.write_bytes(path.read_bytes()[:-9])


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda d: None, "no data folder"),
        (lambda d: d.mkdir(), "Found no data set"),
        (lambda d: cut(write_mnist(d) / "train-images-idx3-ubyte.gz"), "train-images-idx3-ubyte.gz is damaged"),
        (lambda d: cut(write_mnist(d) / "t10k-labels-idx1-ubyte"), "14 values where its header says 23"),
        (lambda d: (write_mnist(d) / "t10k-labels-idx1-ubyte").unlink(), "not the test labels"),
        (lambda d: (write_mnist(d) / "t10k-labels-idx1-ubyte").write_text("<html>"), "does not start as an IDX"),
        (lambda d: (write_mnist(d) / "t10k-labels-idx1-ubyte").write_bytes(idx(np.ones(3))), "3 labels for 23"),
        (lambda d: (write_mnist(d / "a"), write_mnist(d / "b")), "Name one of them"),
        (lambda d: (write_cifar(d, 10, False) / "data_batch_3").unlink(), "lacks data_batch_3"),
        (lambda d: cut(write_cifar(d, 10, False) / "test_batch"), "test_batch is damaged"),
        (lambda d: cut(write_cifar(d, 100, True) / "train.bin"), "train.bin is damaged"),
        (lambda d: (write_cifar(d, 10, True) / "test_batch.bin").write_bytes(b"\xff" * 3073), "labels outside"),
        (lambda d: (write_cifar(d, 100, False) / "test").write_bytes(pickle.dumps(Code())), "would run builtins.print"),
        (lambda d: (write_tree(d) / "val/red").rename(d / "val/pink"), "The class pink"),
        (lambda d: (write_tree(d, ["train"]) / "val").mkdir(), "no images in class folders"),
    ],
)
def test_bad_folders_are_refused(tmp_path, make, message):
    make(tmp_path / "data")
    with pytest.raises(LayerwiseError, match=message):
        open_data(tmp_path / "data")


@pytest.mark.parametrize(("count", "size", "replicas"), [(10, 2, 3), (12, 2, 3), (1, 4, 2), (13, 4, 1)])
def test_each_sample_is_dealt_once_in_full_batches(count, size, replicas):
    images = InMemory(torch.rand(count, 3, 8, 8), torch.arange(count), Preparation((0,), (1,), True, True))

    def deal(replica):
        return list(Batches(images, torch.arange(count), (3, 8, 8), size, replica, replicas, (1, 2)).load(0, False))

    dealt = [deal(replica) for replica in range(replicas)]
    assert len({len(batches) for batches in dealt}) == 1
    assert {tuple(x.shape) for batches in dealt for x, _ in batches} == {(size, 3, 8, 8)}
    labels = torch.cat([y for batches in dealt for _, y in batches])
    assert sorted(labels[labels != PADDING].tolist()) == list(range(count))
    assert dealt[0][0][0].equal(deal(0)[0][0])  # the ranks of one replica augment alike
