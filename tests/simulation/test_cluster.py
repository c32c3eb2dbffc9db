import os
import signal
import threading
import time

import pytest
from distributed import Client, LocalCluster
from numpy.testing import assert_allclose

import ebjax
from tests.cases import SMALL, small
from tests.simulation.model import run


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::ResourceWarning", "ignore::pytest.PytestUnraisableExceptionWarning")
def test_a_cluster_gives_the_same_numbers_though_a_worker_is_killed(tmp_path, optimised):
    options = {"n_workers": 2, "threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": None}
    expected, progress = run(30_000), []
    with LocalCluster(**options, local_directory=tmp_path / "dask") as cluster, Client(cluster) as client:
        victim = next(iter(client.run(os.getpid).values()))

        def kill_midway():
            deadline = time.monotonic() + 120
            while not (saved := list(tmp_path.glob("study/[0-9]*.npy"))) and time.monotonic() < deadline:
                time.sleep(0.005)
            os.kill(victim, signal.SIGKILL)
            progress.append(len(saved))

        killer = threading.Thread(target=kill_midway)
        killer.start()
        study = run(30_000, client=client, checkpoint=tmp_path / "study")
        killer.join()
        fit = ebjax.balance(small(), SMALL)
        assert_allclose(
            fit.bootstrap("y", 500, client=client).estimates, fit.bootstrap("y", 500).estimates, rtol=1e-12
        )
    assert 0 < progress[0] < len(list(tmp_path.glob("study/[0-9]*.npy")))
    assert study.estimates.equals(expected.estimates)
