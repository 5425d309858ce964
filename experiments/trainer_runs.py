"""transformers' Trainer with layerwise, beside the stock one, on real text that is padded by batch.

    torchrun --standalone --nproc-per-node 2 experiments/trainer_runs.py losses [--steps 8]
    python experiments/trainer_runs.py speed [--steps 60] [--only layerwise stock ...]

`losses` fine-tunes the pretrained distilgpt2, in full and with LoRA, and reloads the result. Dropout is off, since
plans do not keep its bits. `speed` needs a GPU, and trains a Llama of 500M parameters from random weights. The text is
the help pages that come with Python.
"""

import argparse
import gc
import importlib.util
import sys
import tempfile
import time
from pydoc_data.topics import topics
from typing import Any

import peft
import torch
import torch.distributed as dist
import transformers
from records import markdown, publish
from torch.nn.utils.rnn import pad_sequence

from layerwise.integrations.transformers import Trainer
from layerwise.runtime.ranks.groups import join

NAME = "distilbert/distilgpt2"
TOLERANCE = 1e-3
STOCK_SETTINGS = {"stock": {}, "compile": {"torch_compile": True}, "liger": {"use_liger_kernel": True}}


def collate(rows: list[list[int]]) -> dict[str, torch.Tensor]:
    tokens = pad_sequence([torch.tensor(row) for row in rows], batch_first=True, padding_value=-100)
    return {"input_ids": tokens.clamp(min=0), "attention_mask": (tokens >= 0).long(), "labels": tokens}


def make_trainer(model: Any, rows: list[list[int]], folder: str, options: Any, **settings: Any) -> Any:
    """`options` are layerwise's, or None for the stock trainer."""
    on_cpu = not torch.cuda.is_available()
    quiet = {"report_to": [], "save_strategy": "no", "disable_tqdm": True, "remove_unused_columns": False}
    arguments = transformers.TrainingArguments(folder, use_cpu=on_cpu, label_names=["labels"], **quiet, **settings)
    if options is None:
        trainer = transformers.Trainer(model, arguments, collate, rows)
    else:
        trainer = Trainer(model, arguments, collate, rows, layerwise=options)
    trainer.remove_callback(transformers.PrinterCallback)
    return trainer


def pretrained(source: str = NAME) -> Any:
    return transformers.AutoModelForCausalLM.from_pretrained(source, resid_pdrop=0.0, embd_pdrop=0.0, attn_pdrop=0.0)


def fine_tune(rows: list[list[int]], steps: int, lora: bool, options: Any) -> list[float]:
    """Each step's loss, and then the reloaded model's on other rows."""
    torch.manual_seed(0)
    adapter = peft.LoraConfig(task_type="CAUSAL_LM", fan_in_fan_out=True)
    model = peft.get_peft_model(pretrained(), adapter) if lora else pretrained()
    settings = {"per_device_train_batch_size": 2, "learning_rate": 2e-3 if lora else 1e-4, "logging_steps": 1}
    with tempfile.TemporaryDirectory() as folder:
        trainer = make_trainer(model, rows[4:], folder, options, max_steps=steps, **settings)
        trainer.train()
        trainer.save_model()
        losses = [log["loss"] for log in trainer.state.log_history if "loss" in log]
        if trainer.is_world_process_zero():
            loaded = peft.PeftModel.from_pretrained(pretrained(), folder) if lora else pretrained(folder)
            losses.append(loaded.cpu()(**collate(rows[:4])).loss.item())
    return losses


def compare_losses(steps: int) -> int:
    device = join()
    ranks, tokenizer = dist.get_world_size(), transformers.AutoTokenizer.from_pretrained(NAME)
    lines = [line.strip() for line in "\n".join(topics.values()).splitlines() if len(line.split()) > 6]
    options = {"strategy": "sharded", "cluster": f"cpu:{ranks}" if device.type == "cpu" else None}
    rows = tokenizer(lines[:400]).input_ids
    curves = [fine_tune(rows, steps, lora, side) for lora in (False, True) for side in (None, options)]
    if dist.get_rank():
        return 0
    pairs = (pair for theirs, ours in (curves[:2], curves[2:]) for pair in zip(theirs, ours, strict=True))
    gap, names = max(abs(theirs - ours) for theirs, ours in pairs), [*range(1, steps + 1), "Reloaded, on other rows"]
    publish(
        "trainer_losses",
        "# Fine-tuning distilgpt2 through Trainer",
        f"Measured on {ranks} {device.type.upper()} ranks in fp32 with torch {torch.__version__} and transformers "
        f"{transformers.__version__}: `{NAME}`, 2 lines a rank, padded by batch, dropout off, strategy `sharded`.",
        f"`torchrun --standalone --nproc-per-node {ranks} experiments/trainer_runs.py losses --steps {steps}`",
        f"The largest gap to the stock Trainer's loss is {gap:.1e}.",
        markdown(
            ["Step", "Full, stock", "Full, layerwise", "LoRA, stock", "LoRA, layerwise"],
            ([name, *(f"{loss:.5f}" for loss in losses)] for name, *losses in zip(names, *curves, strict=True)),
        ),
    )
    return int(gap > TOLERANCE)


class Clock(transformers.TrainerCallback):
    def __init__(self) -> None:
        self.ends: list[float] = []

    def on_step_end(self, *_: Any, **__: Any) -> None:
        torch.cuda.synchronize()
        self.ends.append(time.perf_counter())


def timed(method: str, rows: list[list[int]], batch: int) -> list[str]:
    """Tokens a second over the second half of the steps, the first half's seconds, the peak and the last loss."""
    name, steps, clock = method.removesuffix("-no-cudnn"), len(rows) // batch, Clock()
    torch.backends.cuda.enable_cudnn_sdp(name == method)
    torch.cuda.reset_peak_memory_stats()
    torch.manual_seed(0)
    sizes = {"hidden_size": 1280, "intermediate_size": 4608, "num_hidden_layers": 20, "vocab_size": 49152}
    config = transformers.LlamaConfig(**sizes, num_attention_heads=20, num_key_value_heads=4, tie_word_embeddings=True)
    with torch.device("cuda"):
        model = transformers.LlamaForCausalLM(config)
    settings = {"bf16": True, "per_device_train_batch_size": batch, "train_sampling_strategy": "sequential"}
    with tempfile.TemporaryDirectory() as folder:
        options = {} if name == "layerwise" else None
        trainer = make_trainer(
            model, rows, folder, options, max_steps=steps, **settings, **STOCK_SETTINGS.get(name, {})
        )
        trainer.add_callback(clock)
        start, loss = time.perf_counter(), trainer.train().training_loss
    half = steps // 2
    rate = sum(map(len, rows[half * batch :])) / (clock.ends[-1] - clock.ends[half - 1])
    peak_gib = torch.cuda.max_memory_reserved() / 2**30
    return [method, f"{rate:,.0f}", f"{clock.ends[half - 1] - start:.0f}", f"{peak_gib:.1f}", f"{loss:.3f}"]


def compare_speeds(steps: int, batch: int, only: list[str] | None) -> int:
    text, draw = list("\n".join(topics.values()).encode()), torch.Generator().manual_seed(0)
    lengths = torch.randint(128, 1025, (steps * batch,), generator=draw).tolist()
    rows = [text[400 * index % (len(text) - 1024) :][:length] for index, length in enumerate(lengths)]
    stock = [name for name in STOCK_SETTINGS if name != "liger" or importlib.util.find_spec("liger_kernel")]
    results = []
    for method in only or ["layerwise", *(name + end for name in stock for end in ("", "-no-cudnn"))]:
        results.append(timed(method, rows, batch))
        print(*results[-1], flush=True)
        torch.compiler.reset()
        gc.collect()
        torch.cuda.empty_cache()
    publish(
        "trainer_speed",
        "# Trainer's speed",
        f"Measured on one {torch.cuda.get_device_name()} in bf16 with torch {torch.__version__} and transformers "
        f"{transformers.__version__}: a Llama of 500M parameters, {batch} rows of 128 to 1,024 tokens a step, padded "
        f"by batch. The rate counts no padding, and is that of the last {steps - steps // 2} of {steps} steps.",
        f"`python experiments/trainer_runs.py speed --steps {steps} --batch {batch}`",
        markdown(["Method", "Tokens a second", "Seconds until then", "Peak GiB", "Mean loss"], results),
    )
    return 0


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=["losses", "speed"])
    parser.add_argument("--steps", type=int)
    parser.add_argument("--batch", type=int, default=8)
    parser.add_argument("--only", nargs="+")
    args = parser.parse_args()
    if args.what == "losses":
        return compare_losses(args.steps or 8)
    return compare_speeds(args.steps or 60, args.batch, args.only)


if __name__ == "__main__":
    sys.exit(main())
