"""The tokens a second of transformers' Trainer with layerwise, beside each setting of the stock one, on one GPU.

python experiments/trainer_speed.py          # measure, then write the table
python experiments/trainer_speed.py --report # only write it, from your last run's figures
"""

import functools
import os
import sys
import tempfile
import time
from pydoc_data.topics import topics

import gpu_runs as runs
import torch
import transformers
from records import markdown, publish
from trainer_losses import make_trainer

NAME = "trainer_speed"
ROWS, WARM_STEPS, TIMED_STEPS = 8, 20, 30
SIZES = {
    "hidden_size": 1280, "intermediate_size": 4608, "num_hidden_layers": 20, "vocab_size": 49152,
    "num_attention_heads": 20, "num_key_value_heads": 4,
}  # fmt: skip
STOCK_SETTINGS = {"stock": {}, "compile": {"torch_compile": True}, "liger": {"use_liger_kernel": True}}
NO_CUDNN = ", no cuDNN attention"


class Clock(transformers.TrainerCallback):
    def __init__(self, take_turn):
        self.take_turn, self.ends = take_turn, []

    def on_step_end(self, *_, **__):
        if len(self.ends) <= WARM_STEPS - 3:  # for the others. The next two steps take it again.
            torch.cuda.empty_cache()
        if len(self.ends) == WARM_STEPS - 3:
            self.take_turn()
            torch.cuda.reset_peak_memory_stats()
        if len(self.ends) in (WARM_STEPS - 1, WARM_STEPS + TIMED_STEPS - 1):
            torch.cuda.synchronize()
        self.ends.append(time.perf_counter())


def measure(case):
    name, steps = case["method"].removesuffix(NO_CUDNN), WARM_STEPS + TIMED_STEPS
    text, draw = list("\n".join(topics.values()).encode()), torch.Generator().manual_seed(0)
    lengths = torch.randint(128, 1025, (steps * ROWS,), generator=draw).tolist()
    rows = [text[400 * index % (len(text) - 1024) :][:length] for index, length in enumerate(lengths)]
    torch.backends.cuda.enable_cudnn_sdp(name == case["method"])
    os.environ["TORCHINDUCTOR_CACHE_DIR"] += str(case["number"])  # cached code would keep the other's attention
    settings = {"bf16": True, "per_device_train_batch_size": ROWS, "train_sampling_strategy": "sequential"}
    take_turn = functools.cache(lambda: runs.take_turn(case))
    if name in ("stock", "liger"):  # they need no time to compile, so they need not hold memory meanwhile
        take_turn()
    with tempfile.TemporaryDirectory() as folder:
        torch.manual_seed(0)
        with torch.device("cuda"):
            model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**SIZES, tie_word_embeddings=True))
        options, settings = {} if name == "layerwise" else None, settings | STOCK_SETTINGS.get(name, {})
        trainer, clock = make_trainer(model, rows, folder, options, max_steps=steps, **settings), Clock(take_turn)
        trainer.add_callback(clock)
        loss = trainer.train().training_loss
    rate = sum(lengths[WARM_STEPS * ROWS :]) / (clock.ends[-1] - clock.ends[WARM_STEPS - 1])
    return {"tokens_per_second": rate, "peak_bytes": torch.cuda.max_memory_reserved(), "loss": loss}


def cases():
    methods = ["layerwise", *(name + end for name in STOCK_SETTINGS for end in ("", NO_CUDNN))]
    return [{"model": "llama_500m", "batch": ROWS, "method": method} for method in methods]


def report(stored):
    rows = sorted((row for row in stored["rows"] if "error" not in row), key=lambda row: -row["tokens_per_second"])
    best = max(row["tokens_per_second"] for row in rows if row["method"] != "layerwise")
    lines = ([
        row["method"], f"{row['tokens_per_second']:,.0f}", f"{row['tokens_per_second'] / best:.2f}×",
        f"{row['peak_bytes'] / 2**30:.1f}", f"{row['loss']:.3f}",
    ] for row in rows)  # fmt: skip
    publish(
        NAME,
        f"{stored['gpu']}, torch {stored['torch']}, bf16. A Llama of 500M parameters takes {ROWS} rows of 128 to 1,024 "
        f"tokens a step, padded by batch. The rate counts no padding, and is that of {TIMED_STEPS} steps after the "
        f"first {WARM_STEPS}, so most lengths are new.",
        markdown(["Trainer", "Tokens a second", "Of the best stock setting's", "Peak GiB", "Mean loss"], lines),
    )


if __name__ == "__main__":
    runs.main(sys.argv, NAME, cases, measure, report)
