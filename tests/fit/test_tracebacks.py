"The user's own error is not lost among the package's frames."

import math
import sys
import traceback
import warnings
from pathlib import Path

import pytest
from fastai.callback.core import Callback
from kit import Apply, make, net, with_cell

import fastai_guard
from fastai_guard import CheckpointCB

PACKAGE = str(Path(fastai_guard.__file__).parent)


def users_mistake(*args):
    raise ZeroDivisionError("the user's own")


def error_of_a_fit(where, folder):
    "From a fit with every kind of watcher, which has already recovered from a bad row."

    def layer(x):
        return users_mistake() if where == "model" and learn.epoch else x

    cb = Callback(after_pred=lambda cb: where == "callback" and cb.epoch and users_mistake())
    cbs = [cb, CheckpointCB(folder)]
    learn = make(lambda: net(Apply(layer)), xy=with_cell(math.nan), guard=dict(recover=True), cbs=cbs)
    with pytest.raises(ZeroDivisionError) as caught, warnings.catch_warnings(record=True):
        learn.fit_one_cycle(2)
    return caught.value


@pytest.mark.skipif(sys.version_info < (3, 11), reason="Python 3.10 puts back the frames that a wrapper drops")
def test_a_traceback_has_few_frames_of_the_package(tmp_path):
    frames = traceback.extract_tb(error_of_a_fit("model", tmp_path).__traceback__)
    assert frames[-1].name == "users_mistake"
    assert sum(frame.filename.startswith(PACKAGE) for frame in frames) <= 9


@pytest.mark.parametrize("where", ["model", "callback"])
def test_a_notebook_shows_none_of_them(where, tmp_path):
    formatter = pytest.importorskip("IPython.core.ultratb").FormattedTB(mode="Context")
    error = error_of_a_fit(where, tmp_path)
    text = formatter.text(type(error), error, error.__traceback__)
    assert "users_mistake" in text and "skipping hidden" in text
    assert "fastai_guard/_core" not in text.replace("\\", "/")
    formatter.skip_hidden = False
    assert "fastai_guard/_core" in formatter.text(type(error), error, error.__traceback__).replace("\\", "/")
