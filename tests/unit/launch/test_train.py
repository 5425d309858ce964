"""`layerwise train` on one rank: where it starts, what it resumes, and what it writes."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
import transformers
from commands import layerwise, refusal, write_mnist, write_models
from full_disk import room_for
from PIL import Image
from torchvision import transforms

from layerwise.launch.models import zoo
from layerwise.launch.training import pretrained, trainer
from layerwise.launch.training.datasets import open_data

QUICK = ("--epochs", 1, "--workers", 0, "--cluster", "cpu:1", "-o", "~/w.pt")
TINY = {"embedding_size": 2, "hidden_sizes": [4], "depths": [1]}


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))


def photos(root="data", classes=("cat", "dog"), seed=0):
    draw = np.random.default_rng(seed)
    for name in classes:
        Path(root, name).mkdir(parents=True)
        for number in range(3):
            Image.fromarray(draw.integers(256, size=(9, 12, 3), dtype=np.uint8)).save(f"{root}/{name}/{number}.bmp")
    return Path(root)


def saved_resnet(classes):
    config = transformers.ResNetConfig(**TINY, id2label=dict(enumerate(classes)))
    model = transformers.ResNetForImageClassification(config).half()
    model.save_pretrained("net")
    return model.float().state_dict()


def test_a_folders_weights_size_and_normalisation_are_the_start():
    theirs = saved_resnet(["cat", "dog"])
    processor = {"image_mean": [0.1, 0.2, 0.3], "image_std": 0.5, "size": {"shortest_edge": 12}}
    Path("net/preprocessor_config.json").write_text(json.dumps(processor))
    words = ("train", "hf:~/net", "--data", photos(), "--lr", 1e-30, "--batch", 5, *QUICK, "--checkpoint", "~/run")
    assert "those of hf:~/net, head included" in layerwise(*words).out
    key, written = "classifier.1.weight", json.loads(Path("w.pt.json").read_text())
    torch.testing.assert_close(torch.load("w.pt")[key], theirs[key])
    steps = written["preprocessing"]
    assert (written["input_shape"], steps["mean"], steps["std"]) == ([3, 12, 12], [0.1, 0.2, 0.3], [0.5] * 3)
    assert "first weights: trained there" in refusal(*words, "--fresh")
    assert "would overwrite the input" in refusal(*words, "-o", "net/model.safetensors")
    assert "Weights: random" in layerwise(*words[:-2], "--fresh", "--input", "5x3x8x8").out
    assert not torch.allclose(torch.load("w.pt")[key], theirs[key])


@pytest.mark.parametrize(
    ("classes", "rows"),
    [
        (["Dog", "sea lion"], [1, 0]),
        (["LABEL_0", "LABEL_1"], [0, 1]),
        (["bus", "van"], None),
        (["dog", "sea_lion", "yak"], None),
    ],
)
def test_the_head_is_kept_only_for_the_same_classes(classes, rows):
    theirs, module = saved_resnet(classes), zoo.build("hf:net", 2)
    fresh = module.classifier[1].weight.clone()
    _, note = pretrained.load_into(module, "hf:net", ["sea_lion", "dog"])
    assert ("new head" in note) == (rows is None)
    assert module.classifier[1].weight.equal(fresh if rows is None else theirs["classifier.1.weight"][rows])
    assert all(value.equal(theirs[key]) for key, value in module.state_dict().items() if "classifier" not in key)


def test_a_backbone_gets_a_head():
    sizes = {"hidden_size": 4, "intermediate_size": 4, "num_attention_heads": 1, "num_hidden_layers": 1}
    backbone = transformers.ViTModel(transformers.ViTConfig(**sizes, image_size=8, patch_size=4))
    backbone.save_pretrained("net")
    trained, note = pretrained.load_into(module := zoo.build("hf:net", 2), "hf:net", ["cat", "dog"])
    assert (trained.shape, note) == ((3, 8, 8), "with a new head")
    theirs = backbone.state_dict()
    assert all(value.equal(theirs[key]) for key, value in module.vit.state_dict().items())


def test_a_timm_tag_names_weights(monkeypatch):
    theirs = timm.create_model("test_resnet").state_dict()
    monkeypatch.setattr("timm.models._builder.load_state_dict_from_hf", lambda *args, **kwargs: dict(theirs))
    name = "timm:test_resnet.r160_in1k"
    trained, note = pretrained.load_into(module := zoo.build(name, 2), name, ["cat", "dog"])
    assert (trained.shape, note) == ((3, 160, 160), "with a new head") and module.conv1[0].weight.equal(
        theirs["conv1.0.weight"]
    )
    assert pretrained.names_weights(name) and not pretrained.names_weights("timm:test_resnet")


def test_weights_that_are_absent_or_cut():
    saved_resnet(["cat", "dog"])
    Path("net/model.safetensors").write_text("version https://git-lfs")
    assert "Add --fresh" in refusal("train", "hf:net", "--data", photos(), *QUICK)
    Path("net/model.safetensors").unlink()
    assert not pretrained.names_weights("hf:net")


@pytest.mark.parametrize("flags", [(), ("--no-crop", "--no-mirror")])
def test_the_description_gives_the_models_input(tmp_path, monkeypatch, flags):
    seen = {True: [], False: []}
    track = trainer.TrainingRun._track

    def watched(self, batches, title):
        for images, labels in track(self, batches, title):
            seen[title == "testing"].extend(images)
            yield images, labels

    monkeypatch.setattr(trainer.TrainingRun, "_track", watched)
    data = photos(classes=("cat", "émeu"))
    outcome = layerwise("train", f"{write_models(tmp_path)}:net", "--data", data, "--input", "5x3x8x8", *QUICK, *flags)
    assert "Classes: cat, émeu" in outcome.out and "Skipped: 0 files" in outcome.out
    written = json.loads(Path("w.pt.json").read_text("utf-8"))
    steps = written["preprocessing"]
    chain = [transforms.Resize(steps["resize"]), transforms.CenterCrop(steps["center_crop"] or steps["resize"])]
    prepare = transforms.Compose([*chain, transforms.ToTensor(), transforms.Normalize(steps["mean"], steps["std"])])
    plain = [prepare(Image.open(path).convert(steps["mode"])) for path in sorted(data.glob("*/*"))]
    assert written["classes"] == ["cat", "émeu"] and seen[True][0].allclose(plain[0])
    assert all(any(map(image.allclose, plain)) for image in seen[False]) == bool(flags)


def test_the_description_of_arrays(tmp_path):
    data = write_mnist(tmp_path / "data")
    layerwise("train", f"{write_models(tmp_path)}:linear", "--data", data, *QUICK)
    steps, test = json.loads(Path("w.pt.json").read_text())["preprocessing"], open_data(data).test
    want = (test.pixels / steps["divide_by"] - steps["mean"][0]) / steps["std"][0]
    assert steps["mode"] == "L" and test.read(torch.arange(23), (1, 8, 8), False).allclose(want)

    before = {path: path.read_bytes() for path in tmp_path.glob("*.*")}
    with room_for(2000):
        assert "the disk is full" in refusal("train", "models.py:linear", "--data", data, *QUICK, "--seed", 1)
    assert {path: path.read_bytes() for path in tmp_path.glob("*.*")} == before


def test_a_run_resumes_on_the_same_data_only(tmp_path):
    words = ("train", f"{write_models(tmp_path)}:net", "--input", "5x3x8x8", *QUICK, "--checkpoint", "run", "--data")
    assert layerwise(*words, photos()).status == 0
    assert "checksum" in refusal(*words, photos("redrawn", seed=1))  # the same names and sizes
    assert "['cat', 'dog'] there, ['bus', 'van'] here" in refusal(*words, photos("renamed", ("bus", "van")))
    assert "Resumed" in layerwise(*words, shutil.copytree("data", "copy", copy_function=shutil.copy)).out
