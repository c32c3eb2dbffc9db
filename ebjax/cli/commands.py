"""What each command does. It returns what to print: text, or for `--json` one object."""

import re
import sys
import tomllib
from argparse import Namespace
from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import pandas as pd

import ebjax
from ebjax import statistics
from ebjax.cli import records
from ebjax.cli.meanings import Uses, for_analysis, names_for
from ebjax.cli.reading import read_table
from ebjax.cli.table import Table
from ebjax.cli.writing import check_format, check_outputs, write_weights
from ebjax.errors import DataError, listing
from ebjax.fitting.primer import worked_examples
from ebjax.frames.columns import incomplete_rows, spelling
from ebjax.frames.formula import Factor, parse
from ebjax.frames.targets import columns_of, is_margin
from ebjax.report.summary import Summary

_WEIGHTING = (
    "sampling_weights",
    "base_weights",
    "tolerance",
    "max_weight",
    "min_weight",
    "ratio_bounds",
    "by",
    "missing",
    "outliers",
    "solver",
)


def demo(args: Namespace) -> Any:
    fit = ebjax.balance(ebjax.datasets.nhefs(), ebjax.datasets.NHEFS_FORMULA)
    effect, asymptotic = fit.effect("wt82_71"), fit.effect("wt82_71", variance="asymptotic").se
    if args.json:
        return _output(args, fit, effect) | {"asymptotic_se": asymptotic}
    return (
        "Does quitting smoking (qsmk) cause weight gain (wt82_71, in kg)? 1,566 smokers in NHEFS.\n\n"
        f"{_output(args, fit, effect)}\nWithout that correction, as R reports it, it is {asymptotic:.3f}."
    )


def balance(args: Namespace) -> Any:
    check_outputs([args.file], [args.weights, args.report])
    outcome = _outcome(args, "sensitivity", "report", "adjust", "observed")
    data, table = _read(args, args.formula, args.adjust, Uses())
    names = "treated", "moments", "interactions", "quantiles", "trim", "dose_moments", *_WEIGHTING
    observed = ~_gaps(args, data) if args.observed else None
    fit = ebjax.balance(data, args.formula, args.estimand, observed=observed, **_given(args, *names))

    options = _given(args, "cluster", "strata", "scale", "adjust", "level", "variance")
    effect = None if outcome is None else fit.effect(outcome, **options)
    bootstrap = fit.bootstrap(outcome, **resampling, **options) if (resampling := _resampling(args)) else None
    analyses = {}
    if args.sensitivity and effect is not None:
        plan = {"replicates": args.bootstrap or 0, "seed": args.seed}
        analyses = {
            (getattr(one, "name", one), contrast): fit.sensitivity(one, contrast=contrast, **plan, **options)
            for one in (outcome if isinstance(outcome, list) else [outcome])
            for contrast in effect._question.contrasts
        }
    output = _output(args, fit, effect, bootstrap, analyses)
    if args.report:
        fit.report(outcome, args.report, **resampling, **options)
    _write_weights(args, table, fit.weights)
    return output


def calibrate(args: Namespace) -> Any:
    check_outputs([args.file, args.targets or args.population], [args.weights, args.report])
    outcome = _outcome(args, "treatment", "versus", "mean_by")
    if args.bootstrap is not None and args.versus:
        raise DataError("A published comparator cannot be resampled. Use --bootstrap or --versus, not both.")
    if bool(args.population) != bool(args.formula):
        raise DataError('--population and --formula go together, as in --formula "~ age + C(sex)".')
    targets, stated = _read_targets(args)
    stated += Uses(codes=args.mean_by or (), arms=_named(args.treatment))
    data, table = _read(args, None, args.formula, stated)
    fit = ebjax.calibrate(
        data, targets, **_given(args, "total", "formula", "population_weights", *_WEIGHTING)
    )

    options = _given(args, "cluster", "strata", "level", "variance") | (
        {"by": args.mean_by} if args.mean_by else {}
    )
    effect = None
    if args.treatment or args.versus:
        options |= _given(args, "treatment", "treated", "scale")
        effect = fit.effect(outcome, versus=args.versus, **options)
    elif args.scale not in (None, "difference"):
        raise DataError("--scale is for a comparison: give --treatment or --versus.")
    elif outcome is not None:
        effect = fit.mean(outcome, **options)
    bootstrap = fit.bootstrap(outcome, **resampling, **options) if (resampling := _resampling(args)) else None
    output = _output(args, fit, effect, bootstrap)
    if args.report:
        fit.report(outcome, args.report, **_given(args, "versus"), **resampling, **options)
    _write_weights(args, table, fit.weights)
    return output


def _read_targets(args: Namespace) -> tuple[Any, Uses]:
    """The targets, and the columns of the sample that they name."""
    if args.population:
        own = Uses(numbers=_named(args.population_weights))
        table, uses = _read_table(args, args.population, None, None, [args.formula], own)
        return for_analysis(table, uses, args.decimal, args.outliers == "keep")[0], Uses()
    try:
        targets = tomllib.loads(args.targets.read_text(encoding="utf-8-sig"))
    except (tomllib.TOMLDecodeError, UnicodeError) as error:
        raise DataError(f"{args.targets} is not TOML in UTF-8: {error}") from None
    if not targets:
        raise DataError(f"{args.targets} has no targets. Write one a line, as in: age = 50")
    header: list[str] = []
    if wanted := [
        *(args.by or ()),
        *(name for key in targets if ":" in key for name in (key, *columns_of(key, ()))),
    ]:
        header = read_table(args.file, wanted, args.encoding, args.sheet).columns.column_names
    known = set(map(spelling, header))
    by_level = args.by and not any(
        spelling(name) in known for key in targets for name in columns_of(key, header)
    )
    stated = (
        [item for one in targets.values() if isinstance(one, dict) for item in one.items()]
        if by_level
        else list(targets.items())
    )
    margins = [name for key, given in stated if is_margin(given) for name in columns_of(key, header)]
    return targets, Uses(numbers=[key for key, given in stated if not is_margin(given)], codes=margins)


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


def _resampling(args: Namespace) -> dict[str, Any]:
    return {} if args.bootstrap is None else {"replicates": args.bootstrap, **_given(args, "seed", "kind")}


def _outcome(args: Namespace, *needing: str) -> Any:
    """What is asked for: a name, a list of them, a statistic or nothing. `needing` are options that need one."""
    names = list(dict.fromkeys(args.outcome))
    if args.report and args.report.suffix.lower() not in (".html", ".htm"):
        raise DataError(f"--report writes a web page, so {args.report} should end in .html.")
    if sum(map(bool, [names, args.survival, args.regression])) > 1 or (args.at and args.up_to is not None):
        raise DataError(
            "Ask for one thing: --outcome, --regression, or --survival alone or with --at or --up-to."
        )
    if (args.family and not args.regression) or (args.up_to is not None and not args.survival):
        raise DataError("--family needs --regression, and --up-to needs --survival.")
    at = args.at and (args.at[0] if len(args.at) == 1 else args.at)
    if args.survival:
        time, event = args.survival
        if args.up_to is not None:
            return statistics.rmst(time, event, args.up_to)
        return statistics.hazard_ratio(time, event) if at is None else statistics.survival(time, event, at)
    if at is not None:
        if len(names) != 1:
            raise DataError("--at needs --survival, or a dose and one --outcome.")
        return statistics.dose_response(names[0], at)
    if args.regression:
        return statistics.regression(args.regression, args.family or "gaussian")
    for name in (*needing, "bootstrap", "cluster", "strata") if not names else ():
        if getattr(args, name) not in (None, False):
            raise DataError(f"--{name.replace('_', '-')} needs an --outcome.")
    return names[0] if len(names) == 1 else names or None


def _named(*names: str | None) -> list[str]:
    return [name for name in names if name]


def _read(
    args: Namespace, formula: str | None, terms: str | None, others: Uses
) -> tuple[pd.DataFrame, Table]:
    """The input file, for a `formula` with a treatment and further `terms`."""
    design = _named(args.cluster, args.strata)
    others += Uses(
        numbers=_named(*args.outcome, *(args.survival or ()), args.sampling_weights, args.base_weights),
        codes=[*design, *(args.by or ())],
        quoted=_named(args.treated),
    )
    table, uses = _read_table(args, args.file, args.sheet, formula, _named(terms, args.regression), others)
    if args.weights:
        check_format(table, args.weights)
    data, table = for_analysis(table, uses, args.decimal, args.outliers == "keep")
    if args.missing == "drop":
        gaps = incomplete_rows(data, design) | (
            False if getattr(args, "observed", False) else _gaps(args, data)
        )
        if gaps.any():
            print(f"Dropped {gaps.sum():,} rows with a missing outcome or cluster.", file=sys.stderr)
            data = data[~gaps]
    return data, table


def _read_table(
    args: Namespace, path: Path, sheet: str | None, formula: str | None, models: list[str], others: Uses
) -> tuple[Table, Uses]:
    """The formulas' names find the header, and the header settles what a dot in a formula stands for."""
    text = " ".join(_named(formula, *models))

    def uses(columns: Sequence[str]) -> Uses:
        header, found = pd.DataFrame(columns=columns), others
        for model in _named(formula, *models):
            right = model.rpartition("~")[2]
            parsed = parse(model if model in (formula, args.regression) else f"_ ~ {right}", header)
            found += _factor_uses(parsed.factors)
            if model in (formula, args.regression):
                left, arms = parsed.treatment, model == formula and args.estimand.lower() != "dose"
                found += Uses(**{"computed" if left.code else "arms" if arms else "numbers": left.columns})
        return found + Uses(quoted=[quoted for _, quoted in re.findall(r"""(['"])(.*?)\1""", text)])

    wanted = uses(["(every column)", *re.findall(r"\b[^\W\d]\w*(?:\.\w+)+(?![\w.]*\()", text)]).names
    table = read_table(path, wanted, args.encoding, sheet)
    return table, uses(list(names_for(table, wanted).values()))


def _factor_uses(factors: list[Factor]) -> Uses:
    return Uses(
        covariates=[one.columns[0] for one in factors if not one.code and not one.categorical],
        computed=[name for one in factors if one.code for name in one.columns],
        codes=[one.columns[0] for one in factors if not one.code and one.categorical],
    )


def _gaps(args: Namespace, data: pd.DataFrame) -> Any:
    """The rows in which what is asked for is missing."""
    model = parse(args.regression, data) if args.regression else None
    together = [*model.treatment.columns, *model.covariates] if model else args.survival or []
    first, *others = (
        incomplete_rows(data, names) for names in [[name] for name in args.outcome] or [together]
    )
    if any((gap != first).any() for gap in others):
        raise DataError(
            f"The outcomes {listing(args.outcome)} are missing in different rows, so dropping one's gaps "
            "would move another's estimate. Run the command once for each --outcome."
        )
    return first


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
