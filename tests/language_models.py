"""transformers' language models with their default settings, trained and then decoding beside the plain model."""

import copy
import warnings

import torch
from same_as_ddp import assert_close, assert_same_gradients, ranks

import layerwise

SIZES = {"vocab_size": 32, "hidden_size": 16, "num_hidden_layers": 2, "pad_token_id": 0, "bos_token_id": 1}
ATTENTION = {"intermediate_size": 16, "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 8}
FAMILIES = {
    "llama": ATTENTION | {"output_hidden_states": True},
    "mistral": ATTENTION | {"sliding_window": 4},  # its cache holds a count, and a tensor from the CPU
    "mixtral": ATTENTION | {"num_local_experts": 4, "output_router_logits": True},
    "mamba": {"state_size": 4},  # its cache is changed in place
}


def train_and_decode(family, device="cpu", **options):
    import transformers

    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **SIZES, **FAMILIES[family], eos_token_id=None)
    plain = transformers.AutoModelForCausalLM.from_config(config).float().to(device)
    plain.train(family != "mamba")  # which has no cache in training
    tokens = torch.randint(2, 32, (3, 2, 6), device=device)
    calls = [{"input_ids": each, "labels": each} for each in tokens]
    cluster = f"{'cpu' if device == 'cpu' else 'h100'}:{ranks()}"
    with warnings.catch_warnings(action="error", category=layerwise.FallbackWarning):
        model = layerwise.parallelize(copy.deepcopy(plain), (), calls[0], cluster=cluster, **options)
        for call in calls:
            got, want = model(**call), plain(**call)
            name = next(key for key in want if "cache" in key or "past" in key)
            assert list(got) == list(want) and type(got[name]) is type(want[name])
            for output in (got, want):
                (output.loss + sum(states.mean() for states in output.hidden_states or ())).backward()
            assert_close(got.loss, want.loss, "loss", 1e-4)
            assert_same_gradients(model, plain, 1e-3)
    calls_by_program = [program.calls for program in model.programs()]
    assert calls_by_program == [3], calls_by_program
    with torch.no_grad(), warnings.catch_warnings(action="ignore"):
        for token in tokens[:2, :, :1]:
            logits = [each(token, **{name: out[name]}).logits for each, out in ((model, got), (plain, want))]
            assert_close(*logits, "the next token's logits", 1e-4)
        with layerwise.gathered(model) as whole:
            whole.config.output_router_logits = plain.config.output_router_logits = False  # that loss is for training
            got, want = (
                each.generate(tokens[0], max_new_tokens=3, return_dict_in_generate=True) for each in (whole, plain)
            )
    assert torch.equal(got.sequences, want.sequences)
