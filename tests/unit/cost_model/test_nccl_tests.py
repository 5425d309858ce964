import json
import re
from dataclasses import replace

import pytest
import typer
from typer.testing import CliRunner

from layerwise.cost_model.cluster.calibrate import calibrate
from layerwise.cost_model.cluster.collectives import KINDS, bytes_sent
from layerwise.cost_model.cluster.file import load_cluster
from layerwise.cost_model.cluster.nccl_tests import read_runs
from layerwise.errors import LayerwiseError
from layerwise.launch.commands import cluster as cluster_commands

DEBUG = "gpu0:41:57 [0] NCCL INFO Channel 00/0 : 0[0] -> 1[1] via P2P/IPC"


def log(kind="all_reduce", nodes=1, per_node=4, rate=100e9):
    """A made-up run in nccl-tests' layout, on a link of `rate` with 20 us of latency."""
    ranks, program = nodes * per_node, {"all_to_all": "alltoall", "send": "sendrecv"}.get(kind, kind)
    lines = [f"# Collective test starting: {program}_perf", "# nThread 1 nGpus 1 minBytes 1024", "# Using devices"]
    for rank in range(ranks):
        place = f"gpu{rank // per_node} device  {rank % per_node}"
        lines.append(f"#  Rank {rank:2} Group  0 Pid  41 on {place} [0000:1b:00] NVIDIA H100 80GB HBM3")
    lines.append("#   size   count   type   redop   root   time  algbw  busbw #wrong   time  algbw  busbw #wrong")
    for size in (0, *(4**power for power in range(5, 16))):
        seconds = 20e-6 + bytes_sent(kind, size, ranks) / rate
        result = (
            f"{seconds * 1e6:9.2f} {size / seconds / 1e9:7.2f} {bytes_sent(kind, size, ranks) / seconds / 1e9:7.2f}"
        )
        reduction = "none" if kind in ("all_gather", "all_to_all") else "sum"
        checked = "N/A" if kind in ("all_to_all", "send") else "0"
        lines.append(f"{size:12} {size // 4:12}  float  {reduction}  -1 {result}  0 {result}  {checked}")
    return "\n".join([*lines, "# Out of bounds values : 0 OK", f"# Collective test concluded: {program}_perf", ""])


ALL = "".join(log(kind) for kind in KINDS)


@pytest.fixture
def read(tmp_path):
    def read(text):
        (tmp_path / "out.log").write_bytes(text.encode())
        return read_runs(tmp_path / "out.log")

    return read


def test_reads_every_collective(read):
    runs = read(ALL + log().replace("all_reduce_perf", "broadcast_perf"))
    assert [(run.kind, run.ranks, run.nodes, len(run.rows)) for run in runs] == [(kind, 4, 1, 11) for kind in KINDS]
    assert runs[0].rows[-1] == pytest.approx((2**30, 20e-6 + 1.5 * 2**30 / 100e9))


@pytest.mark.parametrize(
    "change",
    [
        str.upper,
        lambda text: "\ufeff" + text.replace("\n", "\r\n"),
        lambda text: text.replace("\n", f"\n{DEBUG}\n"),
        lambda text: text.replace("  -1 ", f"  -1{DEBUG}\n{DEBUG}\n "),
        lambda text: text.replace("  -1 ", f"  -1\n{DEBUG.replace('INFO', 'WARN')}\n ") + "\0",
        lambda text: re.sub(r"(?m)^", "[1,0]<stdout>:", text),
        lambda text: re.sub(r"(?m)^", " 0: ", text),
        lambda text: re.sub(r"(?m)^# Collective.*$", "", text).replace("Group  0 ", ""),
        lambda text: text.replace("  -1 ", " ").replace("root", "").replace("none", ""),
        lambda text: text.replace(".", ","),
    ],
)
def test_logs_as_people_save_them(read, change):
    assert read(change(ALL)) == read(ALL)


@pytest.mark.parametrize(
    "prefix",
    [
        "(head, rank=0, pid={}) ", "\x1b[36m(all_gather_perf, pid={})\x1b[0m ", "[default{}]:", "[1,{}]<stdout>:",
        "10.0.0.{}: ", "[pod/nccl-launcher-x{}f/main] ", "node-{}  | ", "Mar  3 10:00:{} gpu0 bash[77]: ", "{} ",
        "2026-03-03T10:00:00.{}Z stdout F ", "#{} 0.512 ", "> ",
    ],
)  # fmt: skip
def test_logs_behind_any_launchers_prefix(read, prefix):
    broken = ALL.replace("  -1 ", f"  -1{DEBUG}\n{DEBUG}\n ")
    for text in (ALL, broken, re.sub(r"(?m)^ +", "", ALL)):
        labelled = "".join(prefix.format(number) + line for number, line in enumerate(text.splitlines(True)))
        assert read(labelled + ALL) == read(ALL + ALL)


@pytest.mark.parametrize(
    ("preset", "gpu", "gibibytes", "gb_s"),
    [
        ("a100", "A100-SXM4-40GB", 39.2, 1555),
        ("a100", "A100 80GB PCIe", 79.1, 2039),
        ("v100", "V100-SXM2-16GB", 15.68, 900),
    ],
)
def test_the_smallest_gpu_in_a_log_sets_the_memory(read, preset, gpu, gibibytes, gb_s):
    text = log().replace("H100 80GB HBM3", gpu, 1).replace("H100 80GB HBM3", f"{preset}-SXM4-80GB")
    device = calibrate(load_cluster(f"{preset}:4"), read(text)).device
    assert (device.memory_bytes / 2**30, device.memory_bytes_per_second / 1e9) == pytest.approx((gibibytes, gb_s))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (log()[: log().index("# Out") - 20], "line 20: this row is cut short"),
        (log().replace("16126.13", "1612.13"), "line 20: the size and time"),
        (log().replace("0 OK", "3 FAILED"), "line 21: .* wrong results"),
        (log().replace("3 Group  0", "3 Group  1"), "line 7: .* split into groups"),
        (re.sub(r"#  Rank  1.*\n", "", log()), "line 2: .* lacks some"),
        (re.sub(r"#  Rank  3.*\n", "", log()), "busbw does not fit all_reduce over 3"),
        (log(per_node=1), "one rank"),
        ("mpirun: command not found", "no nccl-tests results"),
    ],
    ids=lambda value: value[:20],
)
def test_damaged_logs_name_the_line(read, text, message):
    with pytest.raises(LayerwiseError, match=message):
        read(text)


def test_two_tiers_predict_a_larger_job(read):
    cluster = calibrate(load_cluster("h100:10x4"), read(log() + log(nodes=2, per_node=1, rate=5e9)))
    assert cluster.links_measured
    assert cluster.seconds("all_reduce", 3e7, 4, 1) == pytest.approx(20e-6 + 1.5 * 3e7 / 100e9, rel=1e-3)
    assert cluster.seconds("all_reduce", 1e10, 40, 10) == pytest.approx(2 * 39 / 40 * 1e10 / (4 * 5e9), rel=0.01)
    assert not calibrate(load_cluster("h100:10x4"), read(log())).links_measured


@pytest.mark.parametrize("spec", ["h100:4x4", "p100:4x4"])
def test_a_run_on_whole_nodes_reveals_a_slow_network(read, spec):
    cluster = calibrate(replace(load_cluster(spec), cards=1), read(log(nodes=4, rate=1e9)))
    assert cluster.seconds("all_reduce", 2**24, 16, 4) == pytest.approx(20e-6 + 2**24 * 30 / 16 / 1e9)
    assert cluster.seconds("all_reduce", 1e9, 2, 2) == pytest.approx(1, rel=0.03)
    assert type(cluster).from_dict(cluster.to_dict()) == cluster


def test_command_calibrates_then_predicts(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.log").write_text(log())
    (tmp_path / "b.log").write_text(log(nodes=2, per_node=1, rate=5e9))
    app = typer.Typer()
    app.command()(cluster_commands.cluster)

    def run(words):
        return CliRunner().invoke(app, words, catch_exceptions=False)

    assert "workstation" in run("").stdout
    assert "measured: nccl-tests" in run("--gpus h100:2x1 --nccl-tests a.log b.log -o c.toml").stdout
    assert float(run("c.toml --predict AllReduce:256MiB").stdout) == pytest.approx(20e-6 + 2**28 / 5e9, rel=1e-4)
    assert json.loads(run("c.toml --json").stdout)["nodes"] == 2
    assert "a log is from NVIDIA H100" in run("a100:4 --nccl-tests a.log").stderr
    for words, message in [("c.toml --predict sum:1MiB", "KIND one of"), ("--nccl-tests a.log b.log", "--gpus")]:
        with pytest.raises(LayerwiseError, match=message):
            run(words)
