"MPS, CUDA, drives without locks and other locales, each acted out in its own words."

import errno
import io
import shutil
import sys
from pathlib import Path

import pytest
import simdevice
import torch
from fastai.callback.core import Callback
from fastai.callback.progress import CSVLogger
from fastai.metrics import accuracy
from kit import Apply, codes, data, fails_with, make, net, once, paste, raise_once
from torch import nn

from fastai_guard import CheckpointCB, GuardError

ON_SIM = dict(device="sim:0")


def failing(said, rows=0):
    "A model that raises `said` for a batch of more than `rows` rows."

    def check(x):
        if len(x) > rows:
            raise RuntimeError(said)
        return x

    return lambda: nn.Sequential(nn.Linear(64, 10), Apply(check))


# ---- MPS


@pytest.fixture
def no_float64(monkeypatch):
    stock = simdevice._to_sim

    def refuse(host):
        if host.dtype == torch.float64:
            raise TypeError(
                "Cannot convert a MPS Tensor to float64 dtype as the MPS framework doesn't support float64."
            )
        return stock(host)

    monkeypatch.setattr(simdevice, "_to_sim", refuse)


def test_float64_data_on_mps(no_float64):
    learn = make(xy=(data()[0].double(), data()[1]), dl=ON_SIM)
    with fails_with("dtype-mismatch", "in the dataset"):
        learn.fit(1)
    assert codes(learn) == {"dtype-mismatch"}
    assert {finding.code for finding in learn.diagnose()} == {"dtype-mismatch"}


def test_recovery_leaves_out_no_item_for_being_float64(no_float64):
    with fails_with("dtype-mismatch"):
        make(xy=(data()[0].double(), data()[1]), dl=ON_SIM, guard=dict(recover=True)).fit(1)


@pytest.mark.parametrize(
    "options",
    [lambda: dict(model=lambda: net().double()), lambda: dict(loss_func=nn.CrossEntropyLoss(torch.ones(10).double()))],
    ids=["model", "class weights"],
)
def test_the_fix_for_float64_weights_on_mps(options, no_float64):
    learn = make(dl=ON_SIM, **options())
    with fails_with("dtype-mismatch") as caught:
        learn.fit(1)
    paste(caught.value.findings[0].fix, learn)
    learn.fit(1)


@pytest.mark.parametrize("said", ["Invalid buffer size: 19.38 GiB", "MPS backend out of memory (MPS allocated: 9 GiB)"])
def test_mps_runs_out_of_memory(said):
    (learn := make(failing(said, 16), guard=dict(recover=True))).fit(1)
    assert codes(learn) == {"out-of-memory"}


@pytest.mark.parametrize(
    "said, code",
    [
        ("Tensor for argument weight is on cpu but expected on mps", "device-mismatch"),
        ("MPS device does not support linear for non-float inputs", "dtype-mismatch"),
        ("MPS device does not support mm for non-float inputs", "dtype-mismatch"),
    ],
)
def test_the_complaints_of_linear_on_mps(said, code):
    with fails_with(code):
        make(failing(said)).fit(1)


# ---- CUDA

ASSERTED = "CUDA error: device-side assert triggered"
IN_CUBLAS = "CUDA error: CUBLAS_STATUS_{} when calling `cublasCreate(handle)`"


@pytest.fixture
def trip(monkeypatch):
    "After a call of this, nothing works on the device."

    def dead(tensor):
        raise RuntimeError(ASSERTED)

    return lambda: monkeypatch.setattr(simdevice, "_to_host", dead)


@pytest.mark.parametrize("extra", ["guard", "recover", "checkpoint"])
@pytest.mark.parametrize("said", [ASSERTED, IN_CUBLAS.format("ALLOC_FAILED"), IN_CUBLAS.format("NOT_INITIALIZED")])
def test_an_assert_is_named_whichever_call_meets_it_first(said, extra, trip):
    def trips(x):
        trip()
        raise RuntimeError(said)

    cbs = [CheckpointCB("run")] if extra == "checkpoint" else []
    learn = make(lambda: net(Apply(trips)), dl=ON_SIM, guard=dict(recover=extra == "recover"), cbs=cbs)
    with fails_with("target-out-of-range", "device-side assert"):
        learn.fit(1)
    assert "out-of-memory" not in codes(learn) and "Free some memory" not in str(learn.guard.report)


@pytest.mark.parametrize("event, step", [("after_batch", 4), ("after_fit", 8)])
def test_an_assert_that_a_checkpoint_meets_first_is_named(event, step, trip):
    last = once(event, step, trip)
    last.order = 99
    learn = make(dl=ON_SIM, cbs=[CheckpointCB("run", every_steps=4), last])
    with fails_with("target-out-of-range", "device-side assert"):
        learn.fit(1)
    assert "Free some memory" not in str(learn.guard.report)


def test_an_assert_in_a_sweep_is_named(trip):
    learn = make(dl=ON_SIM, cbs=[once("after_pred", 2, trip)])
    with fails_with("target-out-of-range", "device-side assert"):
        learn.safe_lr_find(show_plot=False)


def test_cublas_without_an_assert_is_still_out_of_memory():
    learn = make(failing(IN_CUBLAS.format("ALLOC_FAILED")), dl=ON_SIM)
    with pytest.raises(RuntimeError) as caught:
        learn.fit(1)
    assert codes(learn) == {"out-of-memory"} and not isinstance(caught.value, GuardError)


# ---- Other machines


def test_a_killed_run_resumes_on_another_machine_without_flock(monkeypatch):
    def no_flock(*args):
        raise OSError(errno.ENOSYS, "Function not implemented")

    def copy_what_a_kill_leaves(cb):
        if cb.training and cb.train_iter == 11 and not Path("second").exists():
            shutil.copytree("first", "second")

    def run_on(machine):
        monkeypatch.setattr("socket.gethostname", lambda: machine)
        learn = make(
            cbs=[CheckpointCB("run", every_steps=4), Callback(after_batch=copy_what_a_kill_leaves)], path=machine
        )
        learn.fit(2)
        assert "could not be locked" in str(learn.guard.report)
        return learn.recorder.values

    monkeypatch.setattr(pytest.importorskip("fcntl"), "flock", no_flock)
    assert run_on("first") == run_on("second")


@pytest.mark.skipif(sys.version_info < (3, 11), reason="cannot act out a locale")
@pytest.mark.parametrize("first, second", [("cp1252", "cp1252"), ("cp1252", "utf-8"), ("utf-8", "cp1252")])
def test_a_csv_log_is_resumed_in_the_locales_encoding(first, second, monkeypatch):
    def précision(pred, y):
        return accuracy(pred, y)

    stop = raise_once("after_batch", 11, KeyboardInterrupt())
    monkeypatch.setattr(io, "text_encoding", lambda given, stacklevel=2: given or first)
    with pytest.raises(KeyboardInterrupt):
        make(cbs=[CheckpointCB("run"), CSVLogger(), stop], metrics=précision).fit(2)
    monkeypatch.setattr(io, "text_encoding", lambda given, stacklevel=2: given or second)
    make(cbs=[CheckpointCB("run"), CSVLogger(), type(stop)()], metrics=précision).fit(2)
    heading, *rows = Path("history.csv").read_text(second).splitlines()
    assert "précision" in heading and len(rows) == 2
