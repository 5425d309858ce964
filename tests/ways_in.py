"""Small jobs for the libraries' trainers, with layerwise or as they come. Each returns the figures that it saw."""

import contextlib
import gc
import os
import warnings
from unittest import mock

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import layerwise
from layerwise.integrations.weights import is_split

SIZES = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}


def options(strategy, **others):
    ranks = dist.get_world_size() if dist.is_initialized() else 1
    cluster = f"{'h100' if torch.cuda.is_available() else 'cpu'}:{ranks}"
    return {"cluster": cluster, "strategy": strategy, "fuse": False, **others}


def as_launched(function, *args, cuda=False, **kwargs):
    """What torchrun would have set, and nothing of an earlier accelerator."""
    from accelerate.state import AcceleratorState, GradientState

    variables = {"TORCHELASTIC_RUN_ID": "test", "GROUP_RANK": "0", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0"}
    if cuda and dist.is_initialized():  # two nodes, which may share a GPU
        variables |= {"GROUP_RANK": str(dist.get_rank()), "LOCAL_RANK": "0", "LOCAL_WORLD_SIZE": "1"}
    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.dict(os.environ, variables if dist.is_initialized() else {}))
        stack.enter_context(mock.patch("torch.cuda.is_available", return_value=cuda))
        stack.enter_context(warnings.catch_warnings())
        stack.callback(torch.set_default_dtype, torch.get_default_dtype())
        stack.callback(AcceleratorState._reset_state, True)
        stack.callback(GradientState._reset_state)
        warnings.simplefilter("error", layerwise.FallbackWarning)
        torch.set_default_dtype(torch.float32)
        torch.manual_seed(0)
        return function(*args, **kwargs)


def barrier():
    if dist.is_initialized():
        dist.barrier()


def llama():
    import transformers

    torch.manual_seed(0)
    return transformers.LlamaForCausalLM(
        transformers.LlamaConfig(**SIZES, vocab_size=64, tie_word_embeddings=True, pad_token_id=0)
    )


def rows(count=19):
    draw = torch.Generator().manual_seed(1)
    return [torch.randint(3, 64, (5 + index % 4,), generator=draw) for index in range(count)]


def collate(batch):
    tokens = torch.stack([nn.functional.pad(row, (8 - len(row), 0)) for row in batch])
    return {"input_ids": tokens, "attention_mask": tokens.sign(), "labels": tokens.masked_fill(tokens == 0, -100)}


def with_trainer(folder, ours, lora=False, resume=None, generates=False, **settings):
    """Every logged figure, and the loss of what the library's own loader reads from the final folder."""
    import peft
    import transformers

    from layerwise.integrations.transformers import Trainer

    base, kind = transformers.Trainer, transformers.TrainingArguments
    if generates:
        base, kind = transformers.Seq2SeqTrainer, transformers.Seq2SeqTrainingArguments
        generation = transformers.GenerationConfig(max_new_tokens=3, pad_token_id=0)
        settings |= {"predict_with_generate": True, "generation_config": generation}
    settings = {"per_device_train_batch_size": 2, "load_best_model_at_end": True, "bf16": False, **settings}
    on_cpu = not torch.cuda.is_available()
    arguments = kind(
        folder, use_cpu=on_cpu, ddp_backend="gloo" if on_cpu and dist.is_initialized() else None, max_steps=4,
        learning_rate=1e-2,
        gradient_accumulation_steps=2, max_grad_norm=0.1, logging_steps=1, save_steps=2, eval_strategy="steps",
        eval_steps=2, report_to=[], remove_unused_columns=False, label_names=["labels"], disable_tqdm=True,
        greater_is_better=True, metric_for_best_model="loss", **settings,
    )  # fmt: skip
    model = peft.get_peft_model(llama(), peft.LoraConfig(task_type="CAUSAL_LM", r=2)) if lora else llama()
    given = {"train_dataset": rows(32), "eval_dataset": rows(16 if generates else 19), "data_collator": collate}
    given["compute_metrics"] = lambda seen: {"rows": len(seen.predictions), "sum": float(abs(seen.predictions).sum())}
    if ours:
        run = type("Mixed", (Trainer, base), {})(model, arguments, **given, layerwise=options(**ours))
    else:
        run = base(model, arguments, **given)
    run.train(resume_from_checkpoint=resume)
    if ours:
        assert run.model_wrapped.programs() and is_split(model) == (ours["strategy"] != "data")
    run.save_model(f"{folder}/final")
    barrier()
    final = f"{folder}/final"
    loaded = peft.PeftModel.from_pretrained(llama(), final) if lora else type(model).from_pretrained(final)
    keys = ("loss", "grad_norm", "eval_loss", "eval_rows", "eval_sum")
    logs = [log[key] for log in run.state.log_history for key in keys if key in log]
    return [*logs, loaded(**collate(rows(2))).loss.item()]


def tied():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(16, 8), nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 16))
    model[3].weight = model[0].weight
    return model


def with_accelerate(folder, ours, precision="no"):
    import accelerate
    import safetensors.torch

    from layerwise.integrations.accelerate import Accelerator

    settings = {"cpu": not torch.cuda.is_available(), "gradient_accumulation_steps": 2, "mixed_precision": precision}
    accelerator = Accelerator(**settings, layerwise=options(**ours)) if ours else accelerate.Accelerator(**settings)
    plain, seen = tied(), []
    held, loader = list(plain.parameters()), DataLoader(torch.arange(15), 2)
    optimizer = torch.optim.AdamW(held, 0.05)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    model, optimizer, loader, scheduler = accelerator.prepare(plain, optimizer, loader, scheduler)
    for epoch in range(3):
        for tokens in loader:
            with accelerator.accumulate(model):
                losses = nn.functional.cross_entropy(model(tokens), 15 - tokens, reduction="none")
                accelerator.backward(losses.mean())
                if accelerator.sync_gradients:
                    accelerator.clip_grad_norm_(held, 0.5)
                optimizer.step()
                scheduler.step()
                optimizer.zero_grad()
            seen += accelerator.gather_for_metrics(losses).tolist() + accelerator.gather_for_metrics(tokens.tolist())
        (accelerator.load_state if epoch == 1 else accelerator.save_state)(folder)
        barrier()  # accelerate's own names a GPU for each CPU rank, if the machine has any
    assert accelerator.unwrap_model(model) is plain and is_split(plain) == bool(ours)
    accelerator.save_model(model, f"{folder}/final")
    barrier()
    safetensors.torch.load_model(loaded := tied(), f"{folder}/final/model.safetensors")
    return [*seen, *(parameter.norm().item() for parameter in loaded.parameters())]


def with_lightning(folder, strategies, manual=False):
    """One `fit` for each strategy, each resuming the one before."""
    import lightning

    from layerwise.integrations.lightning import Strategy

    seen = []

    class Task(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.automatic_optimization = not manual
            self.encoder = nn.Sequential(nn.Linear(4, 16, bias=False), nn.BatchNorm1d(16), nn.Tanh(), nn.Linear(16, 8))
            self.head, self.scale = nn.Linear(8, 4), nn.Parameter(torch.ones(()))

        def forward(self, x):
            return self.head(self.encoder(x))

        def training_step(self, batch, index):
            loss = (self(batch[0]) * self.scale - batch[0]).square().mean()
            self.log("loss", loss, sync_dist=True)
            seen.append(loss.item())
            for optimizer in self.optimizers() if manual else ():
                with optimizer.toggle_model():
                    optimizer.zero_grad()
                    self.manual_backward((self.head(self.encoder(batch[0])) * self.scale).square().mean())
                    optimizer.step()
            if manual:
                optimizer.zero_grad()
                self.manual_backward(self.scale * batch[0].mean())  # no module has a share in this one
                seen.append(float(self.scale.grad))
            return None if manual else loss

        def validation_step(self, batch):
            seen.append(self.encoder(batch[0]).norm().item())

        def configure_optimizers(self):
            groups = (
                [self.encoder.parameters(), [*self.head.parameters(), self.scale]] if manual else [self.parameters()]
            )
            return [torch.optim.AdamW(group, 1e-2) for group in groups]

    loader = DataLoader(TensorDataset(torch.randn(32, 4)), 4)
    machines = {"accelerator": "cpu", "devices": 2}
    if torch.cuda.is_available():
        machines = {"accelerator": "cuda", "devices": 1, "num_nodes": 2}
    for epochs, name in enumerate(strategies, 1):
        automatic = {} if manual else {"accumulate_grad_batches": 2, "gradient_clip_val": 0.1}
        strategy = Strategy(layerwise=options(name)) if name else "ddp_find_unused_parameters_true"
        run = lightning.Trainer(
            **machines, strategy=strategy, max_epochs=epochs, logger=False, default_root_dir=folder,
            enable_progress_bar=False, enable_model_summary=False, **automatic,
        )  # fmt: skip
        last = next(folder.glob(f"checkpoints/epoch={epochs - 2}*"), None)
        run.fit(task := Task(), loader, loader, ckpt_path=last)
    assert not is_split(task)
    run.save_checkpoint(folder / "after.ckpt")
    run.validate(task, loader, verbose=False)
    saved = torch.load(folder / "after.ckpt")
    moments = [state["exp_avg"] for state in saved["optimizer_states"][0]["state"].values()]
    del run, task, strategy
    gc.collect()
    return [*seen, *(tensor.float().norm().item() for tensor in (*saved["state_dict"].values(), *moments))]
