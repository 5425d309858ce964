"""A dry run on the CPU finds the layers that a GPU runs."""

import pytest
import torch
import torchvision
from small_models import transformer
from torch import nn

from layerwise import find_plan

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def llama():
    import transformers

    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    ids = torch.zeros(2, 32, dtype=torch.long)
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=128, **sizes))
    return model, (), {"input_ids": ids, "labels": ids, "use_cache": False}


MODELS = {
    "transformer": lambda: (*transformer(1, 256, 2, 64), {}),
    "resnet": lambda: (torchvision.models.resnet18(), (torch.empty(2, 3, 32, 32),), {}),
    "encoder": lambda: (nn.TransformerEncoderLayer(64, 2), (torch.empty(8, 2, 64),), {}),
    "llama": llama,
}


@pytest.mark.parametrize("name", MODELS)
def test_a_dry_run_has_the_casts_of_a_gpu(name):
    with torch.device("meta"):
        call = MODELS[name]()
    found = []
    for kind in ("cpu", "cuda"):  # the first captures on the CPU, and the second on the GPU
        with torch.autocast(kind, torch.bfloat16):
            plan = find_plan(*call, cluster="h100:1")
        assert plan.fallback is None and plan.options["autocast"] == "bfloat16"
        # Attention lays its result out by device, so `contiguous` copies it on one and not on the other.
        layers = (layer for layer in plan.layers if layer["op"] != "contiguous")
        found.append([(layer["name"], layer["op"], layer["shape"]) for layer in layers])
    assert found[0] == found[1]


def test_layers_are_timed_under_fp32_precision(monkeypatch):
    monkeypatch.setattr(torch.backends.cuda.matmul, "fp32_precision", "tf32")
    plan = find_plan(*transformer(1, 256, 2, 64), cluster="h100:1", measure=True)
    assert plan.forecast["measured"]["layers"]
