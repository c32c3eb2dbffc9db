"""Judge many cases, in several processes."""

import itertools
import multiprocessing
import time
from collections import Counter
from collections.abc import Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor

import jax

from bench.options_oracle.cases import QUESTIONS_A_FIT, draw_case
from bench.options_oracle.compare import Verdict, judge
from ebjax.runtime import programs


def main(numbers: Iterable[int] = range(1000), jobs: int = 2, verbose: bool = False) -> None:
    """Print each failure and the counts, and exit with status 1 if any case failed."""
    started = time.perf_counter()
    counts = Counter()
    for verdict in _verdicts(numbers, jobs):
        counts[verdict.outcome] += 1
        if verbose or verdict.outcome == "failed":
            print(verdict, flush=True)
    seconds = time.perf_counter() - started
    print(
        f"{counts['agreed']} agreed, {counts['refused']} refused and {counts['failed']} failed in {seconds:.0f} s"
    )
    if counts["failed"]:
        raise SystemExit(1)


def _verdicts(numbers: Iterable[int], jobs: int) -> Iterator[Verdict]:
    by_fit = [list(same) for _, same in itertools.groupby(numbers, lambda number: number // QUESTIONS_A_FIT)]
    context = multiprocessing.get_context("spawn")  # JAX's threads do not survive a fork
    with ProcessPoolExecutor(jobs, context, _compile_quickly) as pool:
        for verdicts in pool.map(_judge_all, by_fit):
            yield from verdicts


def _compile_quickly() -> None:
    """Nearly all of the time goes on compiling programs that run once, on few rows."""
    programs._ALWAYS = programs._ALWAYS | programs._QUICKLY
    jax.config.update("jax_disable_most_optimizations", True)


def _judge_all(numbers: list[int]) -> list[Verdict]:
    verdicts = [judge(draw_case(number)) for number in numbers]
    jax.clear_caches()  # of what `fit.estimator` compiled, which would otherwise pile up
    return verdicts
