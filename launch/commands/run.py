"""`layerwise run`: an unchanged script, with our class where it asks for DDP."""

import contextlib
import os
import runpy
import sys
import traceback
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any

import typer

from layerwise import _torch, progress
from layerwise.errors import LayerwiseError
from layerwise.launch import ddp
from layerwise.launch.api import replicas_for
from layerwise.launch.commands.flags import PlanFile, with_shared_flags
from layerwise.launch.commands.terminal import print_plan


@with_shared_flags
def run(
    script: Annotated[Path, typer.Argument(metavar="SCRIPT", help="A script that uses DDP.", show_default=False)],
    arguments: Annotated[list[str] | None, typer.Argument(metavar="[ARGS]...", help="The script's own.")] = None,
    plan: PlanFile = None,
    *,
    options: dict[str, Any],
) -> None:
    """Run an unchanged script with layerwise in DDP's place. The default strategy here is data."""
    if not script.is_file():
        raise LayerwiseError(f"There is no script {script}. Write layerwise's flags before it, and its own after it.")
    options = {"strategy": "data", **options} if plan is None else {"plan": plan.absolute(), **options}
    replicas_for(options, int(os.environ.get("WORLD_SIZE", 1)))  # a wrong flag is refused before the script starts
    if Path(options.get("cluster", "")).is_file():  # the script may change the working folder
        options["cluster"] = Path(options["cluster"]).absolute()
    wrapped: list[bool] = []
    ended = False
    try:
        with _torch.in_ddps_place(stand_in(options, wrapped)), as_main(script, arguments or ()):
            runpy.run_path(str(script), run_name="__main__")
        ended = True
    except SystemExit as stop:
        ended = not stop.code
        raise
    except EOFError:  # typer would take it for the user's Ctrl-D, and show no more than "Aborted"
        traceback.print_exc()
        raise typer.Exit(1) from None
    finally:
        if ended and not wrapped and os.environ.get("RANK", "0") == "0":
            progress.say(
                f"{script} never wrapped a model in DistributedDataParallel in this process, so it ran without "
                "layerwise. Start it with torchrun, on its distributed path, and without spawning ranks of its own."
            )


def stand_in(options: Mapping[str, Any], wrapped: list[bool]) -> type:
    class DistributedDataParallel(ddp.DistributedDataParallel):
        def __init__(self, *args: Any, **kwargs: Any) -> None:
            wrapped.append(True)
            super().__init__(*args, **{**options, **kwargs})

        def plan_for(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
            super().plan_for(args, kwargs)
            if self.ranks.rank == 0:
                with contextlib.redirect_stdout(sys.stderr):  # standard output stays the script's
                    print_plan(self.plan)

    return DistributedDataParallel


@contextlib.contextmanager
def as_main(script: Path, arguments: Sequence[str]) -> Iterator[None]:
    """What `python SCRIPT ARGS` would set."""
    argv, path = sys.argv, sys.path.copy()
    sys.argv = [str(script), *arguments]
    if not sys.flags.safe_path:
        sys.path[0] = str(script.resolve().parent)
    try:
        yield
    finally:
        sys.argv, sys.path[:] = argv, path
