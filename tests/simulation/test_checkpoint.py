import errno
import json
import re
import shutil
import subprocess
import sys
import time
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import ebjax
from ebjax.inference import intervals
from ebjax.runtime import batch
from ebjax.simulation import planner
from ebjax.simulation.checkpoint import Checkpoint
from tests.simulation.model import difference, draw, run

ROOT = Path(__file__).parents[2]


@pytest.mark.slow
def test_a_killed_study_resumes_to_the_same_numbers(tmp_path, optimised):
    code = f"from tests.simulation.model import run; run(30_000, checkpoint={str(tmp_path)!r})"
    with subprocess.Popen([sys.executable, "-c", code], cwd=ROOT) as process:
        while len(list(tmp_path.glob("[0-9]*.npy"))) < 3 and process.poll() is None:
            time.sleep(0.005)
        process.kill()
    unfinished = ebjax.load_study(tmp_path)
    assert "Unfinished" in repr(unfinished) and 0 < unfinished.summary().replicates.sum() < 4 * 30_000
    damaged, *saved = sorted(tmp_path.glob("[0-9]*.npy"))
    damaged.write_bytes(damaged.read_bytes()[:200])
    stamps = [path.stat().st_mtime_ns for path in saved]
    resumed = run(30_000, checkpoint=tmp_path)
    assert stamps == [path.stat().st_mtime_ns for path in saved]
    assert resumed.estimates.equals(run(30_000).estimates) and ebjax.load_study(tmp_path).summary().equals(
        resumed.summary()
    )


def test_a_checkpoint_refuses_another_study_and_stays_whole(tmp_path):
    def other_draw(key, n, shift):
        return draw(key, n, shift + 0.01)

    run(checkpoint=tmp_path)
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    for change in {"seed": 1}, {"estimators": {"EB": ebjax.estimators.entropy()}}, {"draw": other_draw}:
        with pytest.raises(ebjax.DataError, match="different study"):
            run(checkpoint=tmp_path, **change)
    assert before == {path: path.read_bytes() for path in tmp_path.iterdir()}


def test_a_later_format_is_refused(tmp_path):
    (tmp_path / "study.json").write_text(json.dumps({"format": 99}))
    with pytest.raises(ebjax.DataError, match="format 99"):
        run(checkpoint=tmp_path)


def test_a_stored_checkpoint_of_format_1_opens_whole():
    """The folder was written by the first release. Never regenerate it."""
    study = ebjax.load_study(Path(__file__).with_name("format_1"))
    assert len(study.estimates) == 24 and not study.estimates.isna().any(axis=None)
    again = ebjax.studies.hainmueller([1, 3], [300], [1], ["EB"], replicates=4)
    assert_allclose(study.estimates[["estimate", "se"]], again.estimates[["estimate", "se"]], atol=1e-4)


def test_an_edit_that_changes_few_replicates_is_never_served_the_old_numbers(tmp_path, optimised):
    def edited(key, n, shift):
        sample = draw(key, n, shift)
        return sample._replace(y=sample.y + (sample.x[0, 0] > 2.6) * sample.treated)

    def respelt(key, n, shift):
        return draw(key, n, shift + 0.0 * shift)

    first = run(checkpoint=tmp_path)
    assert 0 < (run(draw=edited).estimates.estimate != first.estimates.estimate).mean() < 0.02
    with pytest.raises(ebjax.DataError, match="now gives other numbers"):
        run(checkpoint=tmp_path, draw=edited)
    assert run(checkpoint=tmp_path, draw=respelt).estimates.equals(first.estimates)
    assert ebjax.load_study(tmp_path).estimates.equals(first.estimates)


def test_format_1_resumes_and_keeps_the_cells_that_are_not_run_again(tmp_path):
    folder = shutil.copytree(Path(__file__).with_name("format_1"), tmp_path / "study")
    before = ebjax.load_study(folder).estimates
    resumed = ebjax.studies.hainmueller([1], [300], [1], ["EB"], replicates=6, checkpoint=folder).estimates
    after = ebjax.load_study(folder).estimates
    assert after.query("design == 1").equals(resumed) and len(resumed) == 18
    assert_array_equal(after.query("design == 3"), before.query("design == 3"))
    later = ebjax.studies.hainmueller([3], [300], [1], ["EB"], replicates=9, checkpoint=folder).estimates
    assert_array_equal(ebjax.load_study(folder).estimates.query("design == 3"), later)


def test_an_old_folder_resumes_though_another_of_its_cells_was_never_begun(tmp_path):
    folder = shutil.copytree(Path(__file__).with_name("format_1"), tmp_path / "study")
    (folder / "1-0-4.npy").unlink()
    for design in 1, 3:
        ebjax.studies.hainmueller([design], [300], [1], ["EB"], replicates=4, checkpoint=folder)
    assert len(ebjax.load_study(folder).estimates.dropna()) == 24


def test_a_failed_write_names_the_path_and_the_cause(tmp_path, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr("numpy.save", full)
    with pytest.raises(ebjax.DataError, match=rf"Cannot write {re.escape(str(tmp_path))}.*No space left"):
        run(checkpoint=tmp_path)


@pytest.mark.slow
def test_processes_that_share_a_new_folder_keep_a_cell_each(tmp_path, optimised):
    # Each waits for the other once it has seen the folder empty.
    code = """
import pathlib, sys, time
from ebjax.simulation.checkpoint import Checkpoint
from tests.simulation.model import run
shift, folder = float(sys.argv[1]), pathlib.Path(sys.argv[2])
def slowly(self, write=Checkpoint._write_manifest):
    (folder.parent / f"ready {shift}").touch()
    for _ in range(30):
        time.sleep(0.1 * (len(list(folder.parent.glob("ready *"))) < 2))
    write(self)
Checkpoint._write_manifest = slowly
run(shifts=[shift], checkpoint=folder)
"""
    folder = tmp_path / "study"
    jobs = [
        subprocess.Popen([sys.executable, "-c", code, shift, folder], cwd=ROOT) for shift in ("0.2", "0.5")
    ]
    assert [job.wait() for job in jobs] == [0, 0]
    found = ebjax.load_study(folder).estimates.sort_values("shift", kind="stable", ignore_index=True)
    assert found.equals(run().estimates)


def test_an_edit_is_refused_though_it_runs_only_a_new_cell(tmp_path):
    def edited(key, n, shift):
        return draw(key, n, shift + 0.01)

    run(shifts=[0.2], checkpoint=tmp_path)
    with pytest.raises(ebjax.DataError, match="now gives other numbers"):
        run(shifts=[0.5], checkpoint=tmp_path, draw=edited)
    run(shifts=[0.5], checkpoint=tmp_path)
    assert ebjax.load_study(tmp_path).estimates.equals(run().estimates)


def test_draws_that_differ_only_in_a_large_array_are_different_studies(tmp_path):
    def adding(extra):
        def drawn(key, n, shift):
            sample = draw(key, n, shift)
            return sample._replace(y=sample.y + jnp.asarray(extra)[:n] * sample.treated)

        return drawn

    options = {"shifts": [0.2], "estimators": {"EB": ebjax.estimators.entropy()}}
    first = run(draw=adding(np.zeros(5000)), checkpoint=tmp_path, **options).estimates
    second = run(draw=adding(np.ones(5000)), **options).estimates
    assert_allclose(second.estimate - first.estimate, 1)
    with pytest.raises(ebjax.DataError, match="now gives other numbers"):
        run(draw=adding(np.ones(5000)), checkpoint=tmp_path, **options)


@pytest.fixture
def computed(monkeypatch):
    """A list that gains the size of each span of replicates that is run."""
    sizes = []
    run_span = batch._run_span
    monkeypatch.setattr(batch, "_run_span", lambda *given: sizes.append(given[1].size) or run_span(*given))
    return sizes


def test_after_an_upgrade_only_a_sample_is_checked_and_only_once(tmp_path, monkeypatch, computed):
    first = run(1000, checkpoint=tmp_path)
    monkeypatch.setattr(planner, "OUR_CODE", "the next release")
    for expected in 2 * 128, 0:
        computed.clear()
        assert run(1000, checkpoint=tmp_path).estimates.equals(first.estimates)
        assert sum(computed) == expected


def test_an_upgrade_that_moves_the_intervals_replaces_them_all(tmp_path, monkeypatch):
    first = run(1000, checkpoint=tmp_path).estimates
    monkeypatch.setattr(planner, "OUR_CODE", "the next release")
    monkeypatch.setattr(intervals, "critical_value", lambda level, freedom: np.full_like(freedom, 3.0))
    run(1000, [0.2], checkpoint=tmp_path)  # as a job array would, one cell before the other
    resumed = run(1000, checkpoint=tmp_path).estimates
    assert resumed.estimate.equals(first.estimate)
    theirs = resumed.query("estimator == 'mine'")
    assert_allclose(theirs.ci_high, theirs.estimate + 3 * theirs.se)
    assert ebjax.load_study(tmp_path).estimates.equals(resumed)


def test_an_edit_of_the_limits_or_the_truth_reaches_cells_that_are_not_run(tmp_path):
    def study(shift, margin, truth):
        def with_truth(key, shift):
            return draw(key, 100, shift)._replace(truth=truth)

        def own(sample, weights):
            return ebjax.Estimate(sample.y[0], 1.0, sample.y[0] - margin, sample.y[0] + margin)

        ebjax.simulate(with_truth, {"own": own}, None, {"shift": [shift]}, 8, checkpoint=tmp_path)

    study(0.2, margin=2.0, truth=1.0)
    study(0.5, margin=1.0, truth=1.0)
    assert_allclose(ebjax.load_study(tmp_path).summary().width, [2, 2])
    with pytest.raises(ebjax.DataError, match="now gives other numbers"):
        study(0.7, margin=1.0, truth=3.0)


def test_a_running_job_keeps_its_saves_when_equivalent_code_opens_the_folder(tmp_path, monkeypatch):
    def job(replicates, shift, estimator):
        return run(replicates, [shift], estimators={"mine": estimator}, checkpoint=tmp_path)

    save = Checkpoint.save

    def after_another_job(*given):
        monkeypatch.undo()
        job(50, 0.5, lambda sample, weights: difference(sample, weights) * 1.0 + 0.0)
        save(*given)

    job(50, 0.2, difference)
    monkeypatch.setattr(Checkpoint, "save", after_another_job)
    job(400, 0.2, difference)
    assert ebjax.load_study(tmp_path).summary().replicates.tolist() == [400, 50]
