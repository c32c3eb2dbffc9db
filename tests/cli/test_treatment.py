"""The sign of an effect follows the arm that the user means, and the output says which that is."""

import re
import shlex

import pyreadstat
import pytest

import ebjax
from ebjax.cli.main import main
from tests.cases import SMALL
from tests.cli.test_commands import DATA, balance, expected


def save(labels, treated, control, data=DATA):
    coded = data.assign(d=data.d.map({1: treated, 0: control}))
    pyreadstat.write_sav(coded, "data.sav", variable_value_labels={"d": labels})


def remedies(message):
    return [shlex.split(one) for one in message.partition("Say which is treated: ")[2].split(" or ")]


@pytest.mark.parametrize(
    ("labels", "treated", "control"),
    [
        ({1: "Yes", 2: "No"}, 1, 2),
        ({0: "Treated", 1: "Control"}, 0, 1),
        ({0: "Smoker", 1: "Non-smoker"}, 0, 1),
        ({0: "Drug X", 1: "Placebo"}, 0, 1),
        ({0: "Treated", 1: "Not treated"}, 0, 1),
        ({0: "ja", 1: "nein"}, 0, 1),
        ({1: "women's group", 2: "-"}, 1, 2),
        ({1: "1", 2: "0"}, 1, 2),
    ],
)
def test_advice_shows_the_labels_and_leads_to_the_right_sign(ebjax_on, labels, treated, control):
    save(labels, treated, control)
    message = ebjax_on("data.sav")
    assert all(f"{code} ({label})" in message for code, label in labels.items())
    by_label, other = remedies(message)
    result = ebjax_on("data.sav", *by_label)
    assert result["estimate"] == expected() and result["treated"] == labels[treated]
    assert ebjax_on("data.sav", *other)["treated"] == labels[control]
    assert ebjax_on("data.sav", "--treated", str(treated))["estimate"] == expected()


@pytest.mark.parametrize(
    "labels", [{0: "No", 1: "Yes"}, {0: "Treatment as usual", 1: "CBT"}, {0: "Drug A", 1: "Drug B"}]
)
def test_labels_that_agree_need_no_option(ebjax_on, labels):
    save(labels, 1, 0)
    result = ebjax_on("data.sav")
    assert result["estimate"] == expected()
    assert result["notes"][0] == f"Treated: d = 1 ({labels[1]}). Compared with: d = 0 ({labels[0]})."


def test_one_label_is_enough_to_contradict(ebjax_on):
    save({1: "Control"}, 0, 1)
    assert remedies(ebjax_on("data.sav")) == [["--treated", "0"], ["--treated", "Control"]]


def test_the_summary_and_the_report_name_the_treated_arm(ebjax_on, tmp_path, capsys):
    save({1: "Yes", 2: "No"}, 1, 2)
    assert "1 (Yes), 2 (No)" in ebjax_on("data.sav", "--treated", "3")
    assert main(["balance", "data.sav", *balance(SMALL)[1:], "--treated", "2", "--report", "r.html"]) == 0
    for output in capsys.readouterr().out, (tmp_path / "r.html").read_text("utf-8"):
        assert "Treated: d = 2 (No). Compared with: d = 1 (Yes)." in output


def test_a_regression_keeps_the_sign(ebjax_on):
    save({1: "Yes", 2: "No"}, 1, 2)
    command = "balance", "--formula", SMALL, "--regression", "y ~ d"
    assert ebjax_on("data.sav", "--treated", "1", command=command)["estimate"]["d[1]"] == expected()
    assert ebjax_on("data.sav", "--treated", "Yes", command=command)["estimate"]["d[Yes]"] == expected()


def test_a_calibrations_treatment_is_checked_too(ebjax_on, tmp_path):
    (tmp_path / "targets.toml").write_text("a = 42")
    save({0: "Treated", 1: "Control"}, 0, 1)
    command = "calibrate", "--targets", "targets.toml", "--outcome", "y", "--treatment", "d"
    result = ebjax_on("data.sav", *remedies(ebjax_on("data.sav", command=command))[0], command=command)
    assert result["estimate"] == pytest.approx(ebjax.calibrate(DATA, {"a": 42}).effect("y", "d").estimate)
    assert result["treated"] == "Treated"


def test_three_labelled_arms(ebjax_on):
    data = DATA.assign(d=1 + DATA.index % 3)
    pyreadstat.write_sav(data, "data.sav", variable_value_labels={"d": {1: "p", 2: "q", 3: "r"}})
    assert re.search(r"1 \(p\), 2 \(q\), 3 \(r\).*--estimand ATE", ebjax_on("data.sav"))
    assert ebjax_on("data.sav", "--estimand", "ATE")["notes"][0] == "The arms are d = 1 (p), 2 (q), 3 (r)."


def test_a_label_is_meant_only_for_the_column_that_it_is_compared_with(ebjax_on):
    labels = {name: {0: "no", 1: "yes"} for name in ("d", "c", "high")}
    data = DATA.assign(high=1 * (DATA.b > 8))
    pyreadstat.write_sav(data, "data.sav", variable_value_labels=labels)
    right = ebjax.balance(data, "d ~ a + b + I(c * high)").effect("y").estimate
    command = balance("d ~ a + b + I((c == 'yes') & (high == 1))")
    for more in [], ["--treated", "yes"]:
        assert ebjax_on("data.sav", *more, command=command)["estimate"] == pytest.approx(right)


def test_a_labelled_outcomes_codes_are_shown(ebjax_on):
    data = DATA.assign(y=2 - (DATA.y > 5))
    pyreadstat.write_sav(data, "data.sav", variable_value_labels={"y": {1: "Yes", 2: "No"}})
    assert "y is used as its codes: 1 (Yes), 2 (No)." in ebjax_on("data.sav")["notes"]
