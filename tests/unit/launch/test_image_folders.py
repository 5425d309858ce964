"""An image folder as people have it reads as its clean twin does, or gets a message that names the cause."""

import shutil
import unicodedata
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from layerwise import LayerwiseError
from layerwise.launch.training.datasets import open_data

CLASSES = ["ant", "café", "dog"]


def png(pixels, path, **options):
    Image.fromarray(pixels).save(path, **options)


def tree(root, parts=("train", "val"), write=png, classes=CLASSES):
    draw = np.random.default_rng(0)
    for part in parts:
        for name in classes:
            (home := Path(root, part, name)).mkdir(parents=True)
            for number in range(2):
                pixels = draw.integers(256, size=(6, 8), dtype=np.uint8)
                pixels[0] = 255
                write(pixels, home / f"{number}.png")
    return Path(root)


def contents(root, white=None):
    data = open_data(Path(root), white).prepared(crop=False)
    parts = [(p.read(torch.arange(len(p.labels)), (3, 6, 8), False), p.labels) for p in (data.train, data.test)]
    return data.class_names, [[tensor.tolist() for tensor in part] for part in parts]


@pytest.fixture(autouse=True)
def clean(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return contents(tree("clean"))


@pytest.mark.parametrize(
    "parts",
    [
        "Train Test", "train Val", "TRAINING Testing", "training_set test_set", "TrainImages ValImages", "train dev",
        "festival_train festival_test", "train2017 val2017", "seg_train/seg_train seg_test/seg_test",
        "unpacked/train unpacked/valid", "train val test",
    ],
)  # fmt: skip
def test_the_parts_under_other_names(clean, parts):
    assert contents(tree("data", parts.split())) == clean


def turned(pixels, path):
    exif = Image.Exif()
    exif[274] = 6
    png(np.rot90(pixels), path, exif=exif)


def with_alpha(pixels, path):
    png(np.dstack([np.where(pixels == 255, 9, pixels), np.where(pixels == 255, 0, 255)]).astype(np.uint8), path)


def in_16_bits(end):
    return lambda pixels, path: png(pixels.astype(np.uint16) * 257, path.with_suffix(end))


def floats(scale):
    return lambda pixels, path: png(pixels.astype(np.float32) * scale, path.with_suffix(".tiff"))


def in_12_bits(pixels, path):
    png(pixels.astype(np.uint16) * 16, path)


@pytest.mark.parametrize(
    "write",
    [
        turned,
        with_alpha,
        *map(in_16_bits, (".png", ".tif", ".pgm")),
        floats(1 / 255),
        lambda pixels, path: png(pixels, path.with_suffix(".GIF")),
        lambda pixels, path: png(pixels, path.with_suffix(".jfif"), format="PNG"),
        lambda pixels, path: png(pixels, path.with_suffix(".webp"), lossless=True),
        lambda pixels, path: Image.fromarray(pixels).convert("CMYK").save(path.with_suffix(".tif")),
    ],
)
def test_images_as_programs_save_them(clean, write):
    assert contents(tree("data", write=write)) == clean


@pytest.mark.parametrize(
    ("write", "white", "message"),
    [
        (floats(1), 255, "to 255, outside the usual 0 to 1.* --white 255"),
        (in_12_bits, 4080, "only 4080.* --white 4095"),
    ],
)
def test_an_unusual_range_needs_its_white(clean, write, white, message):
    with pytest.raises(LayerwiseError, match=message):
        contents(tree("data", write=write))
    assert contents("data", white) == clean


def link_away(data):
    (data / "train/dog").rename("elsewhere")
    (data / "train/dog").mkdir()
    for name in ("batch", "latest"):
        (data / "train/dog" / name).symlink_to(Path("elsewhere").resolve())
    (data / "train/ant/loop").symlink_to(".")


def litter(data):
    for place in ("train/ant/@eaDir/0.png", "train/@eaDir", "__MACOSX/train", "val/.ipynb_checkpoints", "val/#recycle"):
        shutil.copytree("clean/val/dog", data / place)


@pytest.mark.parametrize(
    "change",
    [
        link_away,
        litter,
        lambda data: (data / "val/café").rename(data / "val" / unicodedata.normalize("NFD", "café")),
        lambda data: (data / "val/ant").rename(data / "val/Ant "),
    ],
)
def test_folders_as_systems_leave_them(clean, change):
    change(tree("data"))
    assert contents("data") == clean


def test_a_class_may_be_called_train():
    classes = ["bus", "freight_train", "test_tube", "train"]
    assert open_data(tree("data", [""], classes=classes)).class_names == classes


def test_what_is_left_out_is_counted():
    litter(data := tree("data", ("train", "val", "test")))
    for name in ("train/ant/a.HEIC", "train/ant/b.heic", "val/labels.csv", "train/stray.png"):
        (data / name).touch()
    assert open_data(data).notes == [
        "Training images: data/train",
        "Test images: data/val",
        "Skipped: 3 files of other kinds (2 .heic, 1 .csv); 1 image outside any class folder; 4 hidden or system items",
        "Folders not used: data/test",
    ]


def only_heic(data):
    (data / "train/eel").mkdir()
    (data / "train/eel/0.heic").touch()


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda d: (tree(d) / "train/bird").symlink_to("absent"), "train/bird is a link to absent"),
        (lambda d: (tree(d, ["train"]) / "val").symlink_to("absent"), "val is a link to absent"),
        (lambda d: (tree(d) / "train/ant/9.png").symlink_to("absent"), "9.png is a link"),
        (lambda d: (tree(d) / "train/ant/up").symlink_to(".."), "lead to the same images"),
        (lambda d: (tree(d) / "train/bird").mkdir(), "train/bird has no image .* holds nothing"),
        (lambda d: only_heic(tree(d)), "holds only 1 .heic"),
        (lambda d: tree(d, ["train", "Train"]), "look like the training folder"),
        (lambda d: tree(d, ["train", "val", "Val"]), "look like the test folder"),
        (lambda d: tree(d, ["entrenamiento", "prueba"]), "unclear which are the classes"),
        (lambda d: tree(d, ["cat", "dog"], classes=["train", "test"]), "unclear which are the classes"),
        (lambda d: tree(d, [""], classes=["Train", "Test"]), "Train has no images in class folders"),
        (lambda d: tree(d, ["PetImages"]), "one class only, PetImages"),
        (lambda d: tree(d, write=floats(np.nan)), "NaN"),
        (lambda d: tree(d, write=lambda p, path: png(np.dstack([p | 255, p]), path)), "only white and transparent"),
    ],
)
def test_what_is_ambiguous_or_missing_is_named(make, message):
    make("data")
    with pytest.raises(LayerwiseError, match=message):
        contents("data")


def test_an_image_over_the_limit_is_not_decoded(monkeypatch):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 20)
    with pytest.raises(LayerwiseError, match="over the limit of 40 pixels"):
        contents("clean")
