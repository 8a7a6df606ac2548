"Running out of memory, and workers that die: the exception passes through, with a warning beside it."

import gc
import os
import signal
import time
import weakref

import pytest
import torch
from fastai.callback.core import Callback
from fastai.callback.training import GradientAccumulation
from fastai.data.core import DataLoaders
from fastai.data.load import DataLoader
from kit import Apply, codes, data, finding, make, net, raise_once

from fastai_guard import GuardError

FULL = {
    "cuda": lambda: torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB"),
    "mps": lambda: RuntimeError("MPS backend out of memory (MPS allocated: 8.00 GB, max allowed: 9.07 GB)."),
    "cublas": lambda: RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"),
}


def with_room_for(rows, error=None, **options):
    "A learner whose memory holds `rows`, and weak references to the activations that it has made."
    activations = []

    def hungry(x):
        hidden = x.tanh()
        activations.append(weakref.ref(hidden))
        if len(x) > rows:
            raise error or FULL["cuda"]()
        return hidden

    return make(lambda: net(Apply(hungry)), **options), activations


def fix_for(learn, **options):
    with pytest.raises(torch.OutOfMemoryError):
        learn.fit(1, **options)
    return finding(learn, "out-of-memory").fix


@pytest.mark.parametrize("device", FULL)
@pytest.mark.parametrize("method, args", [("fit", [1]), ("fine_tune", [1]), ("lr_find", []), ("safe_lr_find", [])])
def test_the_exception_passes_through_without_its_activations(device, method, args):
    error = FULL[device]()
    learn, activations = with_room_for(16, error)
    with pytest.raises(RuntimeError) as caught:
        getattr(learn, method)(*args)
    gc.collect()
    assert caught.value is error and error.__traceback__ and activations and all(ref() is None for ref in activations)
    assert codes(learn) == {"out-of-memory"} and finding(learn, "out-of-memory").evidence["bs"] == 32


def test_a_module_with_a_hook_lets_go_of_its_input_too():
    inputs = []

    def hungry(x):
        inputs.append(weakref.ref(x))
        raise FULL["cuda"]()

    learn = make(lambda: net(Apply(hungry)))
    learn.model[4].register_forward_hook(lambda *args: None)
    with pytest.raises(torch.OutOfMemoryError) as caught:
        learn.fit(1)
    gc.collect()
    assert caught.value.__traceback__ and [ref() for ref in inputs] == [None]


def test_a_diagnosis_names_nothing_else():
    assert [f.code for f in with_room_for(16)[0].diagnose()] == ["out-of-memory"]


@pytest.mark.parametrize("n_acc", [None, 8, 64])
def test_the_fix_keeps_the_size_of_a_step_and_learns(n_acc):
    learn, _ = with_room_for(16, cbs=[GradientAccumulation(n_acc)] if n_acc else [])
    exec(fix_for(learn), {"learn": learn, "GradientAccumulation": GradientAccumulation})
    assert [cb.n_acc for cb in learn.cbs if isinstance(cb, GradientAccumulation)] == [max(n_acc or 0, 32)]
    learn.fit(8, 2e-2)
    assert learn.recorder.values[-1][1] < 1


def test_in_validation_only_that_loader_changes():
    learn, _ = with_room_for(32)
    learn.dls.valid.bs = 64
    assert fix_for(learn) == "learn.dls.valid.bs = 32"


def test_a_pytorch_loader_is_built_again():
    learn, _ = with_room_for(16)
    learn.dls = DataLoaders(*(torch.utils.data.DataLoader(dl.dataset, 32) for dl in learn.dls.loaders))
    assert "batch_size=16" in fix_for(learn)


def test_a_smaller_batch_is_not_advised_where_it_cannot_help():
    def throw(cb):
        raise FULL["cuda"]()

    in_step = make()
    in_step.create_opt()
    in_step.opt.step = lambda: throw(None)
    fixes = [
        fix_for(with_room_for(1, dl=dict(bs=2))[0]),  # BatchNorm needs two rows
        fix_for(make(), cbs=Callback(before_fit=throw)),
        fix_for(make(), cbs=Callback(after_epoch=throw)),
        fix_for(in_step),
    ]
    assert not any("bs" in fix or "Accumulation" in fix for fix in fixes)


class Fatal:
    "Rows, one of which calls `end` in the worker that reads it."

    def __init__(self, end):
        self.rows, self.parent, self.end = list(zip(*data(), strict=True)), os.getpid(), end

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, i):
        if i == 100 and os.getpid() != self.parent:
            time.sleep(0.3)  # earlier batches have been read by then
            self.end()
        return self.rows[i]


def reading(rows, num_workers):
    learn = make()
    learn.dls = DataLoaders(DataLoader(rows, bs=32, num_workers=num_workers), learn.dls.valid)
    return learn


@pytest.mark.parametrize(
    "end", [lambda: os._exit(1), lambda: signal.raise_signal(signal.SIGKILL)], ids=["exit", "kill"]
)
def test_a_worker_that_dies(end):
    learn = reading(Fatal(end), num_workers=1)
    with pytest.raises((RuntimeError, ConnectionError, EOFError)) as caught:
        learn.fit(1)
    assert not isinstance(caught.value, GuardError) and "num_workers=0" in finding(learn, "worker-died").fix
    learn = reading(Fatal(end), num_workers=0)
    learn.fit(5, 2e-2)
    assert learn.recorder.values[-1][1] < 1


def test_a_connection_error_of_the_users_is_no_dead_worker():
    learn = make(cbs=[raise_once("after_batch", 2, ConnectionResetError("the log server has gone"))])
    with pytest.raises(ConnectionResetError):
        learn.fit(1)
    assert not codes(learn)
