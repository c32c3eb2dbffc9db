"""What each command does. It returns what to print: text, or for `--json` one object."""

import re
import sys
import tomllib
from argparse import Namespace
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import pandas as pd

import ebjax
from ebjax.cli import records
from ebjax.cli.meanings import Uses, for_analysis, names_for
from ebjax.cli.reading import read_table
from ebjax.cli.table import Table
from ebjax.cli.writing import check_format, check_outputs, write_weights
from ebjax.errors import DataError, listing
from ebjax.fitting.primer import worked_examples
from ebjax.frames.columns import incomplete_rows
from ebjax.frames.formula import parse
from ebjax.frames.targets import is_margin
from ebjax.report.summary import Summary

_WEIGHTING = "sampling_weights", "base_weights", "tolerance", "max_weight", "missing", "outliers", "solver"


def demo(args: Namespace) -> Any:
    fit = ebjax.balance(ebjax.datasets.nhefs(), ebjax.datasets.NHEFS_FORMULA)
    effect, asymptotic = fit.effect("wt82_71"), fit.effect("wt82_71", variance="asymptotic").se
    if args.json:
        return _output(args, fit, effect) | {"asymptotic_se": asymptotic}
    return (
        "Does quitting smoking (qsmk) cause weight gain (wt82_71, in kg)? 1,566 smokers in NHEFS.\n\n"
        f"{_output(args, fit, effect)}\nWithout that correction, as R and Stata report it, it is {asymptotic:.3f}."
    )


def balance(args: Namespace) -> Any:
    check_outputs([args.file], [args.weights, args.report])
    _require_outcome(args, "sensitivity", "report", "adjust")
    if args.report and args.report.suffix.lower() not in (".html", ".htm"):
        raise DataError(f"--report writes a web page, so {args.report} should end in .html.")
    # The formula's names find the header, and the header settles what a dot in the formula stands for.
    dotted = re.findall(r"\b[^\W\d]\w*(?:\.\w+)+(?![\w.]*\()", f"{args.formula} {args.adjust}")
    wanted = _formula_uses(args, ["(every column)", *dotted]).names
    table = read_table(args.file, wanted, args.encoding, args.sheet)
    data, table = _analysed(args, table, _formula_uses(args, list(names_for(table, wanted).values())))
    names = "treated", "moments", "interactions", "quantiles", "by", "trim", *_WEIGHTING
    fit = ebjax.balance(data, args.formula, args.estimand, **_given(args, *names))

    outcome, options = _outcome(args), _given(args, "cluster", "scale", "adjust", "level", "variance")
    resampling = (
        {"replicates": args.bootstrap, **_given(args, "seed", "kind")} if args.bootstrap is not None else {}
    )
    effect = fit.effect(outcome, **options) if args.outcome else None
    bootstrap = fit.bootstrap(outcome, **resampling, **options) if resampling else None
    analyses = {}
    if args.sensitivity and effect is not None:
        analyses = {
            (one, contrast): fit.sensitivity(
                one, replicates=args.bootstrap or 0, seed=args.seed, contrast=contrast, **options
            )
            for one in args.outcome
            for contrast in effect._question.contrasts
        }
    output = _output(args, fit, effect, bootstrap, analyses)
    if args.report:
        fit.report(outcome, args.report, **resampling, **options)
    _write_weights(args, table, fit.weights)
    return output


def calibrate(args: Namespace) -> Any:
    check_outputs([args.file, args.targets], [args.weights])
    _require_outcome(args, "treatment", "versus")
    if args.bootstrap is not None and args.versus:
        raise DataError("A published comparator cannot be resampled. Use --bootstrap or --versus, not both.")
    try:
        targets = tomllib.loads(args.targets.read_text(encoding="utf-8-sig"))
    except (tomllib.TOMLDecodeError, UnicodeError) as error:
        raise DataError(f"{args.targets} is not TOML in UTF-8: {error}") from None
    if not targets:
        raise DataError(f"{args.targets} has no targets. Write one a line, as in: age = 50")
    margins = [name for name in targets if is_margin(targets[name])]
    means = [name for name in targets if name not in margins]
    uses = _with_options(args, Uses(numbers=means, codes=margins, arms=_named(args.treatment)))
    data, table = _analysed(args, read_table(args.file, uses.names, args.encoding, args.sheet), uses)
    fit = ebjax.calibrate(data, targets, **_given(args, "total", *_WEIGHTING))

    outcome, options = _outcome(args), _given(args, "cluster", "level", "variance")
    effect = bootstrap = None
    if args.treatment or args.versus:
        options |= _given(args, "treatment", "treated", "scale")
        effect = fit.effect(outcome, versus=args.versus, **options)
    elif args.scale != "difference":
        raise DataError("--scale is for a comparison: give --treatment or --versus.")
    elif args.outcome:
        effect = fit.mean(outcome, **options)
    if args.bootstrap is not None:
        bootstrap = fit.bootstrap(outcome, args.bootstrap, args.seed, args.kind, **options)
    output = _output(args, fit, effect, bootstrap)
    _write_weights(args, table, fit.weights)
    return output


def examples(args: Namespace) -> Any:
    table = worked_examples()
    note = (
        "Estimates of the ATT by entropy balancing (EBW), propensity weighting (PSW) and matching (PSM) on the "
        "treated share of each cell, and the difference of means (DVR). NaN: the method does not apply, "
        "because there is no common support."
    )
    return table if args.json else Summary("The seven worked examples", [table, note]).text()


def simulate(args: Namespace) -> Any:
    options = _given(
        args, "replicates", "seed", "estimators", "sizes", "designs", "ratios", "variance", "checkpoint"
    )
    if args.study != "hainmueller" and (args.designs or args.ratios):
        raise DataError("--designs and --ratios belong to the hainmueller study.")
    with _connect(args.scheduler) if args.scheduler else nullcontext() as client:
        study = getattr(ebjax.studies, args.study.replace("-", "_"))(client=client, **options)
    return {"summary": study.summary().to_dict("records")} if args.json else repr(study)


def _connect(address: str) -> Any:
    try:
        from distributed import Client
    except ImportError:
        raise DataError(
            '--scheduler needs Dask. In the ebjax folder, run: pip install ".[cluster]"'
        ) from None
    return Client(address)


def _given(args: Namespace, *names: str) -> dict[str, Any]:
    return {name: value for name in names if (value := getattr(args, name)) is not None}


def _outcome(args: Namespace) -> Any:
    return names[0] if len(names := list(dict.fromkeys(args.outcome))) == 1 else names


def _require_outcome(args: Namespace, *names: str) -> None:
    for name in (*names, "bootstrap", "cluster") if not args.outcome else ():
        if getattr(args, name) not in (None, False):
            raise DataError(f"--{name} needs an --outcome.")


def _named(*names: str | None) -> list[str]:
    return [name for name in names if name]


def _formula_uses(args: Namespace, columns: Sequence[str]) -> Uses:
    header = pd.DataFrame(columns=columns)
    formula = parse(args.formula, header)
    factors = formula.factors + (
        parse(f"_ ~ {args.adjust.rpartition('~')[2]}", header).factors if args.adjust else []
    )
    treatment, dose = formula.treatment, args.estimand.lower() == "dose"
    uses = Uses(
        covariates=[one.columns[0] for one in factors if not one.code and not one.categorical],
        numbers=treatment.columns if dose and not treatment.code else (),
        computed=[name for one in (treatment, *factors) if one.code for name in one.columns],
        codes=[one.columns[0] for one in factors if not one.code and one.categorical] + _named(args.by),
        arms=() if dose or treatment.code else treatment.columns,
        quoted=[text for _, text in re.findall(r"""(['"])(.*?)\1""", f"{args.formula} {args.adjust}")],
    )
    return _with_options(args, uses)


def _with_options(args: Namespace, uses: Uses) -> Uses:
    return replace(
        uses,
        numbers=_named(*uses.numbers, *args.outcome, args.sampling_weights, args.base_weights),
        codes=_named(*uses.codes, args.cluster),
        quoted=_named(*uses.quoted, args.treated),
    )


def _analysed(args: Namespace, table: Table, uses: Uses) -> tuple[pd.DataFrame, Table]:
    if args.weights:
        check_format(table, args.weights)
    data, table = for_analysis(table, uses, args.decimal, args.outliers == "keep")
    if args.missing == "drop":
        gaps = [incomplete_rows(data, _named(name, args.cluster)) for name in args.outcome]
        if any((gap != gaps[0]).any() for gap in gaps):
            raise DataError(
                f"The outcomes {listing(args.outcome)} are missing in different rows, so dropping one's gaps "
                "would move another's estimate. Run the command once for each --outcome."
            )
        if gaps and gaps[0].any():
            print(f"Dropped {gaps[0].sum():,} rows with a missing outcome or cluster.", file=sys.stderr)
            data = data[~gaps[0]]
    return data, table


def _write_weights(args: Namespace, table: Table, weights: pd.Series) -> None:
    if args.weights:
        every_row = weights.reindex(range(1, len(table.columns) + 1), fill_value=0.0)
        name = write_weights(table, every_row.to_numpy(), args.weights)
        print(f"Wrote {args.weights}, with the weights in column {name!r}.", file=sys.stderr)


def _output(args: Namespace, fit: Any, effect: Any, bootstrap: Any = None, analyses: Any = None) -> Any:
    analyses = analyses or {}
    if not args.json:
        return "\n\n".join(map(repr, filter(None, [fit, effect, bootstrap, *analyses.values()])))
    record: dict[str, Any] = (
        {"estimate": None, "se": None, "ci": None} if effect is None else records.of_effect(effect)
    )
    if bootstrap is not None:
        record["bootstrap"] = records.of_bootstrap(bootstrap)
    if analyses:
        several = {label: records.of_sensitivity(analysis) for label, analysis in analyses.items()}
        record["sensitivity"] = several if len(several) > 1 else next(iter(several.values()))
    prepared = fit._weighting.prepared
    about = {
        "rows": len(prepared.rows),
        "categories": list(prepared.encoding.levels),
        "notes": fit._all_notes(),
    }
    return record | {"ess": fit.ess, "balance": fit.balance_table(), **about}
