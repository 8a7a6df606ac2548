"What release 0.1.0 pickled, and the codes that it had, still work."

import math
import pickle
from pathlib import Path

import pytest
from kit import make, with_cell

from fastai_guard import CheckpointCB, Finding, GuardCB, GuardError, GuardWarning, Report

RELEASED_CODES = """all-frozen nothing-frozen frozen-has-grad optimizer-stale optimizer-incomplete no-gradient
optimizer-disconnected optimizer-state-device optimizer-state-mismatch device-mismatch dtype-mismatch shape-mismatch
empty-loader batch-of-one target-out-of-range invalid-distribution nonfinite-input nonfinite-activation nonfinite-loss
nonfinite-gradient nonfinite-state diverged loss-scale-collapse no-suggestion flat-curve cannot-restore
fit-already-done checkpoint-mismatch checkpoint-damaged checkpoint-failed""".split()


@pytest.fixture
def old():
    return pickle.loads((Path(__file__).parents[1] / "data" / "pickles-0.1.0.pkl").read_bytes())


def test_every_code_can_still_be_ignored():
    assert GuardCB(ignore=RELEASED_CODES).ignore == set(RELEASED_CODES)


def test_each_pickle_has_its_class(old):
    assert list(map(type, old.values())) == [Finding, GuardError, GuardWarning, Report, GuardCB, CheckpointCB]


def test_findings_errors_and_warnings(old):
    assert old["finding"].evidence["items"] == [7] and old["error"].findings == [old["finding"]]
    assert old["error"].code == old["warning"].code == "nonfinite-input" and str(old["error"]) == str(old["finding"])


def test_a_report(old):
    report = old["report"]
    assert [finding.code for finding in report] == ["empty-loader"] and report.bad_items.empty
    assert "empty-loader" in str(report) and "empty-loader" in report._repr_html_()


def test_the_callbacks_still_train(old):
    learn = make(xy=with_cell(math.nan), guard=False, cbs=[old["guard"], old["checkpoint"]])
    learn.fit(1)
    assert list(learn.guard.report.bad_items.position) == [7, 173] and learn.guard.max_bad_batches == 3
    assert [file.name for file in Path("models/run").glob("[0-9]*.pth")] == ["000000008.pth"]


def test_the_evidence_keys_of_a_bad_batch_are_still_given(old):
    learn = make(xy=with_cell(math.nan))
    learn.fit(1)
    assert old["finding"].evidence.keys() <= learn.guard.findings[0].evidence.keys()
