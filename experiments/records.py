"""What the experiments leave in results/: figures as JSON, in fields that all share, and pages of Markdown for readers.

A page is only ever written. An experiment that needs another's figures loads its JSON.
"""

import json
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, Required, TypedDict

HERE = Path(__file__).parent
RESULTS = HERE / "results"


class Row(TypedDict, total=False):
    """One case and its figures. An experiment may add figures of its own."""

    model: Required[str]  # as `gpu_runs.workload` names it
    batch: Required[int]
    method: Required[str]
    options: dict[str, Any]  # of `parallelize`
    error: str  # why the case has no figures
    seconds: float  # a step, measured
    predicted_seconds: float
    peak_bytes: int  # all that torch reserves, measured
    predicted_bytes: int


class Record(TypedDict):
    gpu: str
    torch: str
    rows: list[Row]


def load(name: str) -> Record | None:
    path = RESULTS / f"{name}.json"
    return json.loads(path.read_text(encoding="utf-8")) if path.exists() else None


def store(name: str, record: Record) -> None:
    (RESULTS / f"{name}.json").write_text(json.dumps(record, indent=1) + "\n", encoding="utf-8")


def markdown(header: Sequence[str], rows: Iterable[Sequence[object]], words: int = 1) -> str:
    """The first `words` columns are set left."""
    rule = ["---" if index < words else "--:" for index in range(len(header))]
    return "\n".join("| " + " | ".join(map(str, row)) + " |" for row in (header, rule, *rows))


def publish(name: str, *paragraphs: str) -> None:
    text = "\n\n".join(paragraphs) + "\n"
    (RESULTS / f"{name}.md").write_text(text, encoding="utf-8")
    print(text)
