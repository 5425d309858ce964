from pathlib import Path

import pytest

from layerwise.cost_model.cluster.file import LIMIT_BYTES, load_cluster, save_cluster
from layerwise.errors import LayerwiseError

SAMPLES = Path(__file__).parents[1] / "samples"
TYPED = (SAMPLES / "typed_cluster.toml").read_text()


@pytest.fixture
def load(tmp_path):
    def load(text, encoding="utf-8"):
        (tmp_path / "mine.toml").write_bytes(text.encode(encoding))
        return load_cluster(tmp_path / "mine.toml")

    return load


def test_typed_fields_replace_the_preset(load):
    cluster = load(TYPED)
    assert (cluster.nodes, cluster.per_node, cluster.cards, cluster.device.memory_bytes) == (2, 4, 1, 40 * 2**30)
    assert cluster.seconds("all_reduce", 12.5e9, 2, 1) == pytest.approx(1, rel=1e-3)
    assert cluster.seconds("send", 3.125e6, 2, 2) == pytest.approx(1e-3 + 30e-6 + 10e-6)
    assert not cluster.links_measured


def test_a_typed_latency_keeps_the_fitted_bandwidth(load):
    cluster, preset = load('gpus = "h100:2x1"\n[network]\nlatency = "1 ms"'), load_cluster("h100:2x1")
    assert cluster.seconds("all_reduce", 8, 2, 2) == pytest.approx(2e-3, rel=0.02)
    assert cluster.seconds("all_reduce", 1e11, 2, 2) == pytest.approx(
        preset.seconds("all_reduce", 1e11, 2, 2), rel=0.01
    )


@pytest.mark.parametrize("name", ["cluster_format_1.toml", "cluster_format_1.json"])
def test_released_formats_still_load(name):
    cluster = load_cluster(SAMPLES / name)
    assert (cluster.ranks, cluster.cards, cluster.device.memory_bytes, cluster.links_measured) == (8, 2, 2**35, True)
    assert cluster.seconds("all_reduce", 2**30, 4, 1) == pytest.approx(0.01)
    assert cluster.seconds("all_reduce", 2**30, 8, 2) == pytest.approx(0.08)


@pytest.mark.parametrize(
    "change",
    [
        str.upper,
        lambda text: "\ufeff" + text.replace("\n", "\r\n"),
        lambda text: text.replace('"', ""),
        lambda text: text.replace('= "', "= \u201c").replace('"', "\u201d"),
        lambda text: text.replace("parameter_server", "Parameter-Server").replace("cards = 1", 'cards = "1"'),
        lambda text: f"```toml\n{text}```",
    ],
)
def test_files_as_people_save_them(load, change):
    assert load(change(TYPED)) == load(TYPED) == load(TYPED, "utf-16")


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"25 Gbit/s"', "25", "line 13: network.bandwidth needs a unit"),
        ('"25 Gbit/s"', '"25 gb/s"', "line 13: .* bits or bytes"),
        ('"25 Gbit/s"', '"0 Gbit/s"', "line 13: .* out of range"),
        ('"25 Gbit/s"', '"25 Gbit/s', "line 13: cannot read"),
        ("12.5", "12,5", "line 10: .* point for decimals"),
        ("latency", "latancy", "line 14: .* mean latency"),
        ("cards = 1", "cards = 0", "line 15: network.cards"),
        ("cards = 1", "cards = 1\nCards = 2", "given twice"),
        ("[node]", "[nvlink]", "line 9: nvlink is not a field"),
        ("a100:2x4", "a10:2x4", "line 3: gpus: Unknown device"),
        ('gpus = "a100:2x4"', "", "gpus is missing"),
        ("format = 1", "format = 2", "line 2: .* Upgrade"),
        ("cards = 1", "cards = " + "[" * 5000, "line 15: nested deeper"),
        ("cards = 1", "a." * 5000 + "a = 1", "line 15: nested deeper"),
        ("cards = 1", "a." * 20_000 + "a=[1,2]", "line 15: nested deeper"),
        ("cards = 1", "x = {y = 1, " + '"a".' * 20_000 + "a = 1}", "line 15: nested deeper"),
        ("cards = 1", 'x = {y = """a"b""", ' + "a." * 20_000 + "a = 1}", "line 15: nested deeper"),
        ("cards = 1", "x = '''\n#'''\n[" + "a." * 20_000 + "a]", "line 17: nested deeper"),
        ("25 Gbit/s", "1" * 20_000 + ",", "line 13: network.bandwidth needs a unit"),
        ("25 Gbit/s", "1" * 20_000 + ",x", "line 13: network.bandwidth is over the limit of 100 characters"),
        ("cards = 1", "cards = 0x" + "f1" * 10_000, "line 15: .* limit of 1,000 characters"),
        ("cards", f'"{"k" * 20_000}"', "line 12: network has a key over the limit"),
        ("cards = 1", "\n" * 100_000, "limit of 100,000 lines"),
        ("# Two", "#" * LIMIT_BYTES, "limit of 1 MiB"),
    ],
    ids=lambda value: value[:20],
)
def test_slips_name_the_line(load, old, new, message):
    with pytest.raises(LayerwiseError, match=message):
        load(TYPED.replace(old, new))


def test_an_edit_that_would_do_nothing_is_refused(load):
    text = (SAMPLES / "cluster_format_1.toml").read_text()
    with pytest.raises(LayerwiseError, match="no effect beside measured curves"):
        load(text.replace("[network]", '[network]\nbandwidth = "1 GB/s"'))


@pytest.mark.parametrize("name", ["cluster_format_1.toml", "cluster_format_1.json"])
def test_every_truncation_is_refused(load, name):
    text = (SAMPLES / name).read_text().rstrip()
    for length in range(0, len(text), 7):
        with pytest.raises(LayerwiseError):
            load(text[:length])


@pytest.mark.parametrize("suffix", [".toml", ".json"])
def test_saved_clusters_load(tmp_path, suffix):
    for spec in ("h100:4x8", "cpu:2", "workstation:2x2"):
        save_cluster(load_cluster(spec), tmp_path / f"c{suffix}")
        loaded, cluster = load_cluster(str(tmp_path / f"c{suffix}")), load_cluster(spec)
        assert (loaded.name, loaded.cards, loaded.slots) == (cluster.name, cluster.cards, cluster.slots)
        group = (cluster.ranks, cluster.nodes)
        assert loaded.seconds("all_reduce", 1e7, *group) == pytest.approx(cluster.seconds("all_reduce", 1e7, *group))
