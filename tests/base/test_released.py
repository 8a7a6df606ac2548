"What each release pickled, and the codes that it had, still work."

import math
import pickle
import random
from pathlib import Path

import pytest
import torch
from kit import differing, make, weights, with_cell

from fastai_guard import CheckpointCB, Finding, GuardCB, GuardError, GuardWarning, Report, Snapshot

RELEASED_CODES = """all-frozen nothing-frozen frozen-has-grad optimizer-stale optimizer-incomplete no-gradient
optimizer-disconnected optimizer-state-device optimizer-state-mismatch device-mismatch dtype-mismatch shape-mismatch
empty-loader batch-of-one target-out-of-range invalid-distribution nonfinite-input nonfinite-activation nonfinite-loss
nonfinite-gradient nonfinite-state diverged loss-scale-collapse no-suggestion flat-curve cannot-restore
fit-already-done checkpoint-mismatch checkpoint-damaged checkpoint-failed""".split()


def stored(name):
    return pickle.loads((Path(__file__).parents[1] / "data" / f"{name}.pkl").read_bytes())


@pytest.fixture(params=["pickles-1", "pickles-2"])
def old(request):
    return stored(request.param)


def test_every_code_can_still_be_ignored():
    assert GuardCB(ignore=RELEASED_CODES).ignore == set(RELEASED_CODES)


def test_each_pickle_has_its_class(old):
    assert list(map(type, old.values()))[:6] == [Finding, GuardError, GuardWarning, Report, GuardCB, CheckpointCB]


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
    learn = make(xy=with_cell(math.nan), guard=dict(recover=old["guard"].recover))
    learn.fit(1)
    assert old["finding"].evidence.keys() <= learn.guard.findings[0].evidence.keys()


def test_options_crashes_and_bad_items():
    old = stored("pickles-2")
    assert old["guard"].recover and old["checkpoint"].on_change == "restart"
    assert isinstance(old["crash"], GuardError) and isinstance(old["crash"], TypeError)
    assert list(old["data report"].bad_items.position) == [7] and "160 training items" in str(old["data report"])


@pytest.fixture
def snapshots():
    pytest.importorskip("fastai", "2.8.12", "an older fastai cannot be expected to open a newer one's learner")
    return stored("snapshots-2")


def test_a_snapshot_restores_its_learner(snapshots):
    learn, snapshot, then, next_fit = snapshots["taken"].values()
    notes = next(cb for cb in learn.cbs if "table" in vars(cb))
    assert type(snapshot) is Snapshot and differing(weights(learn), then) and notes.array[0] == 9
    for _ in range(2):
        snapshot.restore()
        assert not differing(weights(learn), then)
        assert (notes.array[0], notes.table[7], notes.names) == (0, [7], {"a": {1}})
        assert notes.rng.random() == random.Random(1).random()
        learn.fit(1, 0.05)
        torch.testing.assert_close(weights(learn), next_fit, rtol=2e-3, atol=2e-4)  # another machine wrote it


def test_what_a_rollback_discarded_can_still_be_restored(snapshots):
    learn, discarded, then = snapshots["discarded"].values()
    assert isinstance(discarded, Snapshot) and differing(weights(learn), then)
    discarded.restore()
    assert not differing(weights(learn), then)


def test_new_pickles_name_only_the_package(old):
    assert b"_core" not in pickle.dumps(list(old.values())[:6])
