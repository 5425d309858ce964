"""Progress on standard error, for the slow parts of planning and compiling."""

import sys
from collections.abc import Iterable
from typing import Any

from rich.console import Console
from rich.progress import track as rich_track


def track(items: list[Any], description: str, slow: bool = False) -> Iterable[Any]:
    """A bar on a terminal. A log gets one line, and only for work that takes a while."""
    console = Console(stderr=True)
    if not console.is_terminal:
        if slow or len(items) > 20:
            say(f"{description} ({len(items)})")
        return items
    return rich_track(items, description, console=console, transient=True, auto_refresh=False)


def say(message: str) -> None:
    print(f"layerwise: {message}", file=sys.stderr, flush=True)
