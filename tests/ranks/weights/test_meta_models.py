"""A model on the meta device gets the values that building it for real gives, or is refused."""

import copy
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from stored import Stored, assert_same
from torch import nn

from layerwise import LayerwiseError
from layerwise.runtime.split.tensor import local, whole
from layerwise.runtime.weights import weight_files


def assert_like_real(build, variant=None):
    """Constants are equal, and draws have the same spread."""
    plain = build()
    with torch.device("meta"):
        module = build()
    Stored(module, variant)
    pairs = zip(
        [*module.named_parameters(), *module.named_buffers()], [*plain.parameters(), *plain.buffers()], strict=True
    )
    for (name, got), want in pairs:
        got, want = whole(got).detach().double(), want.detach().double()
        spread = want.std(correction=0).item()
        error = 6 / want.numel() ** 0.5
        assert got.std(correction=0).item() == pytest.approx(spread, rel=error, abs=1e-12), (type(plain), name)
        assert got.mean().item() == pytest.approx(want.mean().item(), abs=1.5 * error * spread + 1e-12), name
    return module


def assert_refused(build, why):
    with torch.device("meta"):
        module = build()
    before = list(module.parameters())
    with pytest.raises(LayerwiseError, match=f"is on the meta device, and .*{why}.*reset_parameters"):
        Stored(module)
    assert all(one is other for one, other in zip(module.parameters(), before, strict=True))


def by_data(part):
    if isinstance(part, nn.Linear):
        part.weight.data.normal_(0, 3)


class Gpt(nn.Module):
    """Initialised as nanoGPT is."""

    def __init__(self, config):
        super().__init__()
        self.config = config
        self.embed, self.head = nn.Embedding(64, 64), nn.Linear(64, 64, bias=False)
        self.up, self.down = nn.Linear(64, 64), nn.Linear(64, 64)
        self.embed.weight = self.head.weight
        self.apply(self._init_weights)
        if config.scale:
            nn.init.normal_(self.down.weight, std=0.02 * config.scale)

    def _init_weights(self, part):
        if isinstance(part, nn.Linear | nn.Embedding):
            nn.init.normal_(part.weight, std=0.02)


class Forgetful(Gpt):
    def __init__(self, scale):
        super().__init__(SimpleNamespace(scale=scale))


class Base(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.head = nn.Linear(64, 64), nn.Linear(64, 64, bias=False)


class Zeroed(Base):
    def __init__(self):
        super().__init__()
        nn.init.zeros_(self.head.weight)


class ByData(Base):
    def __init__(self):
        super().__init__()
        self.apply(by_data)


class ByLoop(Base):
    def __init__(self):
        super().__init__()
        self.shrink()

    def shrink(self):
        for parameter in self.parameters():
            parameter.data *= 0.1


class Truncated(Base):
    def __init__(self):
        super().__init__()
        nn.init.trunc_normal_(self.head.weight, std=0.5)


class Replaced(Base):
    def __init__(self):
        super().__init__()
        self.head.weight = nn.Parameter(torch.eye(64))


class Scaled(Base):
    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.ones(64) * 0.1)
        self.register_buffer("table", torch.tensor([1.0, 2.0]).cumsum(0), persistent=False)


class Teacher(Base):
    def __init__(self):
        super().__init__()
        self.teacher = copy.deepcopy(self.body)


class Argument(Base):
    def __init__(self):
        super().__init__()
        self.init_weights(3.0)

    def init_weights(self, std=0.02):
        nn.init.normal_(self.head.weight, std=std)


CONSTRUCTORS = Zeroed, ByData, ByLoop, Truncated, Replaced, Scaled, Teacher, Argument


def forgetful(kind):
    """With an argument that it does not keep, so that its constructor cannot be repeated."""

    class Unrepeatable(kind):
        def __init__(self, width):
            super().__init__()

    return lambda: Unrepeatable(64)


def constructors():
    torch.manual_seed(dist.get_rank())
    for kind in CONSTRUCTORS:
        module = assert_like_real(lambda kind=kind: nn.Sequential(nn.Linear(64, 64), kind()), 1)
        Stored(nn.Linear(1, 1)).ranks.world.same("the weights", whole(module[1].body.weight).tolist())
        if kind is Teacher:
            assert_same([module[1].teacher.weight], [whole(module[1].body.weight)])
        assert_refused(forgetful(kind), "")
    assert_like_real(lambda: Gpt(SimpleNamespace(scale=0.1)).float())
    assert_like_real(lambda: Forgetful(None))
    assert_refused(lambda: Forgetful(0.1), "written outside")
    assert_refused(lambda: forgetful(Zeroed)().to_empty(device="cpu").to("meta"), "calls `zeros_`")
    with mock.patch("layerwise.runtime.weights.fresh.usable_bytes", return_value=1000):
        assert_refused(Zeroed, "too big")
    torch.manual_seed(0)
    assert_like_real(Zeroed)
    Stored(nn.Linear(1, 1)).ranks.world.same("the next draw", torch.rand(1).item())


class Tied(nn.Module):
    def __init__(self, reverse):
        super().__init__()
        self.embed, self.head = nn.Embedding(64, 64), nn.Linear(64, 64)
        self.tie()

    def tie(self):
        self.head.weight = self.embed.weight


class TiedBack(Tied):
    def tie(self):
        self.embed.weight = self.head.weight


def ties_and_copies():
    for kind in (Tied, TiedBack):
        module = assert_like_real(lambda kind=kind: kind(True))
        assert module.embed.weight is module.head.weight
    encoder = assert_like_real(
        lambda: nn.TransformerEncoder(nn.TransformerEncoderLayer(32, 2, 32, batch_first=True), 2)
    )
    assert_same(encoder.layers[0].parameters(), encoder.layers[1].parameters())  # torch copies one layer
    assert not torch.equal(encoder.layers[0].linear1.weight, encoder.layers[0].linear2.weight)
    both = assert_like_real(lambda: nn.Transformer(32, 2, 2, 1, 32, batch_first=True))
    assert not torch.equal(*(layer.linear1.weight for layer in both.encoder.layers))
    assert_like_real(lambda: nn.Sequential(nn.Conv2d(8, 8, 3), nn.BatchNorm2d(8)).float())


def edited(kind):
    module = kind()
    nn.init.zeros_(module.body.bias)
    return module


def edits_afterwards():
    for kind in (Base, Zeroed):
        assert_refused(lambda kind=kind: edited(kind), "written outside")
    with torch.device("meta"):
        module = Base()
    module.apply(by_data)
    with pytest.raises(LayerwiseError, match=r"code that built the model writes through `\.data` \(test_meta"):
        Stored(module)


class Recipe:
    def apply_to(self, module):
        module.apply(by_data)


def edits_by_a_callback(callbacks, run):
    with torch.device("meta"):
        module = nn.Sequential(nn.Linear(8, 8))
    run(callbacks, module)
    with pytest.raises(LayerwiseError, match=r"code that built the model writes through `\.data`"):
        Stored(module)


def edits_by_callbacks():
    edits_by_a_callback({"init": [by_data]}, lambda callbacks, module: module.apply(callbacks["init"][0]))
    edits_by_a_callback(Recipe(), lambda recipe, module: recipe.apply_to(module))


def leaves_a_callback_unused():
    with torch.device("meta"):
        module, unused = nn.Linear(8, 8), Recipe()
    assert unused and Stored(module)


def test_a_write_that_only_a_callback_makes_is_refused(ranks):
    ranks(1).run(edits_by_callbacks)
    ranks(1).run(leaves_a_callback_unused)


def test_what_constructors_do(ranks):
    for function in (constructors, ties_and_copies, edits_afterwards):
        ranks(2).run(function)


def libraries():
    import timm
    import torchvision
    import transformers

    def edited_llama():
        module = transformers.LlamaForCausalLM(transformers.LlamaConfig(**SIZES))
        nn.init.zeros_(module.lm_head.weight)
        return module

    assert_refused(lambda: torchvision.models.resnet18(zero_init_residual=True), "written outside")
    assert_refused(edited_llama, "written outside")
    assert_like_real(lambda: timm.create_model("vit_tiny_patch16_224", depth=1, img_size=32, num_classes=10))
    assert_like_real(lambda: timm.create_model("eva02_tiny_patch14_224", depth=1, num_classes=10))
    assert_like_real(lambda: timm.create_model("resnet10t", channels=(8, 8, 8, 8), num_classes=10))


SIZES = {"vocab_size": 50, "hidden_size": 32, "intermediate_size": 40, "num_hidden_layers": 1, "num_attention_heads": 2}


def converted_folders(folder):
    import transformers as hf

    swin = hf.SwinConfig(image_size=32, embed_dim=8, depths=[1, 1], num_heads=[1, 1], window_size=2)
    experts = hf.MixtralConfig(**SIZES, num_key_value_heads=2, num_local_experts=11)
    for kind, config in (
        (hf.ViTForImageClassification, hf.ViTConfig(**SIZES, image_size=32)),
        (hf.SwinForImageClassification, swin),
        (hf.GPTNeoXForCausalLM, hf.GPTNeoXConfig(**SIZES)),
        (hf.MixtralForCausalLM, experts),
    ):  # fmt: skip
        torch.manual_seed(0)
        plain, path = kind(config), folder / config.model_type
        plain.save_pretrained(path, max_shard_size="50KB")  # only rank 0 writes
        dist.barrier()
        for variant in range(2):
            with torch.device("meta"):
                module = kind(config)
            elements, stock = [], weight_files.Stored

            def counting(shape, read, elements=elements, stock=stock):
                return stock(shape, lambda box: (elements.append((part := read(box)).numel()), part)[1])

            with mock.patch.object(weight_files, "Stored", counting):
                Stored(module, variant, path)
            assert_same([*module.parameters(), *module.buffers()], [*plain.parameters(), *plain.buffers()], kind)
            assert sum(elements) == sum(local(t).numel() for t in module.state_dict().values())  # only its own


def test_libraries_models(ranks):
    ranks(2).run(libraries)


def test_folders_that_transformers_converts(ranks, tmp_path):
    ranks(2).run(converted_folders, tmp_path)
