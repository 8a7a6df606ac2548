"A signal may land on any line. Wherever it does, it costs neither the model nor its gradients."

import contextlib
import itertools
import signal
import sys

import pytest
import torch
from fastai.callback.core import Callback
from kit import data, differing, make, weights


@contextlib.contextmanager
def ctrl_c_at(n, place):
    "Send SIGINT on entering the `n`-th new place. `place(frame)` names one, or is falsy. Gives a list of what was hit."
    seen, hit, handler = set(), [], signal.getsignal(signal.SIGINT)

    def watch(frame, event, _):
        if event == "call" and not hit and (here := place(frame)) and here not in seen:
            seen.add(here)
            if len(seen) > n:
                hit.append(here)
                signal.raise_signal(signal.SIGINT)

    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts with SIGINT ignored
    sys.setprofile(watch)
    try:
        with contextlib.suppress(KeyboardInterrupt):
            yield hit
    finally:
        sys.setprofile(None)
        signal.signal(signal.SIGINT, handler)


def package_function(frame):
    "The name of the function that `frame` runs, if that is one of the package's."
    module = frame.f_globals.get("__name__", "")
    return module.startswith("fastai_guard") and f"{module}.{frame.f_code.co_name}"


def end_of_no_grad(frame):
    "The function whose `no_grad` block is about to end in `frame`, if any."
    if frame.f_code is torch.no_grad.__exit__.__code__:
        return getattr(frame.f_back.f_locals.get("func"), "__name__", frame.f_back.f_code.co_name)


def small(**kwargs):
    "A learner with two training batches and one validation batch."
    return make(xy=[t[:24] for t in data()], dl=dict(bs=8, n_train=16), **kwargs)


TRIALS = {
    "sweep": lambda learn: learn.safe_lr_find(1e-2, 1, num_it=6, suggest_funcs=None, show_plot=False),
    "diagnose": lambda learn: learn.diagnose(),
}


@pytest.mark.parametrize("trial", TRIALS)
def test_ctrl_c_after_the_loop_has_ended_still_restores(trial):
    ended, lost = [], []
    for n in itertools.count():
        learn = small(cbs=[Callback(after_fit=lambda _: ended.append(True))])
        before = weights(learn)
        ended.clear()
        with ctrl_c_at(n, lambda frame: ended and package_function(frame)) as hit:
            TRIALS[trial](learn)
        if not hit:
            break
        lost += hit * bool(differing(before, weights(learn)))
    assert n > 0
    assert lost == []


@pytest.mark.parametrize("call", ["fit", "sweep"])
def test_ctrl_c_leaves_gradients_switched_on(call):
    left_off = []
    for n in itertools.count():
        learn = small()
        with ctrl_c_at(n, end_of_no_grad) as hit:
            learn.fit(1) if call == "fit" else TRIALS[call](learn)
        left_off += hit * (not torch.is_grad_enabled())
        torch.set_grad_enabled(True)
        if not hit:
            break
    assert n > 0
    assert left_off == []


def test_a_second_ctrl_c_during_the_clean_up_still_restores():
    def first_ctrl_c(cb):
        if cb.train_iter == 1:
            pressed.append(True)
            signal.getsignal(signal.SIGINT)(signal.SIGINT, sys._getframe())  # Python 3.10 would run it in the profiler

    pressed, lost = [], []
    for n in itertools.count():
        learn = small(cbs=[Callback(after_pred=first_ctrl_c)])
        before, cbs = weights(learn), list(learn.cbs)
        pressed.clear()
        with ctrl_c_at(n, lambda frame: pressed and package_function(frame)) as hit:
            TRIALS["sweep"](learn)
        if not hit:
            break
        lost += hit * bool(differing(before, weights(learn)) or list(learn.cbs) != cbs)
    assert n > 0
    assert lost == []
