import gzip

import pytest
import torch
from full_disk import room_for

from layerwise.errors import LayerwiseError
from layerwise.files import cache_folder, keep_inputs, read_text, write_files, write_text
from layerwise.units import format_bytes, format_seconds, parse_bytes, parse_flops, parse_rate, parse_seconds


@pytest.mark.parametrize(
    ("parse", "spellings", "value"),
    [
        (parse_bytes, ["12GiB", " 12 gib ", "12G", "12\u00a0GIB", 12 * 2**30, "12288 MiB"], 12 * 2**30),
        (parse_bytes, ["12 GB", "12gb", "1.2e10", 12e9, "12_000 MB"], 12e9),
        (parse_rate, ["25 Gbit/s", "25GBIT/S", "25gbps", "25 Gb/s", "25gbit", "3.125 GB/s", "3125 MBps"], 3.125e9),
        (parse_seconds, ["5 us", "5\u00b5s", "5 \u03bcs", "5 USEC", "0.005 ms", "5 microseconds", 5e-6], 5e-6),
        (parse_flops, ["67 TFLOP/s", "67tflops", "0.067 PFLOPS"], 67e12),
    ],
)
def test_spellings_agree(parse, spellings, value):
    assert [parse(text, "x") for text in spellings] == pytest.approx([value] * len(spellings))


@pytest.mark.parametrize("value", ["", "GiB", "-1GiB", "1,5 GB", "12 GB/s", "1e999", float("nan"), 10**400, True, None])
def test_bad_sizes_name_the_field(value):
    with pytest.raises(LayerwiseError, match="memory must be a size"):
        parse_bytes(value, "memory")


@pytest.mark.parametrize("value", ["25 gb/s", "25 GBPS"])
def test_bits_or_bytes_is_never_guessed(value):
    with pytest.raises(LayerwiseError, match="bits or bytes"):
        parse_rate(value, "bandwidth")


def test_formats():
    assert [format_bytes(n) for n in (0, 1023, 1536, 80 * 2**30)] == ["0 B", "1023 B", "1.5 KiB", "80 GiB"]
    assert [format_seconds(t) for t in (0, 5e-6, 0.0123, 0.9999, 4000)] == ["0 s", "5 us", "12.3 ms", "1 s", "4000 s"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32", "cp1252"])
def test_reads_what_editors_save(tmp_path, encoding):
    (tmp_path / "f").write_bytes("a = 5 \u00b5s\r\nb\r\n".encode(encoding))
    assert read_text(tmp_path / "f", "file", 100) == "a = 5 \u00b5s\nb\n"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "utf-16-le", "utf-16-be", "cp1252"])
@pytest.mark.parametrize(
    "line", ["\x1b[36m(head, rank=0)\x1b[0m  1024  256  float  sum  -1  5 \u00b5s", "# \u20ac \u00a9 \u00b0"]
)
def test_text_need_not_look_like_prose(tmp_path, encoding, line):
    text = f"{line}\ngpus = 'h100:8'\n" * 50
    (tmp_path / "f").write_bytes(text.encode(encoding))
    assert read_text(tmp_path / "f", "file", 10_000) == text


@pytest.mark.parametrize(
    ("data", "message"), [(b"x" * 101, "limit of 100 B"), (b" \n", "empty"), (gzip.compress(b"a", mtime=0), "not text")]
)
def test_refused_files(tmp_path, data, message):
    (tmp_path / "f").write_bytes(data)
    with pytest.raises(LayerwiseError, match=message):
        read_text(tmp_path / "f", "file", 100)


def test_writing_follows_links_and_leaves_no_draft(tmp_path):
    write_text(tmp_path / "new" / "f", "one")
    (tmp_path / "link").symlink_to(tmp_path / "new" / "f")
    write_text(tmp_path / "link", "two")
    assert [path.read_text() for path in (tmp_path / "new").iterdir()] == ["two"]
    with pytest.raises(LayerwiseError, match="Cannot write"):
        write_text(tmp_path / "new", "three")


def test_a_full_disk_replaces_none_of_several_files(tmp_path):
    write_files({tmp_path / "a": "old", tmp_path / "b": "old"})
    with pytest.raises(LayerwiseError, match="b: the disk is full"), room_for(1000):
        write_files({tmp_path / "a": "new", tmp_path / "b": lambda file: torch.save(torch.ones(9999), file)})
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old", "old"]


def test_an_input_is_known_under_any_name(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    write_text("~/input", "text")
    (tmp_path / "soft").symlink_to("input")
    (tmp_path / "hard").hardlink_to(tmp_path / "input")
    keep_inputs("~/other", ["~/input", None])
    for name in ("input", "soft", "hard", "new/../input"):
        with pytest.raises(LayerwiseError, match="would overwrite the input"):
            keep_inputs(tmp_path / name, ["~/input"])


def test_cache_folder(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv("LAYERWISE_CACHE", str(tmp_path / "own"))
    assert cache_folder() == tmp_path / "own"
    monkeypatch.delenv("LAYERWISE_CACHE")
    assert cache_folder() == tmp_path / "layerwise"
