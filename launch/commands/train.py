"""`layerwise train`: ready-made training of an image classifier."""

import math
import os
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import torch
import typer

from layerwise.errors import LayerwiseError
from layerwise.launch import job
from layerwise.launch.commands import flags
from layerwise.launch.commands.terminal import print_plan
from layerwise.launch.models import zoo
from layerwise.launch.models.sources import Input, autocast, check_amp, lay_out, to_channels_last
from layerwise.launch.training import pretrained, result
from layerwise.launch.training.datasets import Data, digits, open_data
from layerwise.launch.training.image_tree import some
from layerwise.launch.training.images import ImageShape
from layerwise.launch.training.trainer import Recipe, TrainingRun, small_cnn
from layerwise.plan.text import printable
from layerwise.runtime.ranks.groups import join, world
from layerwise.runtime.split.whole import full_state_dict

DEFAULT_BATCH = 32
SMALLEST_PIXELS = 32  # a library's model halves the image five times


@flags.with_shared_flags
def train(
    model: Annotated[str | None, typer.Argument(metavar="[MODEL]", help=f"{zoo.FORMS}. Default: a small CNN.")] = None,
    data: Annotated[
        Path | None, typer.Option(metavar="DIR", help="CIFAR, MNIST-format files or image folders. Default: digits.")
    ] = None,
    shape: Annotated[
        str | None, typer.Option("--input", metavar="NxCxHxW", help="One replica's batch. Images are resized to it.")
    ] = None,
    batch: Annotated[int | None, typer.Option(min=1, help="One replica's batch size alone. Default: 32.")] = None,
    fresh: Annotated[bool, typer.Option("--fresh", help="Random weights, even if MODEL names trained ones.")] = False,
    crop: Annotated[bool | None, typer.Option(help="Crop or shift at random. Default: for photographs.")] = None,
    mirror: Annotated[bool | None, typer.Option(help="Mirror at random. Default: for photographs.")] = None,
    white: Annotated[
        float | None, typer.Option(metavar="VALUE", help="White in 16-bit or float images. Default: 65535 or 1.")
    ] = None,
    epochs: Annotated[int, typer.Option(min=1)] = 10,
    lr: Annotated[float | None, typer.Option(help="The peak learning rate. Default: by optimizer.")] = None,
    seed: Annotated[int, typer.Option(min=0, max=2**32)] = 0,
    workers: Annotated[int | None, typer.Option(min=0, help="Processes that decode images, for each rank.")] = None,
    checkpoint: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Save here after each epoch, and resume from here.")
    ] = None,
    save_every: Annotated[int | None, typer.Option(min=1, metavar="STEPS", help="Save inside epochs too.")] = None,
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", metavar="FILE", help="Write the state dict, and its classes to FILE.json."),
    ] = None,
    amp: flags.Amp = None,
    channels_last: flags.ChannelsLast = False,
    plan: flags.PlanFile = None,
    *,
    options: dict[str, Any],
) -> None:
    """Train an image classifier. With no arguments: a small CNN on scikit-learn's digits."""
    check_amp(amp)
    library = model and zoo.library_of(model)
    wanted = _parse_shape(shape, batch)
    for flag, number in (("--lr", lr), ("--white", white)):
        if number is not None and not 0 < number < math.inf:
            raise LayerwiseError(f"{flag} must be a positive number, not {number}.")
    if save_every and not checkpoint:
        raise LayerwiseError("--save-every needs a folder to save in. Add --checkpoint DIR.")

    device, ranks, console = join(), world(), job.console()
    dataset = ranks.together("reading the data", lambda: digits() if data is None else open_data(data, white))
    sizes = {"training": len(dataset.train.labels), "test": len(dataset.test.labels)}
    ranks.same("the data", sizes | {"classes": dataset.class_names})
    if output:
        inputs = [*zoo.files_of(model or ""), plan, options.get("cluster"), *dataset.files]
        ranks.share(lambda: result.check_output(output, inputs, checkpoint))
    for note in (*dataset.notes, f"Classes: {some(dataset.class_names)}"):
        console.print(printable(note), soft_wrap=True)

    size, image = wanted or (batch or DEFAULT_BATCH, _default_shape(dataset, bool(library)))
    torch.manual_seed(seed)
    build = partial(small_cnn, image) if model is None else partial(zoo.build, model)
    plain = ranks.together("building the model", lambda: build(dataset.classes))
    dataset = dataset.prepared(crop=crop, mirror=mirror)
    from_trained = not fresh and ranks.share(lambda: pretrained.names_weights(model))
    if model and from_trained:
        # Rank 0 alone reads them, however long a download takes. `parallelize` gives all ranks its weights.
        trained, head = ranks.share(lambda: pretrained.load_into(plain, model, dataset.class_names))
        console.print(f"Weights: those of {model}, {head}", soft_wrap=True)
        dataset = dataset.prepared(mean=trained.mean, std=trained.std)
        image = image if wanted else trained.shape or image
    elif library:
        console.print("Weights: random")
    example = Input.parse("x".join(map(str, (size, *image)))).zeros(device)
    call = (to_channels_last(example) if channels_last else example,), dict[str, Any]()
    with autocast(amp, device):
        parallel = job.wrap(lay_out(plain.to(device).train(), channels_last), call, {**options, "plan": plan})
    if ranks.rank == 0:
        print_plan(parallel.plan)
    console.print(
        f"\nTraining on {dataset.name}: {sizes['training']:,} images of {dataset.classes} classes, in batches of "
        f"{parallel.replicas} × {size}, on {ranks.size} {device.type.upper()} rank{'s' * (ranks.size > 1)}.",
        soft_wrap=True,
    )
    workers = _default_workers() if workers is None else workers
    optimizer = job.optimizer_name(parallel, options)
    recipe = Recipe(
        image, size, epochs, optimizer, lr, seed, amp, channels_last, workers, checkpoint, save_every, from_trained
    )
    accuracy = TrainingRun(parallel, dataset, recipe).run()
    console.print(f"Test accuracy: {accuracy:.2%} on {sizes['test']:,} images")
    if output:
        state = full_state_dict(parallel)
        written = ranks.share(lambda: result.write(output, state, model, dataset, image))
        console.print(f"Wrote {' and '.join(map(str, written))}", soft_wrap=True)


def _parse_shape(text: str | None, batch: int | None) -> tuple[int, ImageShape] | None:
    if text is None:
        return None
    given = Input.parse(text)
    if len(given.shape) != 4 or given.keyword or given.dtype:
        raise LayerwiseError(f"`train` takes a plain shape of images, as in --input 32x3x224x224, not '{text}'.")
    size, channels, height, width = given.shape
    if batch not in (None, size):
        raise LayerwiseError(f"--input {text} and --batch {batch} disagree. Leave --batch out.")
    return size, (channels, height, width)


def _default_shape(data: Data, from_library: bool) -> ImageShape:
    _, height, width = data.shape
    return (3, max(height, SMALLEST_PIXELS), max(width, SMALLEST_PIXELS)) if from_library else data.shape


def _default_workers() -> int:
    """A rank's share of the cores, less one for itself."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(0, min(12, cores // int(os.environ.get("LOCAL_WORLD_SIZE", 1)) - 1))
