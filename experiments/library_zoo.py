"""Models of transformers, PEFT and diffusers: small, but otherwise with their default settings, and given labels."""

# ruff: noqa: C408
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

Call = tuple[tuple[Any, ...], dict[str, Any]]
Case = tuple[nn.Module, Callable[[], Call]]  # a model, and a draw of one call
Batch = Callable[[], dict[str, Any]]
VOCABULARY, PICTURE = 101, 100  # the last token stands for a patch of an image

TOKENS = dict(vocab_size=VOCABULARY, pad_token_id=0, bos_token_id=1, eos_token_id=2)
LAYERS = dict(hidden_size=32, intermediate_size=64, num_hidden_layers=2, num_attention_heads=4)
ENCODER = LAYERS | TOKENS
DECODER = ENCODER | dict(num_key_value_heads=2, head_dim=8)
EXPERTS = DECODER | dict(num_experts=4, num_experts_per_tok=2, moe_intermediate_size=16, output_router_logits=True)
WINDOWED = DECODER | dict(sliding_window=8, layer_types=["sliding_attention", "full_attention"])
VISION = LAYERS | dict(image_size=32, patch_size=16)
BOTH_WAYS = {
    f"{side}_{name}": size
    for side in ("encoder", "decoder")
    for name, size in dict(layers=2, attention_heads=4, ffn_dim=64).items()
} | dict(d_model=32)
RESNET = dict(embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1], out_features=["stage2"])


def text() -> dict[str, Tensor]:
    tokens = torch.randint(3, PICTURE, (2, 12))
    mask = torch.arange(12) < torch.randint(8, 13, (2, 1))
    return {"input_ids": tokens * mask, "attention_mask": mask.long(), "labels": tokens.masked_fill(~mask, -100)}


def sentences() -> dict[str, Tensor]:
    return text() | {"labels": torch.randint(2, (2,))}


def pictures() -> dict[str, Tensor]:
    return {"pixel_values": torch.randn(2, 3, 32, 32), "labels": torch.randint(2, (2,))}


def captions() -> dict[str, Any]:
    batch = text() | pictures() | {"return_loss": True}
    return {name: value for name, value in batch.items() if name != "labels"}


def illustrated() -> dict[str, Tensor]:
    batch = pictures() | text()
    batch["input_ids"][:, 1:5] = PICTURE
    return batch


def with_a_grid() -> dict[str, Tensor]:
    batch = illustrated()
    patches = {"pixel_values": torch.randn(32, 3 * 2 * 4 * 4), "image_grid_thw": torch.tensor([[1, 4, 4]] * 2)}
    return batch | patches | {"mm_token_type_ids": (batch["input_ids"] == PICTURE).long()}


def boxes() -> dict[str, Any]:
    labels = [{"class_labels": torch.randint(2, (count,)), "boxes": torch.rand(count, 4) / 4 + 0.3} for count in (2, 3)]
    return pictures() | {"labels": labels}


def spectrograms() -> dict[str, Tensor]:
    return {"input_features": torch.randn(2, 80, 16), "labels": text()["labels"]}


def waves() -> dict[str, Tensor]:
    return {"input_values": torch.randn(2, 400), "labels": torch.randint(3, PICTURE, (2, 5))}


def clicks() -> dict[str, Tensor]:
    return {"pixel_values": torch.randn(2, 3, 32, 32), "input_points": torch.rand(2, 1, 2, 2) * 32}


def transformer(name: str, batch: Batch = text, **sizes: Any) -> Callable[[], Case]:
    def make() -> Case:
        import transformers

        kind = getattr(transformers, name)
        settings = {key: value(transformers) if callable(value) else value for key, value in sizes.items()}
        return kind(kind.config_class(**settings)), lambda: ((), batch())

    return make


def with_lora(make: Callable[[], Case], reentrant: bool) -> Case:
    import peft

    model: Any
    model, draw = make()
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    return peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", r=4)), draw


def diffuser(name: str, shapes: dict[str, tuple[int, ...] | int], **sizes: Any) -> Callable[[], Case]:
    """An argument is normal noise of its shape, or else two integers below its bound."""

    def draw() -> Call:
        return (), {k: torch.randint(s, (2,)) if isinstance(s, int) else torch.randn(s) for k, s in shapes.items()}

    def make() -> Case:
        import diffusers

        return getattr(diffusers, name)(**sizes), draw

    return make


LATENTS = dict(hidden_states=(2, 4, 8, 8), timestep=1000)
PROMPTS = dict(encoder_hidden_states=(2, 7, 32), pooled_projections=(2, 16))
HEADS = dict(num_layers=2, attention_head_dim=16, num_attention_heads=2, in_channels=4)
JOINT = HEADS | dict(joint_attention_dim=32, pooled_projection_dim=16)
LLAMA = transformer("LlamaForCausalLM", **DECODER)

LIBRARIES: dict[str, Callable[[], Case]] = {
    "llama": LLAMA,
    "llama_lora": partial(with_lora, LLAMA, reentrant=False),
    "llama_lora_reentrant": partial(with_lora, LLAMA, reentrant=True),
    "llama_hidden_states": transformer("LlamaForCausalLM", **DECODER, output_hidden_states=True),
    "qwen3": transformer("Qwen3ForCausalLM", **DECODER),
    "gemma3": transformer("Gemma3ForCausalLM", **WINDOWED),
    "mistral": transformer("MistralForCausalLM", **DECODER),
    "phi3": transformer("Phi3ForCausalLM", **ENCODER),
    "olmo2": transformer("Olmo2ForCausalLM", **ENCODER),
    "gpt2": transformer("GPT2LMHeadModel", **TOKENS, n_embd=32, n_layer=2, n_head=4),
    "gpt_neox": transformer("GPTNeoXForCausalLM", **ENCODER),
    "opt": transformer("OPTForCausalLM", **ENCODER, ffn_dim=64),
    "falcon": transformer("FalconForCausalLM", **ENCODER),
    "bloom": transformer("BloomForCausalLM", **TOKENS, hidden_size=32, n_layer=2, n_head=4),
    "mixtral": transformer("MixtralForCausalLM", **DECODER, num_local_experts=4, output_router_logits=True),
    "qwen3_moe": transformer("Qwen3MoeForCausalLM", **EXPERTS),
    "gpt_oss": transformer("GptOssForCausalLM", **WINDOWED, num_local_experts=4, num_experts_per_tok=2),
    "deepseek_v3": transformer(
        "DeepseekV3ForCausalLM", **ENCODER, num_key_value_heads=4, moe_intermediate_size=16, n_routed_experts=8,
        n_group=2, topk_group=1, num_experts_per_tok=2, first_k_dense_replace=1, kv_lora_rank=16, q_lora_rank=16,
        qk_rope_head_dim=8, qk_nope_head_dim=8, v_head_dim=8,
    ),
    "mamba": transformer("MambaForCausalLM", **TOKENS, hidden_size=32, num_hidden_layers=2, state_size=4),
    "t5": transformer(
        "T5ForConditionalGeneration", vocab_size=VOCABULARY, d_model=32, d_kv=8, d_ff=64, num_layers=2, num_heads=4,
        decoder_start_token_id=0,
    ),
    "bart": transformer("BartForConditionalGeneration", **TOKENS, **BOTH_WAYS),
    "whisper": transformer(
        "WhisperForConditionalGeneration", spectrograms, **TOKENS, **BOTH_WAYS, max_source_positions=8,
        decoder_start_token_id=1,
    ),
    "wav2vec2": transformer(
        "Wav2Vec2ForCTC", waves, **ENCODER, conv_dim=(8, 8), conv_stride=(5, 2), conv_kernel=(10, 3),
        num_conv_pos_embeddings=8, num_conv_pos_embedding_groups=2,
    ),
    "bert": transformer("BertForMaskedLM", **ENCODER),
    "bert_classifier": transformer("BertForSequenceClassification", sentences, **ENCODER),
    "modernbert_classifier": transformer("ModernBertForSequenceClassification", sentences, **ENCODER),
    "roberta_classifier": transformer("RobertaForSequenceClassification", sentences, **ENCODER),
    "deberta_classifier": transformer(
        "DebertaV2ForSequenceClassification", sentences, **ENCODER, pooler_hidden_size=32, relative_attention=True,
        position_buckets=8, pos_att_type=["p2c", "c2p"],
    ),
    "vit": transformer("ViTForImageClassification", pictures, **VISION),
    "dinov2": transformer("Dinov2ForImageClassification", pictures, **VISION),
    "swin": transformer(
        "SwinForImageClassification", pictures, image_size=32, embed_dim=16, depths=[2, 2], num_heads=[2, 4],
        window_size=4,
    ),
    "clip": transformer("CLIPModel", captions, text_config=ENCODER, vision_config=VISION),
    "siglip": transformer("SiglipModel", captions, text_config=ENCODER, vision_config=VISION),
    "sam": transformer(
        "SamModel", clicks,
        vision_config=VISION | dict(patch_size=8, window_size=2, global_attn_indexes=[1], output_channels=32,
                                    num_pos_feats=16, mlp_dim=64),
        prompt_encoder_config=dict(hidden_size=32, image_size=32, patch_size=8),
        mask_decoder_config=dict(hidden_size=32, mlp_dim=64, num_attention_heads=4, iou_head_hidden_dim=32),
    ),
    "llava": transformer(
        "LlavaForConditionalGeneration", illustrated, vision_config=lambda t: t.CLIPVisionConfig(**VISION),
        text_config=lambda t: t.LlamaConfig(**DECODER), image_token_index=PICTURE, image_seq_length=4,
    ),
    "qwen2_vl": transformer(
        "Qwen2VLForConditionalGeneration", with_a_grid, image_token_id=PICTURE,
        vision_config=dict(depth=2, embed_dim=32, hidden_size=32, num_heads=4, patch_size=4),
        text_config=ENCODER | dict(num_key_value_heads=2, rope_parameters=dict(mrope_section=[2, 1, 1])),
    ),
    "detr": transformer(
        "DetrForObjectDetection", boxes, **BOTH_WAYS, num_queries=6, backbone_config=lambda t: t.ResNetConfig(**RESNET)
    ),
    "conditional_unet": diffuser(
        "UNet2DConditionModel", dict(sample=(2, 4, 8, 8), timestep=1000, encoder_hidden_states=(2, 7, 32)),
        block_out_channels=(32, 64), layers_per_block=1, cross_attention_dim=32,
        down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"), up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
    ),
    "dit": diffuser("DiTTransformer2DModel", LATENTS | dict(class_labels=1000), **HEADS, sample_size=8),
    "vae": diffuser(
        "AutoencoderKL", dict(sample=(2, 3, 16, 16)), block_out_channels=(32, 32),
        down_block_types=("DownEncoderBlock2D",) * 2, up_block_types=("UpDecoderBlock2D",) * 2,
    ),
    "sd3": diffuser(
        "SD3Transformer2DModel", LATENTS | PROMPTS, **JOINT, sample_size=8, caption_projection_dim=32, out_channels=4
    ),
    "flux": diffuser(
        "FluxTransformer2DModel", PROMPTS | dict(hidden_states=(2, 16, 4), timestep=2, img_ids=(16, 3), txt_ids=(7, 3)),
        **JOINT, num_single_layers=2, axes_dims_rope=(4, 6, 6),
    ),
}  # fmt: skip
