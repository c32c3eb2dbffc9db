"""Every plot draws the figures that it should, under the right labels: they are read back from its artists."""

import jax
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from matplotlib.colors import to_rgb
from matplotlib.contour import ContourSet
from numpy.testing import assert_allclose

import ebjax
from ebjax import statistics
from ebjax.report import inference_plots
from tests.cases import SMALL, small


@pytest.fixture(autouse=True)
def close_figures():
    yield
    plt.close("all")


@pytest.fixture(scope="module")
def data():
    rng = np.random.default_rng(1)
    data = small()
    return data.assign(
        b=16 - data.b,  # lower among the treated, so that imbalances have both signs
        group=np.resize(["p", "q", "r"], 240),
        high=1.0 * (data.y > 5),
        time=np.ceil(rng.exponential(10 + 8 * data.d)),
        died=1.0 * (rng.random(240) < 0.7),
    )


@pytest.fixture(scope="module")
def fit(data):
    return ebjax.balance(data, SMALL)


@pytest.fixture(scope="module")
def cal(data):
    return ebjax.calibrate(data, {"a": 43, "c": 0.6})


@pytest.fixture(scope="module")
def dosed(data):
    return ebjax.balance(
        data.assign(dose=data.y, y=(data.y - 5) ** 2 + data.b), "dose ~ a + c", "dose", dose_moments=2
    )


@pytest.fixture(scope="module")
def sens(fit):
    return fit.sensitivity("y", strengths=[1, 2], sharp=True, replicates=50)


def artist(ax, label):
    """What the legend calls so."""
    assert label in [text.get_text() for text in ax.get_legend().get_texts()]
    handles, labels = ax.get_legend_handles_labels()
    return handles[labels.index(label)]


def ticks(axis):
    """The label at each whole position."""
    return {
        round(label.get_position()[axis.axis_name == "y"]): label.get_text()
        for label in axis.get_ticklabels()
    }


def by_row(ax, line):
    """A line's x values, by the labels of their rows."""
    x, y = line.get_data()
    return {ticks(ax.yaxis)[row]: value for value, row in zip(x, y, strict=True)}


def band(collection):
    """The lower and upper edge of a filled band, by x."""
    corners = pd.DataFrame(collection.get_paths()[0].vertices, columns=["x", "y"])
    return corners.groupby("x").y.agg(["min", "max"])


def rules(ax, axis):
    """Where lines cross the whole plot at one value of this axis: 0 for x, 1 for y."""
    points = [line.get_xydata() for line in ax.lines]
    return [xy[0, axis] for xy in points if xy[:, 1 - axis].tolist() == [0, 1] and xy[0, axis] == xy[1, axis]]


def step_at(line, x):
    assert line.get_drawstyle() == "steps-post"
    return line.get_ydata()[np.searchsorted(line.get_xdata(), x, side="right") - 1]


def test_balance(fit, data):
    ax = fit.plot_balance()
    treated, controls = (data.loc[rows, ["a", "b", "c"]].astype(float) for rows in (data.d, ~data.d))
    deviations = treated.std().mask(treated.columns == "c", treated.std(ddof=0))
    before = (treated.mean() - controls.mean()) / deviations
    assert before["b"] < 0 < before["a"]
    assert by_row(ax, artist(ax, "before")) == pytest.approx(before.to_dict())
    assert by_row(ax, artist(ax, "after")) == pytest.approx(dict.fromkeys("abc", 0), abs=1e-7)
    assert list(ticks(ax.yaxis).values()) == list(before.abs().sort_values(ascending=False).index)
    assert ax.yaxis_inverted() and ax.get_xlabel() == "standardised mean difference"


def test_balance_that_is_inexact(data):
    loose = ebjax.balance(data, SMALL, tolerance=0.1)
    ax = loose.plot_balance()
    assert by_row(ax, artist(ax, "after")) == pytest.approx(loose.balance_table().smd_after.to_dict())


def test_balance_of_a_calibration_and_of_a_dose(cal, dosed, data):
    ax = cal.plot_balance()
    assert by_row(ax, artist(ax, "before"))["a"] == pytest.approx((data.a.mean() - 43) / data.a.std())
    ax = dosed.plot_balance()
    assert by_row(ax, artist(ax, "before"))["a"] == pytest.approx(data.a.corr(data.y))
    assert ax.get_xlabel() == "correlation with the dose"


def assert_histogram(bars, values):
    edges = [*(bar.get_x() for bar in bars), bars[-1].get_x() + bars[-1].get_width() + 1e-9]
    edges[0] -= 1e-9
    heights = [bar.get_height() for bar in bars]
    assert heights == np.histogram(values, edges)[0].tolist() and sum(heights) == len(values)


def test_weights_of_each_reweighted_arm(fit, data):
    assert len(fit.plot_weights().containers) == 1
    both = ebjax.balance(data, SMALL, "ATE")
    ax = both.plot_weights()
    for label, rows in ("controls", ~data.d), ("treated rows", data.d):
        (bars,) = (bars for bars in ax.containers if bars[0] is artist(ax, label))
        assert_histogram(bars, both.weights[rows] / both.weights[rows].mean())
    assert ax.get_xscale() == "log"


def test_weights_of_0_are_counted_in_the_legend(data):
    idle = data.index.isin(data.index[~data.d][:7])
    ax = ebjax.balance(data, SMALL, base_weights=1.0 * ~idle).plot_weights()
    assert artist(ax, "controls (7 more at 0)")
    assert sum(bar.get_height() for bar in ax.containers[0]) == 160 - 7


def weights_by_label(fit, data):
    return {
        "controls, before": 1.0 * ~data.d,
        "controls, after": fit.weights * ~data.d,
        "treated rows": 1.0 * data.d,
    }


@pytest.mark.parametrize("name", ["a", "b"], ids=["continuous", "tied"])
def test_a_numeric_covariate(fit, data, name):
    ax = fit.plot_covariate(name)
    for label, weights in weights_by_label(fit, data).items():
        cuts = data[name][weights > 0]
        expected = [np.average(data[name] <= cut, weights=weights) for cut in cuts]
        assert_allclose(step_at(artist(ax, label), cuts), expected, atol=1 / 2000)
        assert artist(ax, label).get_ydata()[[0, -1]] == pytest.approx([0, 1])
    assert ax.get_xlabel() == name


@pytest.mark.parametrize("name", ["group", "c"], ids=["levels", "two values"])
def test_a_covariate_of_levels(data, name):
    fit = ebjax.balance(data, "d ~ c + group")
    ax = fit.plot_covariate(name)
    for label, weights in weights_by_label(fit, data).items():
        drawn = {ticks(ax.xaxis)[round(bar.get_center()[0])]: bar.get_height() for bar in artist(ax, label)}
        assert drawn == pytest.approx(
            (weights.groupby(data[name].astype(str)).sum() / weights.sum()).to_dict()
        )


def test_frontier(fit):
    frontier = fit.frontier("y", [0.0, 0.1, 0.3])
    table = frontier.table()
    left, right = frontier.plot().figure.axes
    assert_allclose(left.lines[0].get_xydata(), table[["imbalance", "estimate"]])
    assert_allclose(band(left.collections[0]).reset_index(), table[["imbalance", "ci_low", "ci_high"]])
    assert_allclose(right.lines[0].get_xydata(), table[["imbalance", "ess"]])
    assert left.get_ylabel() == "effect on y" and "sample size" in right.get_ylabel()


def assert_intervals(ax, table, across=False):
    """Each row's estimate and limits stand at its label. Returns the labels of those drawn hollow."""
    place, value = (0, 1) if across else (1, 0)
    labels = ticks(ax.xaxis if across else ax.yaxis)
    assert list(labels.values()) == list(map(str, table.index))
    points = [(line, xy) for line in ax.lines if line.get_marker() == "o" for xy in line.get_xydata()]
    assert {labels[xy[place]]: xy[value] for _, xy in points} == pytest.approx(
        table.estimate.rename(str).to_dict()
    )
    segments = np.array(ax.collections[0].get_segments())
    assert segments[:, 0, place].tolist() == list(labels)
    assert_allclose(segments[:, :, value], table[["ci_low", "ci_high"]])
    return [labels[xy[place]] for line, xy in points if line.get_markerfacecolor() == "white"]


def test_effects_on_several_outcomes(fit):
    effect = fit.effect(["a", "y", "time"])
    ax = effect.plot()
    assert assert_intervals(ax, effect.table(), across=True) == ["a"]
    assert rules(ax, 1) == [0]


def test_effects_by_subgroup_on_a_ratio_scale(data):
    effect = ebjax.balance(data, "d ~ a + b", by="c").effect("high", scale="ratio")
    ax = effect.plot()
    assert not assert_intervals(ax, pd.concat([effect.subgroups, effect.table().set_axis(["all"])]))
    assert rules(ax, 0) == [1] and ax.get_ylabel() == "c"


def test_coefficients(fit):
    model = fit.effect(statistics.regression("y ~ d + b"))
    ax = model.plot()
    assert not assert_intervals(ax, model.table())
    assert ax.get_ylabel() == ""


def test_means_have_no_line_of_no_effect(cal):
    means = cal.mean("y", by="group")
    ax = means.plot()
    assert not assert_intervals(ax, means.table())
    assert not rules(ax, 0)


@pytest.mark.parametrize(("asked", "place"), [(None, 0), ("time", 1)])
def test_bootstrap(fit, asked, place):
    bootstrap = fit.bootstrap(["y", "time"], replicates=50)
    row = bootstrap.table().iloc[place]
    ax = bootstrap.plot(asked)
    assert_histogram(ax.containers[0], bootstrap.estimates[:, place])
    assert_allclose(artist(ax, "estimate").get_xdata(), row.estimate)
    assert_allclose([line[0, 0] for line in artist(ax, "interval").get_segments()], [row.ci_low, row.ci_high])
    assert ax.get_xlabel().endswith(row.name)


def kaplan_meier(rows, weights, times):
    deaths = np.unique(rows.time[rows.died == 1])
    hazards = np.array(
        [weights[(rows.time == t) & (rows.died == 1)].sum() / weights[rows.time >= t].sum() for t in deaths]
    )
    return [np.prod(1 - hazards[deaths <= t]) for t in times]


@pytest.mark.parametrize("calibrated", [False, True])
def test_survival(fit, cal, data, calibrated):
    ax = cal.plot_survival("time", "died", "d") if calibrated else fit.plot_survival("time", "died")
    weights = (cal if calibrated else fit).weights
    times = np.arange(0, ax.get_xlim()[1], 0.5)
    for arm, rows in data.groupby("d"):
        curve = artist(ax, f"d = {arm}")
        assert_allclose(step_at(curve, times), kaplan_meier(rows, weights[rows.index], times), atol=1e-9)

        colour = to_rgb(curve.get_color())
        (limits,) = (band(one) for one in ax.collections if tuple(one.get_facecolor()[0, :3]) == colour)
        expected = np.array(kaplan_meier(rows, weights[rows.index], limits.index))
        assert (limits["min"] <= expected + 1e-9).all() and (expected - 1e-9 <= limits["max"]).all()
        assert 0.05 < (limits["max"] - limits["min"]).median() < 0.3

        at_risk = {text.xy[0]: text.get_text() for text in ax.texts if to_rgb(text.get_color()) == colour}
        assert len(at_risk) > 2 and at_risk == {t: str((rows.time >= t).sum()) for t in at_risk}


def test_dose_response(dosed, data):
    ax = dosed.plot_dose_response("y")
    doses, means = artist(ax, "a polynomial of degree 2").get_data()
    polynomial = np.polyfit(data.y, (data.y - 5) ** 2 + data.b, 2, w=np.sqrt(dosed.weights))
    assert_allclose(means, np.polyval(polynomial, doses))
    table = dosed.effect(statistics.dose_response("y", at=list(doses))).table()
    assert_allclose(band(ax.collections[0]), table[["ci_low", "ci_high"]])
    percentiles = np.percentile(data.y, range(1, 100))
    assert_allclose(artist(ax, "percentiles of the dose").get_xdata(), percentiles)
    assert (ax.get_xlabel(), ax.get_ylabel()) == ("dose", "mean of y")


def test_bounds(sens):
    ax = sens.plot_bounds()
    plain, sharp = (band(artist(ax, label)) for label in ("bounds", "sharp bounds"))
    table = sens.grid(list(plain.index))
    assert list(plain.index[[0, -1]]) == [1, 2]
    assert_allclose(plain, table[["low", "high"]])
    assert_allclose(sharp, table[["sharp_low", "sharp_high"]])
    dashed = [line.get_ydata() for line in ax.lines if line.get_linestyle() == "--"]
    assert_allclose(np.transpose(dashed), table[["ci_low", "ci_high"]])
    assert_allclose(artist(ax, "no effect").get_ydata(), 0)


def test_the_bounds_meet_no_effect_at_the_breakdown(fit):
    sens = fit.sensitivity("y", strengths=[1, 1000])
    drawn = band(artist(sens.plot_bounds(), "bounds"))
    assert np.interp(sens.breakdown(), drawn.index, drawn["min"]) == pytest.approx(0, abs=1e-6)


def test_infinite_bounds_fill_the_axes():
    table = pd.DataFrame({"low": [2, 1, -np.inf], "high": [2, 5, np.inf]}, [1.0, 2.0, 3.0])
    ax = inference_plots.bounds(table, 0.0, "effect", None)
    drawn = band(artist(ax, "bounds"))
    assert_allclose(drawn.iloc[:2], table.iloc[:2])
    bottom, top = ax.get_ylim()
    assert drawn["min"][3.0] < bottom < 0 and 5 < top < drawn["max"][3.0]


def test_contour(sens):
    ax = sens.plot_contour()
    grey, no_effect = (one for one in ax.collections if isinstance(one, ContourSet))
    assert no_effect.levels.tolist() == [0] and not np.isclose(grey.levels, 0).any()
    assert sum(0 < level < sens.effect.estimate for level in grey.levels) >= 2
    for lines in grey, no_effect:
        for level, path in zip(lines.levels, lines.get_paths(), strict=True):
            # Near the edges the bias is too curved for straight lines between the grid's points.
            inside = [xy for xy in path.vertices if xy.min() > 0.05 and xy.max() < 0.9]
            adjusted = [sens.effect.estimate - sens.bias(treatment, outcome) for treatment, outcome in inside]
            assert_allclose(adjusted, level, atol=0.005)
    for name, row in sens.benchmarks.iterrows():
        assert_allclose(artist(ax, f"like {name}").get_xydata(), [[row.treatment_r2, row.outcome_r2]])
    assert "treatment" in ax.get_xlabel() and "outcome" in ax.get_ylabel()


def test_rows(sens, data):
    ax = sens.plot_rows(5)
    drawn = {int(ticks(ax.yaxis)[round(bar.get_center()[1])]): bar.get_width() for bar in ax.containers[0]}
    assert list(drawn) == list(sens.rows.abs().nlargest(5).index)
    assert drawn == pytest.approx(sens.rows[list(drawn)].to_dict())
    row, influence = next(iter(drawn.items()))
    fall = sens.effect.estimate - ebjax.balance(data.drop(row), SMALL).effect("y").estimate
    assert influence == pytest.approx(fall, rel=0.25)


@pytest.fixture(scope="module")
def study():
    def draw(key, selection):
        x, luck, noise = jax.random.normal(key, (3, 60))
        treated = luck < selection * x
        return ebjax.Sample(x[:, None], treated, x + treated + noise)

    def difference(sample, row_weights):
        treated, controls = row_weights * sample.treated, row_weights * ~sample.treated
        return treated @ sample.y / treated.sum() - controls @ sample.y / controls.sum()

    def halved(sample, row_weights):
        return difference(sample, row_weights) / 2

    estimators = {"raw": difference, "halved": halved}
    return ebjax.simulate(draw, estimators, truth=1.0, grid={"selection": [0.6, 0.2]}, replicates=20)


@pytest.mark.parametrize(("measure", "reference"), [("bias", [0]), ("coverage", [0.95]), ("mse", [])])
def test_study(study, measure, reference):
    ax = study.plot(measure)
    for estimator, cells in study.summary().groupby("estimator"):
        points, _, (bars,) = artist(ax, estimator).lines
        values, rows = points.get_xydata().T
        assert [ticks(ax.yaxis)[round(row)] for row in rows] == [
            f"selection {one}" for one in cells.selection
        ]
        assert_allclose(values, cells[measure])
        limits = np.array(bars.get_segments())[:, :, 0]
        assert_allclose(
            limits - values[:, None], np.outer(cells[f"{measure}_mcse"], [-1.96, 1.96]), atol=1e-12
        )
    assert rules(ax, 0) == reference and ax.get_xlabel() == measure
