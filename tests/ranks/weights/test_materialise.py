"""A model on the meta device gets its shards from files or from its own initialiser."""

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import save_file
from stored import Stored, assert_same, network
from torch import nn

from layerwise import LayerwiseError
from layerwise.runtime.checkpoint import save
from layerwise.runtime.split.tensor import local, whole


def hollow():
    module = network(3)
    table = module.table
    module.to("meta")
    module[6].weight, module.table = module[5].weight, table
    return module


def from_files(folder):
    plain = network()
    save(folder / "checkpoint", Stored(network(), 2))
    if dist.get_rank() == 0:
        torch.save(plain.state_dict(), folder / "w.pt")
        state = {name: value.contiguous() for name, value in plain.state_dict().items() if name != "5.weight"}
        save_file(state, folder / "w.safetensors")
        save_file(state | {"3.bias": torch.ones(1)}, folder / "shape.safetensors")
        torch.save({}, folder / "empty.pt")
        (folder / "junk.pt").write_text("junk")
    dist.barrier()
    for name in ("checkpoint", "w.pt", "w.safetensors"):
        for variant in (1, 2, None):
            model = Stored(hollow(), variant, folder / name)
            assert_same(model.module.state_dict().values(), plain.state_dict().values(), name)
            assert local(model.module[0].weight).is_contiguous(memory_format=torch.channels_last)
    refusals = {
        "shape.safetensors": "3.bias has shape",
        "empty.pt": "no gain",
        "junk.pt": "damaged",
        "no": "no weights",
    }
    for name, message in refusals.items():
        with pytest.raises(LayerwiseError, match=message):
            Stored(hollow(), 1, folder / name)


def from_reset_parameters():
    torch.manual_seed(dist.get_rank())
    with torch.device("meta"):
        module = nn.Sequential(nn.MultiheadAttention(64, 4), nn.BatchNorm1d(8), nn.LSTM(8, 8), nn.Linear(100, 50))
    module.append(nn.Linear(5, 5))
    kept = module[4].weight.detach().fill_(2).clone()
    model = Stored(module)
    for name, value in model.state_dict().items():
        model.ranks.world.same(name, whole(value).tolist())
    assert_same([module[4].weight, module[1].running_var], [kept, torch.ones(8)])
    assert not module[0].out_proj.bias.any()  # the parent's doing
    assert module[3].weight.std().item() == pytest.approx(0.1 / 3**0.5, rel=0.05)

    for name, value in (("gain", torch.ones(3)), ("counts", torch.arange(3))):
        module = nn.Sequential(nn.Linear(5, 5, device="meta"))
        module[0].register_buffer(name, value.to("meta"))
        before = module[0].weight
        with pytest.raises(LayerwiseError, match=f"0.{name} is on the meta device, and nothing initialises"):
            Stored(module)
        assert module[0].weight is before


def hugging_face(folder):
    import transformers

    def check_statistics(model, plain):
        for (name, got), want in zip(model.module.named_parameters(), plain.parameters(), strict=True):
            assert got.std().item() == pytest.approx(want.std().item(), rel=0.15), name
            assert got.mean().item() == pytest.approx(want.mean().item(), abs=0.01), name
        assert_same(model.buffers(), plain.buffers())

    sizes = {"vocab_size": 50, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    for config in (transformers.GPT2Config(**sizes), transformers.LlamaConfig(**sizes, intermediate_size=40)):
        torch.manual_seed(0)
        plain = transformers.AutoModelForCausalLM.from_config(config)
        path = folder / f"{config.model_type}"
        saved = plain.base_model if config.tie_word_embeddings else plain
        saved.save_pretrained(path, max_shard_size="50KB")  # only rank 0 writes
        dist.barrier()
        with torch.device("meta"):
            modules = [transformers.AutoModelForCausalLM.from_config(config) for _ in range(2)]
        check_statistics(Stored(modules[0]), plain)
        loaded = Stored(modules[1], weights=path)
        assert_same([*loaded.parameters(), *loaded.buffers()], [*plain.parameters(), *plain.buffers()])


@pytest.mark.parametrize("size", [1, 4])
def test_from_files(ranks, tmp_path, size):
    ranks(size).run(from_files, tmp_path)


def test_from_reset_parameters(ranks):
    ranks(3).run(from_reset_parameters)


def test_hugging_face(ranks, tmp_path):
    ranks(2).run(hugging_face, tmp_path)
