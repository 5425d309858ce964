"""The workloads on which predictions for one GPU are checked. Each compiles in about a minute."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import nn

LAST, HALF = torch.channels_last, torch.bfloat16


class Workload(NamedTuple):
    model: nn.Module
    args: tuple
    kwargs: dict
    loss: Callable
    optimizer: str


def classifier(name, batch):
    import torchvision

    settings = {"aux_logits": False, "init_weights": False} if name == "googlenet" else {}
    with torch.device("cpu"):  # some read the values of tensors that they make
        model = torchvision.models.get_model(name, **settings)
    model = model.to(torch.get_default_device(), memory_format=LAST)
    images, labels = torch.randn(batch, 3, 224, 224).contiguous(memory_format=LAST), torch.randint(1000, (batch,))
    optimizer = "adamw" if name.startswith("vit") else "momentum"
    return Workload(model, (images,), {}, partial(F.cross_entropy, target=labels), optimizer)


def language(kind, length, batch, head="CausalLM", dtype=torch.float32, **sizes):
    import transformers

    config = transformers.AutoConfig.for_model(kind, use_cache=False, **sizes)
    model = getattr(transformers, f"AutoModelFor{head}").from_config(config, dtype=dtype).train()
    tokens = torch.randint(5, config.vocab_size, (batch, length))
    return Workload(model, (), {"input_ids": tokens, "labels": tokens}, lambda output: output.loss, "adamw")


def decoder(kind, length, layers, width, heads, key_heads, inner, vocabulary, **more):
    sizes = {"num_hidden_layers": layers, "hidden_size": width, "intermediate_size": inner, "vocab_size": vocabulary}
    sizes |= {"num_attention_heads": heads, "num_key_value_heads": key_heads, "tie_word_embeddings": True}
    return partial(language, kind, length, **sizes, **more)


def denoiser(batch):
    import diffusers

    downs, ups = ("DownBlock2D", "DownBlock2D", "AttnDownBlock2D"), ("AttnUpBlock2D", "UpBlock2D", "UpBlock2D")
    settings = {"block_out_channels": (128, 256, 256), "layers_per_block": 1, "attention_head_dim": 64}
    model = diffusers.UNet2DModel(64, down_block_types=downs, up_block_types=ups, **settings).to(memory_format=LAST)
    images, times = torch.randn(batch, 3, 64, 64).contiguous(memory_format=LAST), torch.randint(1000, (batch,))
    return Workload(model, (images, times), {}, lambda output: F.mse_loss(output.sample.float(), images), "adamw")


class UNet(nn.Module):
    """Ronneberger et al.'s, with padding and BatchNorm. Each level holds the next."""

    def __init__(self, given, width, depth, dims=2):
        super().__init__()
        conv, norm, pool, up = (getattr(nn, f"{n}{dims}d") for n in ("Conv", "BatchNorm", "MaxPool", "ConvTranspose"))

        def convolution(channels):
            return conv(channels, width, 3, padding=1, bias=False), norm(width), nn.ReLU()

        self.down, self.below = nn.Sequential(*convolution(given), *convolution(width)), None
        if depth:
            self.below = nn.Sequential(pool(2), UNet(width, 2 * width, depth - 1, dims), up(2 * width, width, 2, 2))
            self.up = nn.Sequential(*convolution(2 * width), *convolution(width))

    def forward(self, x):
        x = self.down(x)
        return x if self.below is None else self.up(torch.cat([x, self.below(x)], 1))


def segmenter(batch):
    model = nn.Sequential(UNet(3, 64, 4), nn.Conv2d(64, 2, 1)).to(memory_format=LAST)
    images, labels = torch.randn(batch, 3, 256, 256).contiguous(memory_format=LAST), torch.randint(2, (batch, 256, 256))
    return Workload(model, (images,), {}, partial(F.cross_entropy, target=labels), "adamw")


def volumes(batch):
    last, shape = torch.channels_last_3d, (96, 96, 96)
    model = nn.Sequential(UNet(4, 32, 3, dims=3), nn.Conv3d(32, 4, 1)).to(memory_format=last)
    images, labels = torch.randn(batch, 4, *shape).contiguous(memory_format=last), torch.randint(4, (batch, *shape))
    return Workload(model, (images,), {}, partial(F.cross_entropy, target=labels), "adamw")


OTHERS = {
    "gpt2": partial(language, "gpt2", 1024),
    "bert": partial(language, "bert", 128, head="MaskedLM"),
    "llama": decoder("llama", 2048, 8, 1024, 16, 4, 4096, 49152),
    "mixtral": decoder("mixtral", 2048, 4, 1024, 16, 4, 2048, 32000, num_local_experts=8, dtype=HALF),
    "denoiser": denoiser,
    "distilbert": partial(language, "distilbert", 512, head="MaskedLM"),
    "pythia": decoder("gpt_neox", 1024, 12, 1024, 8, 8, 4096, 50304),
    "qwen3": decoder("qwen3", 4096, 6, 1536, 12, 4, 6144, 32768, head_dim=128),
    "olmoe": decoder("olmoe", 1024, 4, 1024, 8, 8, 1024, 50304, num_experts=16, num_experts_per_tok=4, dtype=HALF),
    "segmenter": segmenter,
    "roberta": partial(language, "roberta", 256, head="MaskedLM"),
    "opt": partial(language, "opt", 2048),
    "gemma": decoder("gemma", 1024, 6, 1280, 5, 1, 7680, 64000),
    "qwen3_moe": decoder(
        "qwen3_moe", 2048, 4, 1280, 10, 2, 4096, 40960, head_dim=128, num_experts=32, num_experts_per_tok=4,
        moe_intermediate_size=512, dtype=HALF,
    ),
    "volumes": volumes,
}  # fmt: skip


def workload(name, batch, device):
    torch.manual_seed(0)
    with torch.device(device):
        return OTHERS.get(name, partial(classifier, name))(batch)
