"Bad batches, divergence and interrupts: what each leaves the learner as."

import math
import signal
import threading
import warnings
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from apps import build, state, table
from fastai.callback.core import Callback, CancelBatchException
from fastai.callback.fp16 import MixedPrecision
from fastai.callback.hook import ActivationStats
from fastai.callback.mixup import MixUp
from fastai.callback.progress import CSVLogger, ProgressCallback
from fastai.callback.tracker import EarlyStoppingCallback, ReduceLROnPlateau, SaveModelCallback, TerminateOnNaNCallback
from fastai.callback.training import GradientAccumulation
from fastai.distributed import ParallelTrainer  # noqa: F401  (adds parallel_ctx)
from fastai.losses import CrossEntropyLossFlat
from fastai.optimizer import Adam, Optimizer
from fastai.tabular.core import Categorify
from fastcore.foundation import L
from kit import (
    Apply,
    CpuMixedPrecision,
    codes,
    data,
    differing,
    every_optimizer,
    fails_with,
    finding,
    make,
    net,
    nonfinite,
    once,
    paste,
    raise_once,
    regression,
    weights,
    with_cell,
)
from torch import nn

from fastai_guard import GuardWarning
from fastai_guard._core.state.optimizers import copy_hypers, history


class CpuBfloat16(MixedPrecision):
    def before_fit(self):
        self.autocast, self.scales = torch.autocast("cpu", dtype=torch.bfloat16), L()
        self.learn.scaler = torch.amp.GradScaler("cpu", enabled=False)


class Recurrent(nn.Module):
    "Carries state from batch to batch in three ways, one of them large."

    def __init__(self):
        super().__init__()
        self.h, self.stack = torch.zeros(16), [torch.zeros(16)]
        self.register_buffer("queue", torch.zeros(4000, 16))

    def forward(self, x):
        if self.training:
            mean = x.detach().mean(0).float()
            self.h, self.stack[0] = (self.h + mean) / 2, (self.stack[0] + mean) / 3
            self.queue[0] += mean / 10
        return x + self.h + self.stack[0] + self.queue[0]


def plain_net():
    return nn.Sequential(nn.Linear(64, 16), nn.BatchNorm1d(16), Recurrent(), nn.Linear(16, 10))


@every_optimizer
@pytest.mark.parametrize("step", [0, 1, 5])
@pytest.mark.parametrize("company", [list, lambda: [CpuMixedPrecision(init_scale=64.0)], lambda: [CpuBfloat16()]])
def test_a_skipped_batch_is_as_if_it_had_not_come(step, company, opt_func):
    def spoil(cb):
        if cb.training and cb.train_iter == step:
            cb.learn.xb = (cb.x * math.nan,)

    def leave_out(cb):
        if cb.training and cb.train_iter == step:
            cb.learn.yb = ()
            raise CancelBatchException

    expected = make(plain_net, guard=False, opt_func=opt_func, cbs=[Callback(before_batch=leave_out), *company()])
    learn = make(plain_net, opt_func=opt_func, cbs=[Callback(before_batch=spoil), *company()])
    for each in (expected, learn):
        each.fit(1)
    assert state(learn) == state(expected) and codes(learn) == {"nonfinite-input"}


def test_the_trackers_and_the_last_line(capsys):
    company = [TerminateOnNaNCallback(), SaveModelCallback(), MixUp(), GradientAccumulation(96)]
    learn = make(xy=with_cell(math.nan), loss_func=CrossEntropyLossFlat(), cbs=company)
    learn.logger = print
    learn.add_cb(ProgressCallback()).fit(4)
    assert all(math.isfinite(row[0]) for row in learn.recorder.values) and len(learn.recorder.values) == 4
    assert {tuple(f.evidence["items"]) for f in learn.guard.findings} == {(173,)}
    assert any("accumulated" in f.message for f in learn.guard.findings)
    assert "skipped 4 batches out of 32" in capsys.readouterr().out.splitlines()[-1]


def test_a_tables_column_is_named():
    frame = table()
    frame.loc[17, "b"] = math.nan
    learn = build("tabular", True, frame=frame, procs=[Categorify])
    learn.fit(1)
    assert {"items": [17], "columns": ["b"]}.items() <= finding(learn, "nonfinite-input").evidence.items()


def test_a_bad_target():
    x, y = data()
    y = F.one_hot(y).float()
    y[173, 2] = math.inf
    learn = make(**regression(xy=(x, y)))
    learn.fit(1)
    assert {"items": [173], "role": "target"}.items() <= finding(learn, "nonfinite-input").evidence.items()


@pytest.mark.parametrize(
    "code, options",
    [
        ("nonfinite-loss", dict(loss_func=lambda p, y: (-p.exp()).log().mean())),
        ("nonfinite-activation", dict(model=lambda: net(Apply(lambda x: x / 0)))),
        ("nonfinite-gradient", dict(model=lambda: net(Apply(lambda x: (x * 0).sqrt())))),
        ("nonfinite-input", dict(xy=with_cell(math.nan, slice(None)))),
    ],
)
def test_a_fault_in_every_batch_is_named_and_not_called_divergence(code, options):
    learn = make(**options)
    before = weights(learn)
    with fails_with(code):
        learn.fit(3)
    assert not differing(before, weights(learn))


def test_an_imputed_nan_is_not_blamed_for_another_fault():
    def model():
        return nn.Sequential(Apply(torch.nan_to_num), Apply(lambda x: (x - 1).log()), net())

    with fails_with("nonfinite-activation") as caught:
        make(model, with_cell(math.nan, slice(None)), guard=dict(on_nonfinite="raise")).fit(1)
    assert caught.value.findings[0].evidence["module"] == "1"


def test_a_run_of_huge_rows_is_the_datas_fault():
    def spoil(cb):
        if cb.train_iter >= 12:
            cb.learn.xb = (cb.x * 1e30,)

    learn = make(cbs=[Callback(before_batch=spoil)], dl=dict(bs=8))
    with fails_with("nonfinite-input"):
        learn.fit(1)
    assert history(learn.opt, learn.model[0].weight)["step"] == 12


@pytest.mark.parametrize("n_train", [256, 296])  # two validation batches, and one
def test_a_bad_validation_row_is_a_warning(n_train):
    learn = make(xy=with_cell(math.nan, 300), dl=dict(n_train=n_train))
    learn.fit(2)
    evidence = finding(learn, "nonfinite-input").evidence
    assert (evidence["items"], evidence["split"]) == ([300 - n_train], "validation") and learn.guard.discarded is None


def test_statistics_that_were_already_poisoned():
    learn = make()
    learn.model[1].running_mean.fill_(math.nan)
    learn.fit(1)
    paste(finding(learn, "nonfinite-state").fix, learn)
    assert codes(learn) == {"nonfinite-state"} and not nonfinite(learn)


def wrecked(step, value=math.nan, **options):
    learn = make(**options)
    return learn.add_cb(once("after_step", step, lambda: learn.model[-1].weight.data.fill_(value)))


@every_optimizer
@pytest.mark.parametrize(
    "step, value, epochs_kept", [(3, math.nan, 0), (15, math.nan, 1), (19, 3e38, 2), (23, 3e38, 2)]
)
def test_a_rollback_goes_to_the_last_sound_epoch(step, value, epochs_kept, opt_func):
    expected = make(opt_func=opt_func, guard=False)
    expected.fit(epochs_kept)
    loss_func = CrossEntropyLossFlat()
    learn = wrecked(step, value, opt_func=opt_func, loss_func=loss_func, cbs=[SaveModelCallback(), ActivationStats()])
    with fails_with("diverged", "learning rate 0.001", "recent losses", "restored"):
        learn.fit(3)
    assert all(state(learn)[part] == state(expected)[part] for part in ("weights", "optimizer"))
    assert not any(m._forward_hooks for m in learn.model.modules())
    with learn.snapshot():
        learn.guard.discarded.restore()
        assert not learn.model[-1].weight.abs().max() < 1e30
    learn.fit(1)
    assert learn.guard.discarded is None and not nonfinite(learn)


def test_without_a_rollback_the_message_says_so():
    with fails_with("diverged", "nothing was restored"):
        wrecked(3, guard=dict(rollback=False)).fit(1)


@pytest.mark.parametrize("guard", [True, dict(on_nonfinite="raise")])
def test_wrecked_weights_never_stay(guard):
    learn = wrecked(7, guard=guard, dl=dict(n_train=320, bs=40))
    with fails_with("diverged"):
        learn.fit(1)
    assert not nonfinite(learn)


def test_a_crash_on_wrecked_weights_is_divergence():
    learn = wrecked(3, loss_func=lambda p, y: -torch.distributions.Categorical(logits=p).log_prob(y).mean())
    with fails_with("diverged") as caught:
        learn.fit(1)
    assert not nonfinite(learn) and isinstance(caught.value.__cause__, ValueError)


def test_ctrl_c_on_wrecked_weights_rolls_back():
    learn = wrecked(3, cbs=[raise_once("before_batch", 4, KeyboardInterrupt())])
    with pytest.raises(KeyboardInterrupt):
        learn.fit(1)
    assert not nonfinite(learn) and codes(learn) == {"diverged"}


def test_large_targets_need_a_small_scale_and_are_no_collapse():
    x, y = data()
    learn = make(**regression(xy=(x, F.one_hot(y) * 1e8), opt_func=Adam, cbs=[CpuMixedPrecision()]))
    before = weights(learn)
    learn.fit(6)
    assert not codes(learn) and differing(before, weights(learn))


METHODS = {
    "fit": lambda learn: learn.fit(2, 0.1, wd=0.3),
    "fit_one_cycle": lambda learn: learn.fit_one_cycle(2),
    "fit_flat_cos": lambda learn: learn.fit_flat_cos(2),
    "fit_sgdr": lambda learn: learn.fit_sgdr(1, 2),
    "fine_tune": lambda learn: learn.fine_tune(2),
}


class Messy(Callback):
    def before_fit(self):
        self.file, self.hook = open("mine.txt", "w"), self.model.register_forward_hook(lambda *args: None)

    def after_fit(self):
        self.file.close()
        self.hook.remove()
        Path("finished").touch()


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize(
    "event, step",
    [("before_batch", 3), ("after_loss", 3), ("after_step", 5), ("before_validate", 8), ("after_epoch", 8)],
)
def test_a_failure_leaves_nothing_behind(method, event, step):
    def fail():
        raise OSError("stop")

    loss_func = CrossEntropyLossFlat()
    company = [
        Messy(),
        MixUp(),
        CSVLogger(),
        SaveModelCallback(),
        CpuMixedPrecision(init_scale=64.0),
        GradientAccumulation(64),
    ]
    learn = make(loss_func=loss_func, cbs=[*company, once(event, step, fail)])
    learn.create_opt()
    model, logger, hypers = learn.model, learn.logger, copy_hypers(learn.opt)
    with pytest.raises(OSError, match="stop"):
        METHODS[method](learn)
    assert (learn.model, learn.loss_func, learn.logger, copy_hypers(learn.opt)) == (model, loss_func, logger, hypers)
    assert learn.messy.file.closed and learn.csv_logger.file.closed and not Path("finished").exists()
    assert not torch.is_autocast_enabled("cpu") and not model._forward_hooks
    assert all(p.grad is None or not p.grad.any() for p in model.parameters())
    learn.fit(1)
    assert learn.get_preds()[0].isfinite().all()


@pytest.mark.parametrize("guard", [False, True])
def test_a_failure_under_parallel_ctx(guard):
    learn = make(cbs=[raise_once("after_loss", 3, OSError("stop"))], guard=guard)
    with pytest.raises(OSError), learn.parallel_ctx():
        learn.fit(1)
    assert isinstance(learn.model, nn.DataParallel) is not guard


def test_ctrl_c_in_a_forward_pass_takes_the_batch_back():
    kept = {}
    learn = make(plain_net, cbs=[raise_once("after_loss", 4, KeyboardInterrupt())])
    learn.add_cb(once("before_batch", 4, lambda: kept.update(weights(learn))))
    with pytest.raises(KeyboardInterrupt):
        learn.fit(1)
    assert not differing(kept, weights(learn))


def with_step_action(action):
    "An optimizer that calls `action` in its fourth step, after the first parameter."
    calls = []

    def act(p, **_):
        calls.append(p)
        if len(calls) == 3 * 6 + 1:
            action()

    return make(
        opt_func=lambda params, lr: Optimizer(params, Adam([torch.zeros(1)], lr).cbs + act, lr=lr, mom=0.9, eps=1e-5)
    )


def test_sigint_waits_for_the_step_even_twice():
    learn = with_step_action(lambda: [signal.raise_signal(signal.SIGINT) for _ in range(2)])
    with pytest.raises(KeyboardInterrupt):
        learn.fit(1)
    assert {history(learn.opt, p)["step"] for p in learn.model.parameters()} == {4} and not codes(learn)


def test_the_users_handler_is_called_and_put_back():
    heard = []
    earlier = signal.signal(signal.SIGINT, handler := lambda *args: heard.append(learn.train_iter))
    try:
        learn = with_step_action(lambda: signal.raise_signal(signal.SIGINT))
        learn.fit(1)
        assert heard == [4] and learn.train_iter == 8 and signal.getsignal(signal.SIGINT) is handler
    finally:
        signal.signal(signal.SIGINT, earlier)


def test_an_error_inside_a_step_is_owned_up_to():
    learn = with_step_action(lambda: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        learn.fit(1)
    assert codes(learn) == {"cannot-restore"}


def test_a_fit_off_the_main_thread():
    learn = make(xy=with_cell(math.nan))
    thread = threading.Thread(target=lambda: (learn.safe_lr_find(show_plot=False), learn.fit(1)))
    thread.start()
    thread.join()
    assert len(learn.recorder.values) == 1 and not nonfinite(learn)


def test_warnings_as_errors_do_not_cost_the_model():
    learn = make(xy=with_cell(math.nan))
    with pytest.raises(GuardWarning), warnings.catch_warnings():
        warnings.simplefilter("error", GuardWarning)
        learn.fit(1)
    assert not nonfinite(learn)


@pytest.mark.parametrize("method", ["fit", "fit_one_cycle", "fit_flat_cos"])
def test_start_epoch_beside_the_trackers(method):
    trackers = [
        SaveModelCallback(every_epoch=True),
        EarlyStoppingCallback(patience=9),
        ReduceLROnPlateau(),
        CSVLogger(),
    ]
    learn = make().add_cbs([ProgressCallback(), *trackers])
    getattr(learn, method)(4, start_epoch=2)
    assert sorted(p.name for p in Path("models").iterdir()) == ["model_2.pth", "model_3.pth"] and learn.train_iter == 16
    assert [row[0] for row in Path("history.csv").read_text().split()] == ["e", "2", "3"]


def test_start_epoch_gives_stocks_weights():
    stock = make(guard=False)
    stock.fit_one_cycle(3, start_epoch=1)
    learn = make()
    learn.fit_one_cycle(3, start_epoch=1)
    assert not differing(weights(stock), weights(learn))
