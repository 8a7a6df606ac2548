"After `torch.set_default_device`, `torch.ones` and its like make their tensors on that device."

import ast
import math
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch
from kit import codes, differing, make, raise_once, weights, with_cell
from torch.utils._device import _device_constructors

import fastai_guard
from fastai_guard import CheckpointCB

ON_SIM = dict(device="sim:0")


@contextmanager
def on_the_gpu_by_default():
    torch.set_default_device("sim:0")
    try:
        yield
    finally:
        torch.set_default_device(None)


def test_every_new_tensor_of_the_package_is_given_its_device():
    constructors = {f"torch.{function.__name__}" for function in _device_constructors()}
    bare = [
        f"{file.name}: {ast.unparse(node)}"
        for file in Path(fastai_guard.__file__).parent.rglob("*.py")
        for node in ast.walk(ast.parse(file.read_text("utf-8")))
        if isinstance(node, ast.Call) and ast.unparse(node.func) in constructors
        if "device" not in {keyword.arg for keyword in node.keywords}
    ]
    assert bare == []


def look_and_fit(learn):
    with learn.snapshot():
        learn.fit(1)
    learn.safe_lr_find(num_it=24, show_plot=False)
    learn.tune_lr(budget=100, show_plot=False)
    reports = [learn.diagnose(), learn.check_data()]
    learn.fit(2)
    return [[finding.code for finding in report] for report in (*reports, learn.guard.report)]


@pytest.mark.parametrize("cell, guard", [(0.5, True), (math.nan, True), (math.nan, dict(recover=True))])
def test_the_default_device_changes_no_result(cell, guard):
    usual = make(xy=with_cell(cell), dl=ON_SIM, guard=guard)
    expected = look_and_fit(usual)
    learn = make(xy=with_cell(cell), dl=ON_SIM, guard=guard)
    with on_the_gpu_by_default():
        found = look_and_fit(learn)
    assert found == expected and not differing(weights(usual), weights(learn))


def test_a_fit_resumes():
    (unbroken := make(dl=ON_SIM)).fit(2)
    stop = raise_once("after_batch", 11, KeyboardInterrupt())
    learn = make(dl=ON_SIM, cbs=[CheckpointCB("run"), stop])
    with on_the_gpu_by_default(), pytest.raises(KeyboardInterrupt):
        learn.fit(2)
    learn = make(dl=ON_SIM, cbs=[CheckpointCB("run"), type(stop)()])
    with on_the_gpu_by_default():
        learn.fit(2)
    assert not codes(learn) and not differing(weights(unbroken), weights(learn))
