"""Reads the output of NVIDIA's nccl-tests, as it comes out of any launcher, with debug lines mixed in."""

import math
import os
import re
from dataclasses import dataclass, field
from pathlib import Path

from layerwise.cost_model.cluster.collectives import KINDS, Kind, bytes_sent, parse_kind
from layerwise.errors import LayerwiseError
from layerwise.files import read_text

LIMIT_BYTES = 64 * 2**20
_LONGEST_LINE = 2000  # no row or header is longer

_NOISE = re.compile(r"\x1b\[[0-9;]*[a-z]|\x00")  # colours and stray zero bytes
_HEADER = re.compile(r"#\s*(?:nthread|rank\s+\d|size\s+count|using devices|collective test|nccl-tests version)")
_DEBUG = re.compile(r":\d+:\d+ (?:\[\d+\] )?(?:\S+ )?nccl (?:info|warn|trace|call)")
_PROGRAM = re.compile(r"\b([a-z_]+)_perf(?:_mpi)?\b")
_RANK = re.compile(r"#\s*rank\s+(\d+)\s+(?:group\s+(\d+)\s+)?pid\s+\d+\s+on\s+(\S+)\s+device\s+\d+\s*(?:\[.*?\])?(.*)")
_ROW = re.compile(r"(?<![\w.])(\d++)\s++\d++\s++(?:u?int|float|half|double|bfloat|f8e|fp8)\w*(?:\s+([a-z]+))?")
_RESULT = re.compile(r"n/a|\d[\d.,]*(?:e[+-]?\d+)?")


@dataclass(frozen=True)
class LoggedRun:
    """One run of one program: (size in bytes, seconds) for each row."""

    kind: Kind
    ranks: int
    nodes: int
    devices: frozenset[str]
    rows: tuple[tuple[float, float], ...]


@dataclass
class _Row:
    line: int
    size_bytes: int
    reduction: str
    results: list[str]  # the root if printed, then time, algbw, busbw and errors, out of place and in place
    root: int = -1


@dataclass
class _Section:
    line: int
    program: str | None
    hosts: dict[int, str] = field(default_factory=dict)
    devices: set[str] = field(default_factory=set)
    has_root: bool = True
    rows: list[_Row] = field(default_factory=list)


def read_runs(path: str | os.PathLike[str]) -> list[LoggedRun]:
    """The runs in a log. Programs that layerwise has no use for, such as broadcast, are skipped."""
    sections = [s for s in _sections(read_text(path, "nccl-tests log", LIMIT_BYTES), str(path)) if s.rows]
    runs = [run for section in sections if (run := _run(section, str(path)))]
    if not runs:
        raise LayerwiseError(
            f"{path} holds no nccl-tests results for all_reduce, all_gather, reduce_scatter, alltoall or sendrecv. "
            "Pass the whole output of a program such as all_reduce_perf."
        )
    return runs


def _sections(text: str, path: str) -> list[_Section]:
    sections, program, prefix = [_Section(1, None)], None, _like("")
    for number, raw in enumerate(text.lower().replace("\u00a0", " ").replace("\u2212", "-").split("\n"), 1):
        section, where = sections[-1], f"{path}, line {number}"
        line = _NOISE.sub("", raw)
        if (header := _HEADER.search(line, 0, _LONGEST_LINE)) and not _DEBUG.search(line, 0, header.start()):
            prefix = _like(line[: header.start()])
        line = _without_debug(prefix.sub("", line, 1), section).rstrip()
        if len(line) > _LONGEST_LINE:
            continue
        rank = _RANK.search(line)
        if re.search(r"#\s*nthread", line) or (rank and section.rows):
            sections.append(section := _Section(number, program))
            program = None
        if rank:
            if int(rank[2] or 0):
                raise LayerwiseError(f"{where}: this run is split into groups. Run it without NCCL_TESTS_SPLIT.")
            if section.hosts.setdefault(int(rank[1]), rank[3]) != rank[3]:
                raise LayerwiseError(f"{where}: rank {rank[1]} is on two hosts. Give each run its own log.")
            section.devices.add(rank[4].strip())
        elif row := _ROW.search(line):
            if program and section.rows:
                raise LayerwiseError(f"{where}: the run of {program}_perf has no header. Pass the whole output.")
            section.rows.append(_Row(number, int(row[1]), row[2] or "none", line[row.end() :].split()))
        elif (named := _PROGRAM.search(line)) and "concluded" not in line:
            program = named[1]
        elif re.search(r"#\s*size\s+count", line):
            section.has_root = "root" in line
        elif re.search(r"out of bounds values\s*:.*failed", line):
            raise LayerwiseError(f"{where}: nccl-tests got wrong results, so its times say nothing. Fix the cluster.")
        elif (words := line.split()) and _RESULT.fullmatch(words[0]):
            if section.rows and len(section.rows[-1].results) < 8 + section.has_root:
                section.rows[-1].results += words  # a debug line broke the row
            elif section.rows and len(words) > 8 and sum(bool(_RESULT.fullmatch(word)) for word in words) > 6:
                raise LayerwiseError(f"{where}: cannot read this row. Pass the output as nccl-tests printed it.")
    return sections


def _like(label: str) -> re.Pattern[str]:
    """Matches what a launcher puts before each line, given one example. Hosts, ranks and times may differ."""
    marks = re.findall(r"\w+|\S", label)
    return re.compile("^" + "".join(r"\s*+" + (r"\w++" if re.match(r"\w", m) else re.escape(m)) for m in marks))


def _without_debug(line: str, section: _Section) -> str:
    """Cuts off `host:pid:tid [0] NCCL INFO ...`, which may start in the middle of a row with no space before it."""
    if not (debug := _DEBUG.search(line)):
        return line
    head = line[: debug.start()][:2000]
    for host in sorted(set(section.hosts.values()), key=len, reverse=True):
        if head.endswith(host):
            return head.removesuffix(host)
    return "" if " " not in head else re.sub(r"(?<!n/)[a-z][\w.-]*$", "", head)


def _run(section: _Section, path: str) -> LoggedRun | None:
    where, ranks = f"{path}, line {section.line}", len(section.hosts)
    if section.program and not parse_kind(section.program):
        return None
    if not ranks or max(section.hosts) >= ranks:
        raise LayerwiseError(f"{where}: this run lacks some of its '# Rank' lines. Pass the whole output.")
    if ranks == 1:
        raise LayerwiseError(f"{where}: this run has one rank, so it used no link. Use -g 8, or build with MPI=1.")
    timed = [(row, *_figures(row, section, path)) for row in section.rows if row.size_bytes]
    if not timed:
        return None
    row, _, algorithm, bus = max(timed, key=lambda figures: figures[2])
    # busbw / algbw is the share of the size that a rank sends. Both are printed to two decimals.
    fitting = [k for k in KINDS if math.isclose(bytes_sent(k, algorithm, ranks), bus, rel_tol=0.002, abs_tol=0.016)]
    kind = parse_kind(section.program) if section.program else _infer(row, fitting, where, path)
    if kind is None:
        return None
    if kind not in fitting:
        raise LayerwiseError(
            f"{path}, line {row.line}: busbw does not fit {kind} over {ranks} ranks. Pass the whole, unedited output."
        )
    rows = tuple((float(row.size_bytes), seconds) for row, seconds, _, _ in timed)
    return LoggedRun(kind, ranks, len(set(section.hosts.values())), frozenset(section.devices - {""}), rows)


def _figures(row: _Row, section: _Section, path: str) -> tuple[float, float, float]:
    """Out-of-place seconds, algbw and busbw."""
    try:
        if section.has_root and not (len(row.results) == 8 and row.results[0] != "-1"):
            row.root = int(row.results.pop(0))
        if len(row.results) < 8:
            raise ValueError
        microseconds, algorithm, bus = (float(word.replace(",", ".")) for word in row.results[:3])
        if not 0 < microseconds < 1e11 or not 0 < row.size_bytes < 1e18:
            raise ValueError
    except (ValueError, IndexError):
        raise LayerwiseError(
            f"{path}, line {row.line}: this row is cut short or garbled. Delete it, or run the test again."
        ) from None
    if not math.isclose(row.size_bytes / microseconds / 1e3, algorithm, rel_tol=0.03, abs_tol=0.011):
        raise LayerwiseError(f"{path}, line {row.line}: the size and time do not give the algbw. Is the row edited?")
    return microseconds / 1e6, algorithm, bus


def _infer(row: _Row, fitting: list[Kind], where: str, path: str) -> Kind | None:
    """Older versions do not print the program's name. The columns nearly always tell, and else the file's name."""
    if row.root >= 0:
        return None
    reducing = row.reduction != "none"
    kinds = [k for k in fitting if k == "send" or reducing == (k in ("all_reduce", "reduce_scatter"))]
    if row.results[3] != "n/a":  # the results were checked, which these two skip in place
        kinds = [k for k in kinds if (k in ("all_to_all", "send")) == (row.results[7] == "n/a")]
    if len(kinds) > 1:
        kinds = [k for k in kinds if k.replace("_", "") in re.sub("[^a-z]", "", Path(path).name.lower())]
    if len(kinds) != 1:
        raise LayerwiseError(
            f"{where}: cannot tell which collective this run timed. Put a line such as '# all_gather_perf' above it."
        )
    return kinds[0]
