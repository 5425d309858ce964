"""Runs of equal blocks are found by structure."""

import pytest
import torch
import torchvision
import transformers
from torch import nn

from layerwise.graph.capture import capture

SIZES = {"vocab_size": 50, "hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2, "use_cache": False}
TOKENS = torch.zeros(2, 12, dtype=torch.long, device="meta")


def blocks_of(make, *args, **kwargs):
    with torch.device("meta"):
        model = make()
    graph = capture(model, args, kwargs, torch.device("cpu"))
    return [run.blocks(graph.layers) for run in graph.runs]


def language_model(kind, **settings):
    return lambda: getattr(transformers, kind)(getattr(transformers, kind).config_class(**settings))


@pytest.mark.parametrize(
    ("kind", "settings", "prefix"),
    [
        ("LlamaForCausalLM", {**SIZES, "num_key_value_heads": 1}, "model.layers"),
        ("Gemma2ForCausalLM", {**SIZES, "num_key_value_heads": 1, "head_dim": 8, "sliding_window": 4}, "model.layers"),
        ("BertForMaskedLM", SIZES, "bert.encoder.layer"),
        ("GPT2LMHeadModel", {"vocab_size": 50, "n_embd": 16, "n_head": 2, "use_cache": False}, "transformer.h"),
    ],
)
def test_a_transformers_blocks_are_its_layers(kind, settings, prefix):
    [blocks] = blocks_of(language_model(kind, num_hidden_layers=6, **settings), input_ids=TOKENS)
    assert len(blocks) == 6
    for number, block in enumerate(blocks):
        assert all(layer.module.startswith(f"{prefix}.{number}") for layer in block)


def test_an_encoder_and_a_decoder_are_two_runs():
    make = language_model("T5ForConditionalGeneration", vocab_size=50, d_model=16, d_kv=8, d_ff=24, num_layers=5)
    runs = blocks_of(make, input_ids=TOKENS, decoder_input_ids=TOKENS[:, :7], use_cache=False)
    assert [(blocks[0][0].module.split(".")[0], len(blocks)) for blocks in runs] == [("encoder", 4), ("decoder", 4)]


def test_each_stage_of_a_resnet_is_a_run_that_starts_at_a_convolution():
    runs = blocks_of(torchvision.models.resnet50, torch.empty(2, 3, 64, 64, device="meta"))
    assert [(blocks[0][0].name, len(blocks)) for blocks in runs] == [
        (f"layer{stage}.1.conv1", repeats) for stage, repeats in enumerate([2, 3, 5, 2], 1)
    ]


class Loose(nn.Module):
    """Its blocks are no modules, and their parameters' names have nothing in common."""

    def __init__(self, widths, skips):
        super().__init__()
        self.skips = skips
        self.weights = nn.ParameterDict(
            [(name + end, torch.empty(size, 8)) for name, size in zip("zyxwvut", widths, strict=False) for end in "ab"]
        )

    def forward(self, x):
        weights = iter(self.weights.values())
        for skip in self.skips:
            y = nn.functional.linear(x, next(weights)).tanh() @ next(weights)
            x = y + (x if skip else y)
        return x


@pytest.mark.parametrize(
    ("widths", "skips", "repeats"),
    [
        ([16] * 7, [True] * 7, [7]),
        ([16, 16, 16, 32, 16, 16], [True] * 6, [3, 2]),
        ([16] * 7, [True, True, True, False, True, True, True], [3, 3]),
        ([16, 32] * 3, [True] * 6, [3]),
        ([16, 24, 32], [True] * 3, []),
    ],
    ids=["equal", "odd size", "odd wiring", "alternating", "none"],
)
def test_blocks_are_told_by_layers_and_wiring(widths, skips, repeats):
    runs = blocks_of(lambda: Loose(widths, skips), torch.empty(4, 8, device="meta", requires_grad=True))
    assert [len(blocks) for blocks in runs] == repeats
    assert all(block[0].op_name == "linear" for blocks in runs for block in blocks)


def test_layers_side_by_side_are_no_run():
    class Heads(nn.ModuleList):
        def forward(self, x):
            return [head(x).relu() for head in self]

    assert not blocks_of(lambda: Heads(nn.Linear(8, 8) for _ in range(4)), torch.empty(4, 8, device="meta"))
