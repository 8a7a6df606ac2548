"Checks come from one registry, whatever runs them, and one that crashes is named."

import logging
import threading
import warnings

import pytest
from fastai.callback.core import Callback
from fastai.callback.progress import CSVLogger, ProgressCallback
from kit import codes, make, with_cell

from fastai_guard import Finding
from fastai_guard._core.base.codes import CODES, causes_of
from fastai_guard._core.checks import registry
from fastai_guard._core.checks.registry import Setup

WAYS = {
    "fit": lambda learn: learn.fit(1) or learn.guard.findings,
    "sweep": lambda learn: (learn.safe_lr_find(num_it=8, suggest_funcs=None, show_plot=False), learn.guard.findings)[1],
    "diagnose": lambda learn: list(learn.diagnose()),
}


@pytest.fixture
def check(monkeypatch):
    monkeypatch.setattr(registry, "CHECKS", dict(registry.CHECKS))
    yield registry.check
    registry._checks_at.cache_clear()


@pytest.mark.parametrize("way", WAYS)
def test_a_new_check_runs_everywhere(check, way):
    @check("unshuffled")
    def trial(at: Setup):
        yield Finding("unshuffled", "warning", "A trial.")

    assert "A trial." in [finding.message for finding in WAYS[way](make())]


@pytest.mark.parametrize("way", WAYS)
def test_a_check_that_crashes_is_named_and_stops_nothing(check, way):
    @check("unshuffled")
    def broken(at: Setup):
        yield 1 / 0

    [finding] = [finding for finding in WAYS[way](make()) if finding.code == "unexplained"]
    assert (finding.severity, finding.evidence["check"]) == ("warning", "broken") and "unshuffled" in finding.message


def test_no_code_is_its_own_cause():
    assert not [code for code in CODES if code in causes_of(code)]


def test_diagnose_leaves_the_warning_filters_alone_in_threads():
    filters, same = warnings.filters, []
    learn = make(cbs=[Callback(after_pred=lambda _: same.append(warnings.filters is filters))])
    thread = threading.Thread(target=learn.diagnose)
    thread.start()
    thread.join()
    assert same and all(same)


def test_the_last_line_outlasts_a_csv_logger(capsys):
    learn = make(xy=with_cell(float("nan"))).add_cbs([ProgressCallback(), CSVLogger()])
    learn.logger = print
    for _ in range(2):
        learn.fit(1)
        assert "skipped 1 batch out of 8" in capsys.readouterr().out.splitlines()[-1]
    assert codes(learn) == {"nonfinite-input"} and "GuardCB" not in learn.csv_logger.read_log().to_string()


def test_the_logger_prints_nothing_by_itself():
    assert [type(handler) for handler in logging.getLogger("fastai_guard").handlers][:1] == [logging.NullHandler]
