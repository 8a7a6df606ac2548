"Long runs, large objects and a busy notebook: costs stay flat, and nothing is lost."

import contextlib
import copy
import os
import signal
from pathlib import Path

import pytest
from fastai.callback.core import Callback
from kit import body_and_head, calls_between, differing, make, raise_once, weights

from fastai_guard import CheckpointCB, GuardError


def stopped(name="run", step=13, **options):
    return make(
        cbs=[CheckpointCB(name, every_steps=4), raise_once("after_batch", step, KeyboardInterrupt())], **options
    )


def break_off(name="run"):
    with pytest.raises(KeyboardInterrupt):
        stopped(name).fit(3)


def test_ctrl_c_between_the_two_fits_of_fine_tune_then_the_same_call():
    unbroken = make(splitter=body_and_head)
    unbroken.fine_tune(2, 1e-2)
    learn = make(splitter=body_and_head, cbs=[CheckpointCB("run")])
    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(type(learn), "unfreeze", lambda _: signal.raise_signal(signal.SIGINT))
        learn.fine_tune(2, 1e-2)
    learn.fine_tune(2, 1e-2)
    assert max(int(f.stem) for f in Path("models/run").glob("[0-9]*.pth")) == 24
    assert not differing(weights(unbroken), weights(learn))


def test_a_late_epoch_costs_no_more_than_an_early_one():
    counter, calls = calls_between("before_epoch")
    make(dl=dict(bs=256), cbs=[CheckpointCB("run"), counter]).fit(80)
    assert calls[75] < 1.1 * calls[5], (calls[5], calls[75])


@pytest.mark.parametrize("shape", ["chain", "graph"])
def test_a_checkpoint_copes_with_linked_objects(shape):
    class Node:
        pass

    nodes = [Node() for _ in range(1000)]
    for n, node in enumerate(nodes[:-1]):
        node.links = nodes[n + 1] if shape == "chain" else [nodes[(7 * n + k) % 1000] for k in (1, 2, 3)]
    learn = make(cbs=[CheckpointCB("run")])
    learn.model.taxonomy = nodes[0]
    learn.fit(1)
    assert list(Path("models/run").glob("*.pth"))


def test_a_copy_of_a_learner_keeps_its_weights_and_trains():
    learn = make(cbs=[CheckpointCB("run")])
    learn.fit(1)
    after_first = weights(learn)
    learn.fit(1)
    twin = copy.deepcopy(learn)
    with contextlib.suppress(GuardError):  # a refusal would do too
        twin.fit(1)
    assert differing(after_first, weights(twin)), "the copy was taken back to the first fit's weights"


def test_a_file_from_learn_save_is_not_renamed_as_damaged():
    break_off()
    other = make()
    other.fit(1)
    file = other.save("run/3")
    with contextlib.suppress(GuardError):
        stopped(step=-1).fit(3)
    assert file.exists(), os.listdir("models/run")


def findings_of_an_exact_resume(build, folder, every_steps):
    "Show that a resumed run equals an unbroken one, and return what the unbroken one was told."

    def start(name, step):
        stop = raise_once("before_batch", step, RuntimeError("stop"))
        return build(path=folder, extra=[stop, CheckpointCB(name, every_steps=every_steps)])

    whole = start("whole", -1)
    whole.fit(3)
    with pytest.raises(RuntimeError, match="stop"):
        start("broken", 13).fit(3)
    resumed = start("broken", -1)
    resumed.fit(3)
    assert not differing(weights(whole), weights(resumed))
    return [finding.message for finding in whole.guard.findings]


def test_a_loss_that_a_callback_wraps_for_the_whole_fit_is_checkpointed_without_a_warning(tmp_path):
    class Halved(Callback):
        def before_fit(self):
            self.inner, self.learn.loss_func = self.learn.loss_func, self.half

        def half(self, pred, y):
            return self.inner(pred, y) / 2

        def after_fit(self):
            self.learn.loss_func = self.inner

    def build(path, extra):
        return make(path=path, cbs=[Halved(), *extra])

    assert findings_of_an_exact_resume(build, tmp_path, every_steps=3) == []
