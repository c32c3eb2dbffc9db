"""What each command does. It returns what to print: text, or for `--json` one object."""

import sys
from argparse import Namespace
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import pandas as pd

import ebjax
from ebjax import statistics
from ebjax.cli import gaps, records
from ebjax.cli.answered import AmongAnswered
from ebjax.cli.inputs import Sample, named, read_sample, read_targets
from ebjax.cli.table import Table
from ebjax.cli.treatment import arms_note, treated_level
from ebjax.cli.uses import Uses
from ebjax.cli.writing import check_outputs, write_weights
from ebjax.errors import DataError
from ebjax.fitting.primer import worked_examples
from ebjax.frames.arms import Arms
from ebjax.report.summary import Summary
from ebjax.results.appendix import check_page_path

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
    effect = fit.effect("wt82_71")
    asymptotic = fit.effect("wt82_71", variance="asymptotic").se
    if args.json:
        return _output(args, fit, effect) | {"asymptotic_se": asymptotic}
    return (
        "Does quitting smoking (qsmk) cause weight gain (wt82_71, in kg)? 1,566 smokers in NHEFS.\n\n"
        f"{_output(args, fit, effect)}\nWithout that correction, as R reports it, it is {asymptotic:.3f}."
    )


def balance(args: Namespace) -> Any:
    check_outputs([args.file], [args.weights, args.report])
    outcome = _outcome(args, "sensitivity", "report", "adjust", "observed")
    sample = read_sample(args, args.formula, args.adjust, Uses())
    data = gaps.rows_to_balance(args, sample.data)
    names = "treated", "moments", "interactions", "quantiles", "trim", "dose_moments", *_WEIGHTING
    observed = ~gaps.unanswered(args, data) if args.observed else None
    fit = ebjax.balance(data, args.formula, args.estimand, observed=observed, **_given(args, *names))
    fit = _noted(fit, _about_labels(sample, fit._weighting.prepared.arms))

    options = _given(args, "cluster", "strata", "scale", "adjust", "level", "variance")
    effect = None if outcome is None else fit.effect(outcome, **options)
    bootstrap = fit.bootstrap(outcome, **resampling, **options) if (resampling := _resampling(args)) else None
    analyses = {}
    if args.sensitivity and effect is not None:
        plan = {"replicates": args.bootstrap or 0, "seed": args.seed}
        analyses = {
            (getattr(one, "name", one), contrast): fit.sensitivity(one, contrast=contrast, **plan, **options)
            for one in effect._question.each_outcome
            for contrast in effect._question.contrasts
        }
    output = _output(args, fit, effect, bootstrap, analyses)
    if args.report:
        fit.report(outcome, args.report, **resampling, **options)
    _write_weights(args, sample.table, fit.weights)
    return output


def calibrate(args: Namespace) -> Any:
    check_outputs([args.file, args.targets or args.population], [args.weights, args.report])
    outcome = _outcome(args, "treatment", "versus", "mean_by", "respondents_only")
    compares = bool(args.treatment or args.versus)
    if args.bootstrap is not None and args.versus:
        raise DataError(
            "A published comparator cannot be resampled. Leave out --bootstrap: the interval without it "
            "counts the comparator's standard error."
        )
    if bool(args.population) != bool(args.formula):
        raise DataError('--population and --formula go together, as in --formula "~ age + C(sex)".')
    if args.treated is not None and not args.treatment:
        raise DataError("--treated picks one arm of a --treatment. Name that column too.")
    if args.scale not in (None, "difference") and not compares:
        raise DataError("--scale is for a comparison: give --treatment or --versus.")
    targets, stated = read_targets(args)
    stated += Uses(codes=args.mean_by or (), arms=named(args.treatment))
    sample = read_sample(args, None, args.formula, stated)
    data = gaps.rows_to_calibrate(args, sample.data)
    fit = ebjax.calibrate(
        data,
        targets,
        **_given(args, "total", "formula", "population_weights", "population_rows", *_WEIGHTING),
    )
    fit, notes = gaps.among_answered(args, data, fit)
    fit = _noted(fit, notes + _about_labels(sample, fit._arms(args.treatment, args.treated)))

    options = _given(args, "cluster", "strata", "level", "variance")
    if args.mean_by:
        options["by"] = args.mean_by
    effect = None
    if compares:
        options |= _given(args, "treatment", "treated", "scale")
        effect = fit.effect(outcome, versus=args.versus, **options)
    elif outcome is not None:
        effect = fit.mean(outcome, **options)
    bootstrap = fit.bootstrap(outcome, **resampling, **options) if (resampling := _resampling(args)) else None
    output = _output(args, fit, effect, bootstrap)
    if args.report:
        fit.report(outcome, args.report, **_given(args, "versus"), **resampling, **options)
    _write_weights(args, sample.table, fit.weights)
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


def _resampling(args: Namespace) -> dict[str, Any]:
    return {} if args.bootstrap is None else {"replicates": args.bootstrap, **_given(args, "seed", "kind")}


def _outcome(args: Namespace, *needing: str) -> Any:
    """What is asked for: a name, a list of them, a statistic or nothing. `needing` are options that need one."""
    names = list(dict.fromkeys(args.outcome))
    check_page_path(args.report)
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


def _about_labels(sample: Sample, arms: Arms) -> list[str]:
    """The results show codes, and their signs depend on what those stand for."""
    if len(arms.levels) < 2:
        return sample.notes
    return [arms_note(arms, sample.labels.get(arms.name, {})), *sample.notes]


def _noted[Fitted: (ebjax.Fit, ebjax.Calibration)](fit: Fitted, notes: list[str]) -> Fitted:
    """Its notes go into the summary, the JSON and the report."""
    return replace(fit, _notes=(*notes, *fit._notes))


def _write_weights(args: Namespace, table: Table, weights: pd.Series) -> None:
    if args.weights:
        every_row = weights.reindex(range(1, len(table.columns) + 1), fill_value=0.0)
        name = write_weights(table, every_row.to_numpy(), args.weights)
        print(f"Wrote {args.weights}, with the weights in column {name!r}.", file=sys.stderr)
        if table.weighted_by:
            print(f"It keeps WEIGHT BY {table.weighted_by}. In SPSS, run: WEIGHT BY {name}.", file=sys.stderr)


def _output(args: Namespace, fit: Any, effect: Any, bootstrap: Any = None, analyses: Any = None) -> Any:
    analyses = analyses or {}
    if not args.json:
        return "\n\n".join(map(repr, filter(None, [fit, effect, bootstrap, *analyses.values()])))
    record: dict[str, Any] = {"estimate": None, "se": None, "ci": None}
    if effect is not None:
        record = records.of_effect(effect)
    if bootstrap is not None:
        record["bootstrap"] = records.of_bootstrap(bootstrap)
    if isinstance(fit, AmongAnswered):
        record = records.among_answered(record, by_level=bool(args.mean_by))
    if analyses:
        several = {label: records.of_sensitivity(analysis) for label, analysis in analyses.items()}
        record["sensitivity"] = several if len(several) > 1 else next(iter(several.values()))
    prepared = fit._weighting.prepared
    arms = prepared.arms if effect is None else effect._question.arms
    about = {
        "treated": treated_level(arms) if arms.compared else None,
        "rows": len(prepared.rows),
        "categories": list(prepared.encoding.levels),
        "notes": fit._all_notes(),
    }
    return record | {"ess": fit.ess, "balance": fit.balance_table(), **about}
