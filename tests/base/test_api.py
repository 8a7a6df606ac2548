"The public surface: names, options, warnings, copies and exports."

import copy
import errno
import inspect
import json
import math
import pickle
import subprocess
import sys
import threading
import warnings
from pathlib import Path

import pytest
from apps import build
from fastai.learner import Learner
from kit import body_and_head, codes, differing, fails_with, make, net, weights, with_cell

import fastai_guard
import fastai_guard.all
from fastai_guard import CheckpointCB, GuardCB, GuardError, GuardWarning
from fastai_guard._core.base.codes import CODES


def test_only_the_documented_names_are_public():
    names = {"GuardCB", "CheckpointCB", "Snapshot", "Report", "Finding", "GuardError", "GuardWarning", "explain"}
    assert set(fastai_guard.__all__) == set(fastai_guard.all.__all__) == names
    assert {name for name in vars(fastai_guard) if name[0] != "_"} == names | {"all"}


def test_safe_lr_find_has_the_arguments_of_lr_find():
    stock, safe = (inspect.signature(f).parameters for f in (Learner.lr_find, Learner.safe_lr_find))
    assert [(p.name, p.default) for p in safe.values()] == [(p.name, p.default) for p in stock.values()] + [
        ("cbs", None)
    ]


@pytest.mark.parametrize("code", CODES)
def test_each_code_has_an_entry_that_triggers_it(code):
    for page in (Path(__file__).parents[2] / "nbs" / "faults").glob("*.ipynb"):
        text = "\n".join("".join(cell["source"]) for cell in json.loads(page.read_text(encoding="utf-8"))["cells"])
        if entry := text.partition(f"## {code}\n")[2].partition("\n## ")[0]:
            assert f'"{code}"' in entry
            return
    pytest.fail(f"nbs/faults has no heading '## {code}'")


@pytest.mark.parametrize(
    "options",
    [
        dict(ignore=["nope"]),
        dict(ignore=3),
        dict(on_nonfinite="warn"),
        dict(max_bad_batches=0),
        dict(repair="no"),
        dict(verbose=1),
    ],
)
def test_bad_guard_options(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        GuardCB(**options)


@pytest.mark.parametrize(
    "options",
    [dict(fname=""), dict(fname=None), dict(keep=0), dict(every_steps=0), dict(every_seconds=-1), dict(every=1)],
)
def test_bad_checkpoint_options(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        CheckpointCB(**{"fname": "run"} | options)


@pytest.mark.parametrize(
    "attach",
    [
        lambda learn: learn.add_cb(GuardCB).fit(1),
        lambda learn: learn.fit(1, cbs=GuardCB),
        lambda learn: learn.fit(1, None, None, [GuardCB()]),
        lambda learn: learn.fit_sgdr(1, 1, cbs=GuardCB()),
        lambda learn: learn.fine_tune(1, cbs=[GuardCB]),
        lambda learn: learn.safe_lr_find(cbs=GuardCB),
        lambda learn: learn.add_cb(GuardCB()).freeze(),
        lambda learn: learn.add_cb(GuardCB()).unfreeze(),
    ],
)
def test_every_way_to_attach(attach):
    with fails_with("all-frozen"):
        attach(make(lambda: net().requires_grad_(False), guard=False))


def test_a_guard_for_one_fit_keeps_its_findings_and_leaves():
    learn, guard = make(xy=with_cell(math.nan), guard=False), GuardCB()
    learn.fit_one_cycle(1, cbs=guard)
    assert [f.code for f in guard.findings] == ["nonfinite-input"] and not hasattr(learn, "guard")


def test_the_learners_own_guard_passed_again_stays():
    learn = make()
    learn.fit(1, cbs=learn.guard)
    assert learn.guard in learn.cbs and learn.guard.learn is learn


def test_an_unguarded_learner_fails_as_stock():
    with pytest.raises(IndexError):
        make(lambda: net().requires_grad_(False), guard=False).fit(1)


def test_a_warning_shows_once_in_each_fit_at_the_users_line():
    learn = make(xy=with_cell(math.nan))
    with warnings.catch_warnings(record=True) as shown:
        warnings.simplefilter("default")
        for _ in range(2):
            learn.fit_one_cycle(3)
    ours = [(w.message.code, w.filename) for w in shown if w.category is GuardWarning]
    assert ours == [("nonfinite-input", __file__)] * 2 and len(learn.guard.findings) == 6


def test_findings_are_bounded():
    x, y = with_cell(math.nan, slice(0, 256, 4))
    learn = make(xy=(x, y), dl=dict(bs=2), guard=dict(max_bad_batches=100))
    learn.fit(3)
    *_, last_skip, summary = learn.guard.findings
    assert len(learn.guard.findings) == 100 and last_skip.evidence["step"] > 370 and summary.code == "many-skipped"


def test_errors_and_warnings_survive_pickling():
    with pytest.raises(GuardError) as caught:
        make(xy=with_cell(math.nan), guard=dict(on_nonfinite="raise")).fit(1)
    error = pickle.loads(pickle.dumps(caught.value))
    assert (error.code, error.findings, str(error)) == (caught.value.code, caught.value.findings, str(caught.value))
    assert pickle.loads(pickle.dumps(GuardWarning(error.findings[0]))).code == "nonfinite-input"


def test_ignored_checks_do_nothing():
    def run(guard):
        learn = make(splitter=body_and_head, guard=guard)
        learn.fine_tune(1)
        learn.fine_tune(1)
        return weights(learn)

    assert not differing(run(False), run(dict(ignore=["frozen-has-grad"]))) and differing(run(False), run(True))


def test_a_copy_is_guarded_and_independent():
    learn = make(xy=with_cell(math.nan))
    learn.fit(1)
    other, before = copy.deepcopy(learn), weights(learn)
    other.fit(1)
    assert not differing(before, weights(learn)) and differing(before, weights(other))
    assert (len(learn.guard.findings), len(other.guard.findings)) == (1, 2) and other.guard.learn is other


def test_an_export_loads_without_the_package():
    learn = build("tabular", True, [CheckpointCB("run")])
    learn.safe_lr_find(num_it=20, show_plot=False)
    learn.fit(1)
    opt, cbs = learn.opt, list(learn.cbs)
    learn.export()
    assert learn.opt is opt and list(learn.cbs) == cbs and learn.guard in cbs
    assert b"fastai_guard" not in Path("export.pkl").read_bytes()
    script = (
        "import sys; sys.modules['fastai_guard'] = None; from fastai.learner import *; load_learner('export.pkl').model"
    )
    subprocess.run([sys.executable, "-W", "ignore", "-c", script], check=True)


def test_a_failed_export_keeps_the_learner():
    learn = build("tabular", True)
    learn.fit(1)
    opt, learn.unpicklable = learn.opt, threading.Lock()
    with pytest.raises(TypeError):
        learn.export()
    assert learn.opt is opt and len(learn.dls.train) == 5


def test_inference_is_as_stock():
    def run(guard):
        learn = build("vision", guard, [CheckpointCB("run")] * guard)
        learn.model.requires_grad_(False)
        outputs = [learn.get_preds()[0], learn.tta(n=1)[0], learn.predict(learn.dls.valid_ds[0][0])[2]]
        return learn, ([t.tolist() for t in outputs], list(learn.validate()), learn.summary().partition("Optimizer")[0])

    (_, stock), (learn, guarded) = run(False), run(True)
    assert stock == guarded and not codes(learn) and not Path("models").exists()


def test_reloading_patches_once():
    script = """
import importlib, sys, fastai_guard
from fastai.learner import Learner
from fastai.test_utils import synth_learner
for _ in range(2):
    for name in ("._core.guard.patches.fitting", "._core.guard.patches.loading", "._core.sweep.lr_find", ""):
        importlib.reload(sys.modules["fastai_guard" + name])
for method in (Learner.fit, Learner.lr_find, Learner.load, Learner.__call__):
    assert "_guard_wrapper" in vars(method) and "_guard_wrapper" not in vars(method.__wrapped__)
synth_learner(cbs=fastai_guard.GuardCB).fit(1)
"""
    assert subprocess.run([sys.executable, "-W", "ignore", "-c", script]).returncode == 0


def test_an_explained_crash_keeps_what_the_users_handler_reads():
    with pytest.raises(FileNotFoundError) as caught:
        build("vision", True).predict("missing.png")
    assert isinstance(caught.value, GuardError) and caught.value.code in str(caught.value)
    assert (caught.value.errno, Path(caught.value.filename).name) == (errno.ENOENT, "missing.png")
