"""From a command's options to the data frames and targets that the library takes."""

import re
import shlex
import sys
import tomllib
from argparse import Namespace
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd

from ebjax.cli.meanings import for_analysis, names_for, used_columns
from ebjax.cli.reading import read_table
from ebjax.cli.table import Labels, Table
from ebjax.cli.treatment import check_treated
from ebjax.cli.uses import Uses, of_factors
from ebjax.cli.value_labels import with_label
from ebjax.cli.writing import check_format
from ebjax.errors import DataError, check_choice
from ebjax.frames.columns import spelling
from ebjax.frames.formula import parse, right_side
from ebjax.frames.targets import columns_of, is_margin

_DOTTED_NAME = re.compile(r"\b[^\W\d]\w*(?:\.\w+)+(?![\w.]*\()")  # as R has them, and not a call


@dataclass(frozen=True)
class Sample:
    data: pd.DataFrame  # the columns used
    table: Table  # the whole file
    labels: dict[str, Labels]  # of the columns used, as the command spells them
    notes: list[str]


def named(*names: str | None) -> list[str]:
    return [name for name in names if name]


def read_sample(args: Namespace, formula: str | None, terms: str | None, others: Uses) -> Sample:
    """The input file, for a `formula` with a treatment and further `terms`."""
    numbers = named(*args.outcome, *(args.survival or ()))
    others += Uses(
        numbers=[*numbers, *named(args.sampling_weights, args.base_weights)],
        codes=named(args.cluster, args.strata, *(args.by or ())),
    )
    table, uses = _read_table(args, args.file, args.sheet, formula, named(terms, args.regression), others)
    if args.treated:
        uses += Uses(quoted=[(name, args.treated) for name in uses.arms])
    if args.weights:
        check_format(table, args.weights)
    if not (args.sampling_weights or args.base_weights or args.weight_off):
        _refuse_weight_by(table, args.file, "--sampling-weights")
    for name in args.na if isinstance(args.na, dict) else ():
        check_choice("A column in --na", name, uses.names)

    labels = {}
    codes = {}
    for place, name in used_columns(table, uses).items():
        if own := table.value_labels.get(table.columns.column_names[place]):
            labels[name] = own
            codes[name] = table.columns[place].drop_null().unique().sort().to_pylist()
    labelled_arms = [name for name in uses.arms if name in labels]
    for name in labelled_arms:
        compares_all = args.command == "calibrate" or args.estimand.upper() == "ATE"
        check_treated(name, codes[name], labels[name], args.treated, compares_all)

    data, table = _for_analysis(args, table, uses)
    notes = [
        f"{name} is used as its codes: {', '.join(with_label(code, labels[name]) for code in codes[name])}."
        for name in numbers
        if len(codes.get(name, ())) == 2
    ]
    return Sample(data, table, labels, notes)


def read_targets(args: Namespace) -> tuple[Any, Uses]:
    """A calibration's targets, and the columns of the sample that they name."""
    if args.population:
        own = Uses(numbers=named(args.population_weights))
        table, uses = _read_table(args, args.population, None, None, [args.formula], own)
        if not (args.population_weights or args.weight_off):
            _refuse_weight_by(table, args.population, "--population-weights")
        population, _ = _for_analysis(args, table, uses)
        if args.population_weights and not args.population_rows:
            # Whether its rows are cells may show only in a column that the formula does not use.
            for place, name in names_for(table, uses.names).items():
                if name not in population:
                    population[name] = table.columns[place].to_numpy()
        return population, Uses()
    try:
        targets = tomllib.loads(args.targets.read_text(encoding="utf-8-sig"))
    except (tomllib.TOMLDecodeError, UnicodeError) as error:
        raise DataError(f"{args.targets} is not TOML in UTF-8: {error}") from None
    if not targets:
        raise DataError(f"{args.targets} has no targets. Write one a line, as in: age = 50")

    # Only the header tells a crossed margin from a name with a colon, and a level of --by from a column.
    crossed = [name for key in targets if ":" in key for name in (key, *columns_of(key, ()))]
    header: list[str] = []
    if wanted := [*(args.by or ()), *crossed]:
        header = read_table(args.file, wanted, args.encoding, args.sheet).columns.column_names
    keys = {spelling(name) for key in targets for name in columns_of(key, header)}
    stated = list(targets.items())
    if args.by and keys.isdisjoint(map(spelling, header)):
        stated = [item for level in targets.values() if isinstance(level, dict) for item in level.items()]
    margins = [name for key, given in stated if is_margin(given) for name in columns_of(key, header)]
    return targets, Uses(numbers=[key for key, given in stated if not is_margin(given)], codes=margins)


def _for_analysis(args: Namespace, table: Table, uses: Uses) -> tuple[pd.DataFrame, Table]:
    data, table = for_analysis(table, uses, args.decimal, args.outliers, args.na, args.missing)
    for notice in table.notices:
        print(notice, file=sys.stderr)
    return data, table


def _refuse_weight_by(table: Table, path: Path, option: str) -> None:
    """SPSS counts a row as that many rows, though people mostly put sampling weights there. The two differ in se."""
    if name := table.weighted_by:
        raise DataError(
            f"{path} was saved with WEIGHT BY {name}. If those are sampling weights, pass {option} "
            f"{shlex.quote(name)}. If they count identical rows, write out each row that many times. "
            "To ignore them, pass --weight-off."
        )


def _read_table(
    args: Namespace, path: Path, sheet: str | None, formula: str | None, models: list[str], others: Uses
) -> tuple[Table, Uses]:
    """The formulas' names find the header, and the header settles what a dot in a formula stands for."""
    formulas = named(formula, *models)

    def uses(columns: Sequence[str]) -> Uses:
        header = pd.DataFrame(columns=columns)
        found = others
        for model in formulas:
            if model not in (formula, args.regression):  # it has only a right side
                found += of_factors(parse(f"_ ~ {right_side(model)}", header).factors)
                continue
            parsed = parse(model, header)
            found += of_factors(parsed.factors)
            left = parsed.treatment
            if left.code:
                found += of_factors([left])
            elif model == formula and args.estimand.lower() != "dose":
                found += Uses(arms=left.columns)
            else:
                found += Uses(numbers=left.columns)
        return found

    wanted = uses(["(every column)", *_DOTTED_NAME.findall(" ".join(formulas))]).names
    table = read_table(path, wanted, args.encoding, sheet)
    return table, uses(list(names_for(table, wanted).values()))
