"""Gives each attempt at a job its own keys in torchrun's store, which outlives a restart.

Otherwise a restarted rank reads a dead rank's address. `TORCHELASTIC_RESTART_COUNT` cannot tell the attempts apart:
each agent counts only the failures that it saw itself.
"""

import os
import time
from typing import Any

import torch.distributed as dist
from torch.distributed.distributed_c10d import PrefixStore, Store

from layerwise._torch import patches
from layerwise.errors import LayerwiseError
from layerwise.runtime.ranks.agreement import name_ranks

_POLL_SECONDS = 0.01


def prepare() -> None:
    """At import, for a script's or a trainer's own `init_process_group`, if torchrun may restart this process."""
    if os.environ.get("TORCHELASTIC_MAX_RESTARTS", "0") != "0":
        patches.after_rendezvous(separate)


def separate(store: Store, rank: int, size: int) -> Store:
    if size < 2 or os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True":
        return store
    return attempt_store(store, rank, size) if isinstance(store, dist.TCPStore) else store  # type: ignore[attr-defined]


def attempt_store(store: Store, rank: int, size: int) -> Store:
    """A part of `store` that no earlier attempt has used, wherever that one died. Collective.

    Each rank draws a ticket, and rank 0 answers tickets with its own. No dead rank can have answered a new ticket.
    """
    desk: Any = PrefixStore("layerwise", store)
    ticket = desk.add("tickets", 1)
    if rank == 0:
        _answer_tickets(desk, ticket, size)
        return PrefixStore(f"attempt {ticket}", desk)
    try:
        attempt = desk.get(f"answer {ticket}").decode()
    except dist.DistStoreError as error:
        raise _absent([0], store) from error
    desk.append(f"joined {attempt}", f"{rank} ")
    return PrefixStore(f"attempt {attempt}", desk)


def _answer_tickets(desk: Any, attempt: int, size: int) -> None:
    deadline, absent = time.monotonic() + desk.timeout.total_seconds(), set(range(1, size))
    answered = desk.add("settled", 0)  # the tickets of attempts that began
    desk.set(f"joined {attempt}", "0 ")
    while absent:
        if time.monotonic() > deadline:
            raise _absent(sorted(absent), desk)
        drawn = desk.add("tickets", 0)
        for ticket in range(answered + 1, drawn + 1):
            desk.set(f"answer {ticket}", str(attempt))
        answered = drawn
        time.sleep(_POLL_SECONDS)
        absent -= set(map(int, desk.get(f"joined {attempt}").split()))
    desk.set("settled", str(answered))


def _absent(ranks: list[int], store: Any) -> LayerwiseError:
    return LayerwiseError(
        f"The job could not start: {name_ranks(ranks)} did not arrive within {store.timeout.total_seconds():g} s. "
        "Look for an earlier error there. If the script calls `init_process_group`, every rank must import layerwise "
        "before it, and every node must have the same `--max-restarts`."
    )
