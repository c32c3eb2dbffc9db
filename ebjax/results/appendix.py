"""The report: one page that can go into a paper's appendix."""

import os
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd

from ebjax.errors import DataError
from ebjax.files import atomically
from ebjax.report.axes import list_height
from ebjax.report.page import Picture, page
from ebjax.report.summary import Summary
from ebjax.results import curves
from ebjax.results.balance_table import balance_table
from ebjax.results.bootstrap import Bootstrap
from ebjax.results.effect import Effect
from ebjax.results.sample import WeightedSample
from ebjax.results.sensitivity import Sensitivity
from ebjax.version import __version__

Contents = list[Summary | Picture]
_MOST_ROWS = 200


def resampling_options(options: dict[str, Any]) -> dict[str, Any]:
    """Taken out of `options`; empty unless replicates are asked for."""
    found: dict[str, Any] = {
        name: options.pop(name) for name in ("replicates", "seed", "kind") if name in options
    }
    return found if found.get("replicates") else {}


def check_page_path(path: str | os.PathLike[str] | None) -> None:
    if path is not None and Path(path).suffix.lower() not in ("", ".html", ".htm"):
        raise DataError(
            f"A report is a web page, so {path} should end in .html. Word and browsers open that."
        )


def sensitivity_contents(
    analyses: Iterator[Callable[[], Sensitivity]], removal: bool, targets: bool
) -> Contents:
    contents: Contents = []
    for analysis in analyses:
        try:
            contents += analysis()._page_contents(removal, targets)
        except DataError as reason:
            contents.append(Summary("Sensitivity", [f"Not available. {reason}"]))
    return contents


def write_report(
    sample: WeightedSample,
    effect: Effect | None,
    bootstrap: Bootstrap | None,
    more: Contents,
    path: str | os.PathLike[str] | None,
    options: dict[str, Any],
) -> str:
    prepared = sample._weighting.prepared
    facts = {
        "Method": sample._title,
        "Formula": prepared.formula,
        **{role.replace("_", " ").capitalize(): str(name) for role, name in prepared.rows.named.items()},
        "Rows used": f"{len(prepared.rows):,} of {len(prepared.rows.data):,}",
        "Software": f"ebjax {__version__}",
    }
    contents: Contents = [
        Summary("Specification", [f"{name}: {fact}" for name, fact in facts.items() if fact])
    ]
    if effect is not None:
        contents += _of_effect(
            effect,
            {name: options[name] for name in ("cluster", "strata", "level", "variance") if name in options},
        )
    if bootstrap is not None:
        contents += [bootstrap._describe(), Picture("Bootstrap replicates", partial(bootstrap.plot, None))]
    table = balance_table(sample._weighting, sample._targets, shape=False)
    notes = sample._all_notes()
    if len(table) > _MOST_ROWS:
        notes.insert(0, f"Shown: the {_MOST_ROWS} of {len(table):,} terms least balanced before.")
        table = table.loc[table.index.isin(table.iloc[:, -2].abs().nlargest(_MOST_ROWS).index)]
    contents += [
        Summary(
            "Balance",
            [
                sample._groups(),
                table.rename(columns=lambda name: name.replace("_", " ")),
                *sample._shapes(),
                *notes,
            ],
        ),
        Picture("Imbalance of each term", sample.plot_balance, max(list_height(len(table)), 4.2)),
        Picture("Distribution of the weights", sample.plot_weights),
    ]
    html = page(f"Report: {sample._title if effect is None else effect._title}", contents + more)
    if path is not None:
        with atomically(path) as scratch:
            scratch.write_text(html, encoding="utf-8")
    return html


def _of_effect(effect: Effect, options: dict[str, Any]) -> Contents:
    question, summary = effect._question, effect._describe()
    weighting, statistic, parts = question.weighting, question.statistic, list(summary.parts)
    if statistic.by_arm and len(question.arms.levels) > 1 and question.arms.compared:
        means = pd.DataFrame(
            {"weighted": pd.DataFrame(effect.means).unstack(), "se": pd.DataFrame(effect.means_se).unstack()}
        )
        parts[1:1] = ["In each arm:", means.rename(lambda level: f"{question.arms.name} = {level}", level=1)]
    contents: Contents = [replace(summary, title="Effect", parts=parts)]
    if statistic.follow_up is not None:
        contents.append(
            Picture(
                "Survival curves",
                partial(curves.plot_survival, weighting, question.arms, *statistic.follow_up, **options),
                4.8,
            )
        )
    elif weighting.prepared.dose_moments and len(statistic.columns) == 1 and statistic.note:
        contents.append(
            Picture(
                "Dose-response curve",
                partial(curves.plot_dose_response, weighting, *statistic.columns, **options),
            )
        )
    elif question.index is not None or effect._has_subgroups:
        contents.append(Picture("Each estimate with its interval", effect.plot))
    return contents
