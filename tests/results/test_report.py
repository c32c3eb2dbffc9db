import re
from contextlib import suppress

import matplotlib.pyplot as plt
import numpy as np
from numpy.testing import assert_allclose

import ebjax
from ebjax.files import atomically
from tests.cases import small

ODD = "<script>alert('é') $x^$ \"q\""


def test_the_page_is_self_contained_and_users_text_stays_text(tmp_path):
    data = small().rename(columns={"a": ODD}).set_axis([f"patient {i}" for i in range(240)])
    fit = ebjax.balance(data, f"d ~ `{ODD}` + b + c")
    html = fit.report("y", tmp_path / "report.html", replicates=50)
    assert (tmp_path / "report.html").read_text(encoding="utf-8") == html
    assert "<script" not in html + fit._repr_html_() and "&lt;script&gt;" in html and "patient" not in html
    assert [source[:10] for source in re.findall(r'(?:src|href)="([^"]*)', html)] == ["data:image"] * 5
    assert all(
        heading in html for heading in ("ATT of d on y", "Bootstrap", "Entropy balancing", "Sensitivity")
    )


def test_plots_draw_on_the_axes_given_and_return_them():
    fit = ebjax.balance(small(), "d ~ a + C(c)")
    sens = fit.sensitivity("y")
    for plot in (
        fit.plot_weights,
        lambda ax: fit.plot_covariate("a", ax),
        lambda ax: fit.plot_covariate("c", ax),
        fit.frontier("y").plot,
        sens.plot_rows,
        fit.plot_balance,
    ):
        _, ax = plt.subplots()
        assert plot(ax=ax) is ax and ax.has_data()
        plt.close()
    assert_allclose(np.sort(ax.lines[1].get_xdata()), np.sort(fit.balance_table().smd_before))


def test_a_failed_write_leaves_the_old_file(tmp_path):
    (target := tmp_path / "page.html").write_text("old")
    with suppress(KeyboardInterrupt), atomically(target) as scratch:
        scratch.write_text("half")
        raise KeyboardInterrupt
    assert target.read_text() == "old" and list(tmp_path.iterdir()) == [target]
