"""What each command does. It returns what to print: text, or for `--json` one object."""

import re
import sys
import tomllib
from argparse import Namespace
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import pandas as pd

import ebjax
from ebjax.api.primer import worked_examples
from ebjax.cli import records
from ebjax.cli.reading import EVERY_COLUMN, Table, format_of, read_table
from ebjax.cli.writing import check_outputs, with_weights, write_table
from ebjax.errors import DataError
from ebjax.frames.columns import incomplete_rows, spelling
from ebjax.frames.formula import Formula, parse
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
    formula = _parse_unseen(args.formula)
    adjusters = _parse_unseen(f"_ ~ {args.adjust.rpartition('~')[2]}").covariates if args.adjust else []
    treatment = formula.treatment.columns[0]
    computed = [name for factor in formula.factors if factor.code for name in factor.columns]
    table, data = _read(
        args, [*formula.treatment.columns, *formula.covariates, *adjusters, args.by], computed, treatment
    )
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
    table, data = _read(
        args,
        [*targets, args.treatment],
        [name for name in targets if not is_margin(targets[name])],
        args.treatment,
    )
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


def _parse_unseen(formula: str) -> Formula:
    """The formula before its file has been read, for the names in it."""
    dotted = re.findall(r"\b[^\W\d]\w*(?:\.\w+)+(?![\w.]*\()", formula)
    return parse(formula, pd.DataFrame(columns=[EVERY_COLUMN, *dotted]))


def _read(
    args: Namespace, names: Sequence[str | None], computed: Sequence[str], treatment: str | None
) -> tuple[Table, pd.DataFrame]:
    """`computed` are the covariates that enter arithmetic, and so are read by their codes if labelled."""
    if args.weights:
        format_of(args.weights)
    numeric = [name for name in (*args.outcome, args.sampling_weights, args.base_weights, *computed) if name]
    wanted = list(dict.fromkeys(name for name in (*names, args.cluster, *numeric) if name))
    table = read_table(args.file, wanted, args.encoding, args.decimal, args.sheet)
    # So is a labelled treatment, unless --treated gives one of the labels.
    labels = {spelling(label) for one in table.value_labels.values() for label in one.values()}
    if treatment and (args.treated is None or spelling(args.treated) not in labels):
        numeric.append(treatment)
    data = table.for_analysis(wanted, numeric)
    data.index += 1  # messages count rows from 1
    if args.missing == "drop":
        needed = [name for name in (*args.outcome, args.cluster) if name]
        if (unknown := incomplete_rows(data, needed)).any():
            print(f"Dropped {unknown.sum():,} rows with a missing outcome or cluster.", file=sys.stderr)
            data = data[~unknown]
    return table, data


def _write_weights(args: Namespace, table: Table, weights: pd.Series) -> None:
    if args.weights:
        weighted, name = with_weights(table, weights.reindex(table.frame.index + 1, fill_value=0.0))
        write_table(weighted, args.weights)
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
    prepared = fit._solved.prepared
    about = {
        "rows": len(prepared.rows),
        "categories": list(prepared.encoding.levels),
        "notes": fit._all_notes(),
    }
    return record | {"ess": fit.ess, "balance": fit.balance_table(), **about}
