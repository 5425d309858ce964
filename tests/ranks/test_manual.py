"""The manual's snippets run, its commands parse, its links lead somewhere, and it names the whole interface."""

import contextlib
import dataclasses
import io
import re
import shlex
import warnings
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import typer
from torch import nn
from torch.distributed.run import get_args_parser

import layerwise
from layerwise.cost_model.cluster.file import load_cluster
from layerwise.launch.commands.cli import app
from layerwise.runtime.optimizers import CHECKED, CHECKED_IN_TIMM
from layerwise.search.options import Options

ROOT = Path(__file__).parents[2]
DOCS = ROOT / "docs"
MANUAL = [ROOT / "README.md", *sorted(DOCS.glob("*.md"))]
PAGES = [*MANUAL, ROOT / "CHANGELOG.md", ROOT / "experiments" / "results" / "README.md"]
COMMANDS = typer.main.get_command(app).commands
SPELLINGS = [  # of each flag
    {*parameter.opts, *parameter.secondary_opts}
    for command in COMMANDS.values()
    for parameter in command.params
    if parameter.param_type_name == "option"
]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text("utf-8"), re.M | re.S)


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text("utf-8"), flags=re.M | re.S)


def quoted(page):
    """The words in backticks."""
    return {word for span in re.findall(r"`([^`]+)`", prose(page)) for word in span.split()}


def each(pages):
    return pytest.mark.parametrize("page", pages, ids=lambda page: str(page.relative_to(ROOT)))


def printed_by(snippets, folder, names):
    torch.set_default_dtype(torch.float32)
    with (
        contextlib.chdir(folder),
        contextlib.redirect_stdout(io.StringIO()) as out,
        warnings.catch_warnings(),
        mock.patch("layerwise.launch.api.measure_cluster", return_value=load_cluster("cpu:2")),  # it takes seconds
    ):
        warnings.simplefilter("error", layerwise.FallbackWarning)
        for snippet in snippets:
            exec(snippet, names)
    return out.getvalue()


def guide(snippets, folder):
    """A guide takes the tutorial's names for granted."""
    model = nn.Sequential()
    model.features = nn.Sequential(nn.Conv2d(3, 2, 3, padding=1), nn.Flatten())
    model.classifier = nn.Sequential(nn.Linear(128, 16))
    names = {"torch": torch, "layerwise": layerwise, "rank": dist.get_rank()}
    names |= {"model": model.float(), "images": torch.randn(4, 3, 8, 8).float()}
    names["MyOptimizer"] = type("MyOptimizer", (torch.optim.Optimizer,), {})
    printed_by(snippets, folder, names)


def script(snippets, folder):
    with mock.patch.object(dist, "init_process_group"):  # the pool has made it
        return printed_by(snippets, folder, {})


@each([page for page in MANUAL if blocks(page, "python") and page.name != "tutorial.md"])
def test_a_guides_snippets_run_in_order(page, ranks, tmp_path):
    ranks(2).run(guide, blocks(page, "python"), tmp_path)


def test_the_tutorial_keeps_ddps_losses_and_ends_in_a_plan(ranks, tmp_path):
    before, *rest = blocks(DOCS / "tutorial.md", "python")
    (diff,) = blocks(DOCS / "tutorial.md", "diff")
    old, new = ("".join(re.findall(rf"^\{sign}(.*\n)", diff, re.M)) for sign in "-+")
    assert old in before
    outputs = [
        ranks(2).run(script, snippets, tmp_path)[0] for snippets in ([before], [before.replace(old, new), *rest])
    ]
    theirs, ours = ([float(loss) for loss in re.findall(r"^loss (\S+)", out, re.M)] for out in outputs)
    assert len(theirs) == 5 and ours == pytest.approx(theirs, abs=2e-4)
    assert layerwise.Plan.load(tmp_path / "plan.json").ranks == 2


def test_the_cluster_file_opens(tmp_path):
    (text,) = blocks(DOCS / "clusters.md", "toml")
    (tmp_path / "cluster.toml").write_text(text)
    assert load_cluster(tmp_path / "cluster.toml").ranks == 8


@each([page for page in PAGES if blocks(page, "sh")])
def test_commands_parse(page):
    for line in "".join(blocks(page, "sh")).replace("\\\n", " ").splitlines():
        match shlex.split(line.removeprefix("srun "), comments=True):
            case ["torchrun", *words]:
                launch = get_args_parser().parse_args(words)
                if launch.module:
                    assert launch.training_script == "layerwise"
                    name, *words = launch.training_script_args
                    COMMANDS[name].make_context(name, words)
                else:
                    assert launch.training_script == "train.py" or (ROOT / launch.training_script).is_file()
            case ["./run", "test" | "soak", *words]:
                assert all((ROOT / word).exists() for word in words)
            case ["layerwise" | "./run", name, *words]:
                COMMANDS[name].make_context(name, words)
            case ["python", file, *_]:
                assert (ROOT / file).is_file()
            case words:
                assert not words or "=" in words[0], line


@each(PAGES)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", prose(page)):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", prose(target), re.M)
            assert anchor in {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@each([page for page in PAGES if page.name != "CHANGELOG.md"])  # it also names what has been removed
def test_paths_in_the_checkout_exist(page):
    for word in quoted(page):
        if "/" in word and (ROOT / word.split("/")[0]).is_dir():
            assert (ROOT / word).exists(), word


def test_the_readme_links_to_every_page():
    assert set(re.findall(r"\(docs/([\w-]+\.md)", prose(MANUAL[0]))) == {page.name for page in MANUAL[1:]}


def test_the_manual_names_every_flag_and_no_other():
    named = {flag for page in MANUAL for flag in re.findall(r"(?<![\w-])--?[a-z][\w-]*", page.read_text("utf-8"))}
    assert not [flag for flag in SPELLINGS if not flag & named]
    in_prose = {word for page in MANUAL for word in quoted(page) if word.startswith("--")}
    assert in_prose <= {"--max-restarts"}.union(*SPELLINGS)  # the first is torchrun's


@pytest.mark.parametrize(
    ("page", "names"),
    [
        ("interface.md", {*layerwise.__all__, *(field.name for field in dataclasses.fields(Options))}),
        ("optimizers.md", {*CHECKED, *CHECKED_IN_TIMM}),
    ],
)
def test_the_reference_is_complete(page, names):
    assert names <= set(re.findall(r"[`@\n](\w+)[`(]", (DOCS / page).read_text("utf-8")))
