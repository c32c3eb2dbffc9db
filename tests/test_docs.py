"""Every example, and every code block in the docs, gives the right figures."""

import inspect
import re
import runpy
import shlex
from pathlib import Path

import jax
import matplotlib.pyplot as plt
import pytest

import ebjax
from ebjax.cli.main import main
from tests.manual_figures import CHECKS, COMMANDS, Run

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
PRINTS = {
    "estimated_score": r"cuts the MSE by [5-8]\d%",
    "firms": r"estimate is 1\.[3-9](?s:.*)growth +(0\.9|1\.0)",
    "survey": r"120 clusters in 12 strata(?s:.*)would be [2-4]\.\d times",
    "lalonde": r"1,794 dollars(?s:.*)1,270\.735",
    "learn_features": r"step 40: alignment (0\.99|1\.00)\d, estimate (0\.9|1\.0)",
    "maic": r"against the comparator(?s:.*)Hazard ratio of on_a, against the comparator",
    "measurement_error": r"would be about 3\.\d",
    "panel": r"permanent level(?s:.*)y7 +1",
    "quit_smoking": r"3\.341 +0\.486",
}


def blocks(page, language):
    return re.findall(
        rf"^```{language}\n(.*?)^```", page.read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE
    )


@pytest.fixture(autouse=True)
def scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    yield
    jax.config.update("jax_enable_x64", False)
    plt.close("all")


@pytest.mark.slow
@pytest.mark.parametrize("path", sorted((ROOT / "examples").glob("*.py")), ids=lambda path: path.stem)
def test_examples(path, capsys):
    runpy.run_path(str(path))
    assert re.search(PRINTS[path.stem], capsys.readouterr().out)


@pytest.mark.slow
@pytest.mark.parametrize(
    "page", [page for page in PAGES if blocks(page, "python")], ids=lambda page: page.stem
)
def test_python_blocks_give_their_figures(page, capsys):
    names = {}
    for block, check in zip(blocks(page, "python"), CHECKS[page.stem], strict=True):
        exec(block, names)
        check(Run(names, capsys.readouterr().out))


def test_commands(tmp_path, capsys):
    page = ROOT / "docs" / "command-line.md"
    ebjax.datasets.nhefs().to_csv("nhefs.csv", index=False)
    (tmp_path / "targets.toml").write_text(*blocks(page, "toml"))
    for line, figures in zip(blocks(page, "console")[0].splitlines(), COMMANDS, strict=True):
        assert main(shlex.split(line)[2:]) == 0
        assert re.search(figures, capsys.readouterr().out), line


def test_the_reference_names_everything_public():
    listed = set(re.findall(r"\w+", (ROOT / "docs" / "api.md").read_text(encoding="utf-8")))
    results = (
        ebjax.Fit,
        ebjax.Calibration,
        ebjax.Effect,
        ebjax.Bootstrap,
        ebjax.Sensitivity,
        ebjax.Frontier,
        ebjax.Study,
    )
    members = {name for result in results for name in dir(result) if not name.startswith("_")}
    assert {*ebjax.__all__, *members} <= listed


def test_an_editor_can_show_every_public_signature():
    """`inspect.signature` evaluates annotations, and so fails on a name imported only for type checkers."""
    exported = [getattr(ebjax, name) for name in ebjax.__all__]
    members = [
        one for owner in exported for name, one in inspect.getmembers(owner) if not name.startswith("_")
    ]
    functions = [one for one in (*exported, *members) if inspect.isfunction(one)]
    signatures = {one.__name__: inspect.signature(one) for one in functions}
    assert "client" in signatures["simulate"].parameters
    assert "ax" in signatures["plot_balance"].parameters


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!http)([^)#]+)", page.read_text(encoding="utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []
