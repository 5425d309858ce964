"""The loop behind `layerwise train`."""

import math
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from rich.console import Console
from rich.progress import Progress
from torch import Tensor, nn

from layerwise.errors import LayerwiseError
from layerwise.launch import job
from layerwise.launch.models.sources import autocast, tensors_in, to_channels_last
from layerwise.launch.training.datasets import PADDING, Batches, Data, mix
from layerwise.launch.training.images import ImageShape
from layerwise.runtime.checkpoint import has_checkpoint, load, save
from layerwise.runtime.module.parallel import ParallelModule
from layerwise.runtime.step.train import train_step

RATES = {"adamw": 1e-3, "momentum": 0.05, "sgd": 0.1}
WARM_UP = 0.05  # of the whole run
AUXILIARY_WEIGHT = 0.3  # of further heads, such as Inception's
LABEL_SMOOTHING = 0.1
LOG_SECONDS = 30
_RANDOM = "random (--fresh)"


def small_cnn(shape: ImageShape, classes: int) -> nn.Module:
    """Few weights in the convolutions and many in the classifier, so the two want different splits."""
    channels, height, width = shape
    features: list[nn.Module] = [nn.Conv2d(channels, 32, 3, padding=1), nn.ReLU()]
    channels = 32
    while max(height, width) > 4:
        features += [nn.Conv2d(channels, 64, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2, ceil_mode=True)]
        channels, height, width = 64, -(-height // 2), -(-width // 2)
    model = nn.Sequential()
    model.features = nn.Sequential(*features, nn.Flatten())
    model.classifier = nn.Sequential(nn.Linear(channels * height * width, 2048), nn.ReLU(), nn.Linear(2048, classes))
    return model


@dataclass(frozen=True)
class Recipe:
    shape: ImageShape
    batch: int
    epochs: int
    optimizer: str
    rate: float | None = None
    seed: int = 0
    amp: str | None = None
    channels_last: bool = False
    workers: int = 0
    checkpoint: Path | None = None
    save_every: int | None = None
    from_trained: bool = False


class TrainingRun:
    """Its whole state is the model, the optimizer and a count of samples, so it resumes on any number of ranks."""

    def __init__(self, model: ParallelModule, data: Data, recipe: Recipe) -> None:
        self.model, self.data, self.recipe = model, data, recipe
        self.world, self.device, self.console = model.ranks.world, model.ranks.device, job.console()
        self.rate = recipe.rate or RATES[recipe.optimizer]
        self.optimizer = job.make_optimizer(recipe.optimizer, model, self.rate)
        self.scaler = torch.amp.GradScaler(self.device.type, enabled=recipe.amp == "fp16")
        self.loss = nn.CrossEntropyLoss(ignore_index=PADDING, reduction="sum", label_smoothing=LABEL_SMOOTHING)
        self.step = train_step(model, self.optimizer, self._loss)
        self.count = len(data.train.labels)
        self.seen = 0  # samples, over all epochs
        self.identity: dict[str, Any] = {"data": data.name, "training images": self.count, "--seed": recipe.seed}
        self.identity["first weights"] = "trained" if recipe.from_trained else _RANDOM
        if recipe.checkpoint:
            self.identity |= {"classes": list(data.class_names), "the data's checksum": self.world.share(data.digest)}

    def run(self) -> float:
        """Trains for the epochs that are left, and returns the test accuracy."""
        self._resume()
        accuracy, epochs = None, self.recipe.epochs
        for epoch in range(self.seen // self.count, epochs):
            start, before = time.perf_counter(), self.seen
            loss = self._train_epoch(epoch)
            speed = (self.seen - before) / (time.perf_counter() - start)
            self._save()
            accuracy = self.evaluate()
            line = f"epoch {epoch + 1}/{epochs}  loss {loss:.4f}  test accuracy {accuracy:.2%}  {speed:,.0f} images/s"
            self.console.print(line, soft_wrap=True)
        return self.evaluate() if accuracy is None else accuracy

    def _train_epoch(self, epoch: int) -> float:
        recipe, model = self.recipe, self.model.train()
        seed, done = (recipe.seed, epoch), self.seen % self.count
        order = torch.randperm(self.count, generator=torch.Generator().manual_seed(mix(*seed)))
        batches = Batches(self.data.train, order, recipe.shape, recipe.batch, model.replica, model.replicas, seed, done)
        total = torch.zeros((), device=self.device)
        for step, (images, labels) in enumerate(self._track(batches, f"epoch {epoch + 1}/{recipe.epochs}"), 1):
            after = min(self.seen + recipe.batch * model.replicas, (epoch + 1) * self.count)
            total += self._step(images, labels, (self.seen + after) / 2 / (self.count * recipe.epochs))
            self.seen = after
            if recipe.save_every and step % recipe.save_every == 0 and step < len(batches):
                self._finite(total)
                self._save()
        return self._finite(total) / (self.count - done)

    def _step(self, images: Tensor, labels: Tensor, done: float) -> Tensor:
        self._seed()
        for group in self.optimizer.param_groups:  # a linear warm-up, then half a cosine
            group["lr"] = self.rate * min(done / WARM_UP, 1) * (1 + math.cos(math.pi * done)) / 2
        if not self.scaler.is_enabled():
            return self.step([(images, labels)]) * self.recipe.batch
        loss = self._loss(self.model, (images, labels))
        self.scaler.scale(loss).backward()
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.optimizer.zero_grad()
        return loss.detach() * self.recipe.batch

    def _loss(self, model: nn.Module, batch: tuple[Tensor, Tensor]) -> Tensor:
        with autocast(self.recipe.amp, self.device):
            heads = self._heads(model(batch[0]))
        losses: list[Tensor] = [self.loss(head.float(), batch[1]) for head in heads]
        # Dividing by the full batch gives the samples of a short one the same weight as all others.
        return (losses[0] + AUXILIARY_WEIGHT * sum(losses[1:])) / self.recipe.batch

    def _seed(self) -> None:
        """A step's draws, such as dropout's, depend on its place in the run and not on where the job started."""
        seed = mix(self.recipe.seed, self.seen, self.world.rank)
        torch.default_generator.manual_seed(seed)
        if self.device.type == "cuda":
            torch.cuda.manual_seed(seed)

    def _heads(self, output: Any) -> list[Tensor]:
        tensors = tensors_in(output["logits"] if isinstance(output, Mapping) and "logits" in output else output)
        heads = [t for t in tensors if t.ndim == 2 and len(t) == self.recipe.batch and t.shape[1] >= self.data.classes]
        if not heads or heads[0] is not tensors[0]:
            found = f"shape {tuple(tensors[0].shape)}" if tensors else "no tensor"
            raise LayerwiseError(
                f"The model returns {found}, but `train` needs a classifier: {self.recipe.batch} rows of "
                f"{self.data.classes} scores. A function in a file is passed `num_classes` if it takes it."
            )
        return [head for head in heads if head.shape == heads[0].shape]

    @torch.no_grad()
    def evaluate(self) -> float:
        recipe, model, count = self.recipe, self.model.eval(), len(self.data.test.labels)
        batches = Batches(
            self.data.test, torch.arange(count), recipe.shape, recipe.batch, model.replica, model.replicas
        )
        correct = torch.zeros((), dtype=torch.int64, device=self.device)
        for images, labels in self._track(batches, "testing"):
            with autocast(recipe.amp, self.device):
                correct += (self._heads(model(images))[0].argmax(1) == labels).sum()
        return self._sum(correct) / count

    def _sum(self, value: Tensor) -> float:
        """Over the replicas, each counted once."""
        return sum(
            self.world.exchange("a sum over the replicas", value.item())[:: self.world.size // self.model.replicas]
        )

    def _finite(self, loss: Tensor) -> float:
        if not math.isfinite(total := self._sum(loss)):
            raise LayerwiseError(f"The loss is {total}, so training has stopped without saving. Lower --lr.")
        return total

    def _track(self, batches: Batches, title: str) -> Iterator[tuple[Tensor, Tensor]]:
        """The batches on the device, with a bar on a terminal and an occasional line in a log."""
        errors = Console(stderr=True, quiet=self.world.rank != 0, highlight=False)
        stream, logged = batches.load(self.recipe.workers, self.device.type == "cuda"), time.monotonic()
        with Progress(console=errors, transient=True, disable=errors.quiet or not errors.is_terminal) as bar:
            for step in bar.track(range(len(batches)), description=title):
                batch = self.world.together("reading a batch", stream.__next__)
                images, labels = (tensor.to(self.device, non_blocking=True) for tensor in batch)
                images = images.to(torch.get_default_dtype())
                yield to_channels_last(images) if self.recipe.channels_last else images, labels
                if bar.disable and time.monotonic() - logged > LOG_SECONDS:
                    errors.print(f"{title}: step {step + 1} of {len(batches)}")
                    logged = time.monotonic()

    def _save(self) -> None:
        if self.recipe.checkpoint:
            extra = {"identity": self.identity, "seen": self.seen, "scaler": self.scaler.state_dict()}
            save(self.recipe.checkpoint, self.model, self.optimizer, extra=extra)

    def _resume(self) -> None:
        folder = self.recipe.checkpoint
        if folder is None:
            return
        if not self.world.share(lambda: has_checkpoint(folder)):
            return self._save()  # a folder that cannot be written is refused now, and not after an epoch
        extra = load(folder, self.model, self.optimizer)
        if not isinstance(extra, dict) or extra.keys() != {"identity", "seen", "scaler"}:
            raise LayerwiseError(f"`layerwise train` did not write the checkpoint {folder}. Name another folder.")
        theirs = {"first weights": _RANDOM} | extra["identity"]  # an older checkpoint says less
        for name, value in self.identity.items():
            if (saved := theirs.get(name, value)) != value:
                raise LayerwiseError(
                    f"The checkpoint {folder} is of another run ({name}: {saved!s:.200} there, {value!s:.200} here). "
                    "Repeat that run's arguments, or name another folder."
                )
        self.seen = extra["seen"]
        if extra["scaler"]:
            self.scaler.load_state_dict(extra["scaler"])
        self.console.print(f"Resumed from {folder} after {self.seen / self.count:.4g} epochs.", soft_wrap=True)
