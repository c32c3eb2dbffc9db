"""The command line's grammar. Options mirror the Python names."""

import argparse
from pathlib import Path

from ebjax import __version__
from ebjax.cli.values import KeepEvery, choice_or_pairs, number_or_pairs


def parser() -> argparse.ArgumentParser:
    root = argparse.ArgumentParser("ebjax", description="Entropy balancing for causal inference.")
    root.add_argument("--version", action="version", version=f"ebjax {__version__}")
    commands = root.add_subparsers(dest="command", required=True)

    def command(name: str, summary: str) -> argparse.ArgumentParser:
        one = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        one.register("action", None, KeepEvery)  # for every option that names no action of its own
        one.add_argument("--json", action="store_true", help="print one JSON object")
        return one

    command("demo", "The effect of quitting smoking on weight, in the bundled NHEFS data.")

    balance = command("balance", "Balance the groups in a file, and estimate an effect.")
    balance.add_argument("--formula", required=True, help='as in "treat ~ age + C(race)"; it is run as code')
    balance.add_argument("--estimand", default="ATT", help="ATT (the default), ATUT, ATE or dose")
    balance.add_argument("--moments", type=number_or_pairs, default=1, help='highest power: "2" or "age=3"')
    balance.add_argument("--interactions", action="store_true", help="also balance pairwise products")
    balance.add_argument(
        "--quantiles", type=float, nargs="+", metavar="P", help="also balance these quantiles"
    )
    balance.add_argument("--observed", action="store_true", help="keep rows with no outcome in the target")
    balance.add_argument(
        "--dose-moments", type=int, default=1, metavar="M", help="powers of a dose to balance"
    )
    balance.add_argument("--trim", action="store_true", help="drop rows outside common support")
    balance.add_argument("--adjust", metavar="TERMS", help='regression adjustment, as in "age + income"')
    balance.add_argument("--sensitivity", action="store_true", help="say how fragile the estimate is")
    _add_weighting_options(balance)

    calibrate = command("calibrate", "Weight the rows of a file to published figures.")
    target = calibrate.add_mutually_exclusive_group(required=True)
    target.add_argument("--targets", type=Path, metavar="TARGETS.toml")
    target.add_argument("--population", type=Path, metavar="FILE", help="a table of the target's rows")
    calibrate.add_argument("--formula", help='with --population, as in "~ age + C(sex)"; it is run as code')
    calibrate.add_argument("--population-weights", metavar="COLUMN", help="its sampling weights, or counts")
    calibrate.add_argument(
        "--population-rows", choices=["cells", "sample"], help="if the table does not show it"
    )
    calibrate.add_argument(
        "--mean-by", action="append", metavar="COLUMN", help="give means within these levels"
    )
    calibrate.add_argument(
        "--total", type=number_or_pairs, help='what the weights sum to: "9000", or with --by "a=5,b=7"'
    )
    calibrate.add_argument(
        "--respondents-only", action="store_true", help="weight only the rows that have the outcome"
    )
    calibrate.add_argument("--treatment", metavar="COLUMN", help="the sample's own arms")
    calibrate.add_argument(
        "--versus", type=float, nargs=2, metavar=("ESTIMATE", "SE"), help="a published comparator"
    )
    _add_weighting_options(calibrate)

    command("examples", "Compute the primer's seven worked examples.")

    simulate = command("simulate", "Rerun a published Monte Carlo study.")
    simulate.add_argument("study", choices=["hainmueller", "kang-schafer"])
    simulate.add_argument("--replicates", type=int, default=1000)
    simulate.add_argument("--seed", type=int, default=0)
    simulate.add_argument("--estimators", nargs="+", metavar="NAME", help="all, by default")
    simulate.add_argument("--sizes", type=int, nargs="+", metavar="N")
    simulate.add_argument("--designs", type=int, nargs="+", help="hainmueller only")
    simulate.add_argument("--ratios", type=int, nargs="+", help="hainmueller only: controls per treated row")
    simulate.add_argument("--variance", choices=["corrected", "asymptotic"], default="corrected")
    simulate.add_argument("--scheduler", metavar="ADDRESS", help="a Dask scheduler to run on")
    simulate.add_argument(
        "--checkpoint", type=Path, metavar="DIR", help="save to, and resume from, this folder"
    )
    return root


def _add_weighting_options(command: argparse.ArgumentParser) -> None:
    reading = command.add_argument_group("the file")
    reading.add_argument(
        "file",
        type=Path,
        help="text (.csv, .tsv, .txt, or these as .gz), .parquet, .xlsx, .dta, .sav, .sas7bdat or .xpt",
    )
    reading.add_argument("--encoding", help="such as cp1252, if text is not in UTF-8")
    reading.add_argument("--decimal", choices=[".", ","], metavar="MARK", help="if the file does not show it")
    reading.add_argument("--sheet", help="of a workbook")
    reading.add_argument("--missing", choices=["raise", "drop", "indicator"], default="raise")
    reading.add_argument(
        "--na", type=choice_or_pairs("code", "missing"), help='NA among text: "missing" or "region=code"'
    )
    reading.add_argument(
        "--outliers",
        type=choice_or_pairs("raise", "keep"),
        default="raise",
        help='for values such as 9999: "raise", "keep" or "pdays=keep"',
    )
    reading.add_argument("--weight-off", action="store_true", help="ignore a .sav file's WEIGHT BY")

    weights = command.add_argument_group("the weights")
    weights.add_argument(
        "--treated", metavar="LABEL", help="a value or its label; needed unless it is 1 of 0/1"
    )
    weights.add_argument("--sampling-weights", metavar="COLUMN")
    weights.add_argument("--base-weights", metavar="COLUMN")
    weights.add_argument("--tolerance", type=number_or_pairs, default=0.0, help='in SDs: "0.05" or "age=0.1"')
    weights.add_argument("--max-weight", type=float, help="as a multiple of the group's mean weight")
    weights.add_argument("--min-weight", type=float, help="likewise")
    weights.add_argument(
        "--ratio-bounds", type=float, nargs=2, metavar=("LOW", "HIGH"), help="on final over sampling share"
    )
    weights.add_argument(
        "--by", action="append", metavar="COLUMN", help="weight within its levels; may be repeated"
    )
    weights.add_argument("--solver", choices=["newton", "lbfgs"], default="newton")
    weights.add_argument(
        "--weights", type=Path, metavar="OUT", help="write the input with a column of weights"
    )

    effect = command.add_argument_group("the effect")
    effect.add_argument("--outcome", nargs="+", default=[], metavar="COLUMN")
    effect.add_argument("--survival", nargs=2, metavar=("TIME", "EVENT"), help="gives the hazard ratio")
    effect.add_argument("--at", type=float, nargs="+", help="times for survival, or doses for a curve")
    effect.add_argument("--up-to", type=float, metavar="TIME", help="with --survival, the restricted mean")
    effect.add_argument("--regression", metavar="FORMULA", help='an outcome model, as in "y ~ treat * sex"')
    effect.add_argument("--family", choices=["gaussian", "binomial", "poisson"])
    effect.add_argument("--report", type=Path, metavar="OUT.html", help="write a self-contained page")
    effect.add_argument("--cluster", metavar="COLUMN")
    effect.add_argument("--strata", metavar="COLUMN")
    effect.add_argument("--scale", choices=["difference", "ratio", "odds_ratio"])
    effect.add_argument("--level", type=float, default=0.95)
    effect.add_argument("--variance", choices=["corrected", "asymptotic"], default="corrected")
    effect.add_argument("--bootstrap", type=int, metavar="N", help="replicates, each a full refit")
    effect.add_argument(
        "--kind", choices=["bayesian", "multinomial"], default="bayesian", help="of bootstrap"
    )
    effect.add_argument("--seed", type=int, default=0)
