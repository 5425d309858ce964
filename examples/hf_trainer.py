"""transformers' Trainer on a small language model, with batches padded to their longest row.

torchrun --standalone --nproc-per-node 2 examples/hf_trainer.py
"""

from pydoc_data.topics import topics

import torch
import transformers
from torch.nn.utils.rnn import pad_sequence

from layerwise.integrations.transformers import Trainer


def collate(rows):
    tokens = pad_sequence([torch.tensor(list(row)) for row in rows], batch_first=True)
    return {"input_ids": tokens, "attention_mask": tokens.sign(), "labels": tokens.masked_fill(tokens == 0, -100)}


def main(steps=100, folder="trainer-run", **options):
    lines = [line.encode() for line in "\n".join(topics.values()).splitlines() if 20 < len(line) < 80]
    config = transformers.LlamaConfig(
        vocab_size=256, hidden_size=64, intermediate_size=256, num_hidden_layers=2, num_attention_heads=4
    )
    arguments = transformers.TrainingArguments(
        folder,
        use_cpu=not torch.cuda.is_available(),
        max_steps=steps,
        learning_rate=3e-3,
        logging_steps=max(steps // 5, 1),
        remove_unused_columns=False,
        report_to=[],
    )
    trainer = Trainer(transformers.LlamaForCausalLM(config), arguments, collate, lines, layerwise=options)
    trainer.train()
    trainer.save_model()  # on every rank
    return [log["loss"] for log in trainer.state.log_history if "loss" in log]


if __name__ == "__main__":
    main()
