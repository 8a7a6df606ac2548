"A batch that is run again gets the callbacks that it needs, leaves no trace, and hides no exception."

import logging

import pytest
import torch
from fastai.callback.core import Callback
from fastai.callback.mixup import MixUp
from fastai.callback.rnn import RNNCallback
from fastai.callback.training import GradientAccumulation
from fastai.metrics import mae
from fastai.test_utils import synth_learner
from torch import nn

from fastai_guard import GuardCB, GuardWarning
from fastai_guard._core.checks.metrics.early import try_metrics
from fastai_guard._core.checks.nonfinite.numerics import fails_now, has_finite_gradients
from fastai_guard._core.fit.replay import Batch, replay

BATCH = Batch((torch.arange(4.0)[:, None],), (torch.ones(4, 1),))


class ThreeOutputs(nn.Sequential):
    def forward(self, x):
        return super().forward(x), x, x


class Pick(Callback):
    def __init__(self):
        self.calls, self.seen = 0, []

    def after_pred(self):
        self.calls += 1
        self.seen.append(1)
        print("picked")
        self.learn.pred = self.pred[0] + 0 * torch.rand(1)
        self.yb[0].add_(0.5)


def three_outputs(*cbs):
    return synth_learner(model=ThreeOutputs(nn.BatchNorm1d(1), nn.Linear(1, 1)), cbs=list(cbs))


@pytest.mark.parametrize("cb", [Pick, RNNCallback])
def test_a_callback_picks_the_output_and_nothing_is_left_behind(cb, capsys):
    learn = three_outputs(cb := cb())
    before, generator = (dict(vars(learn)), dict(vars(cb))), torch.get_rng_state()
    run = replay(learn, BATCH, "grads")
    assert run.error is None and run.pred.shape == (4, 1) and run.loss.isfinite() and len(run.grads) == 4
    assert (vars(learn), vars(cb)) == before and not vars(cb).get("seen")
    assert torch.get_rng_state().equal(generator) and not capsys.readouterr().out
    assert learn.model[0].num_batches_tracked == 0 and all(p.grad is None for p in learn.model.parameters())
    assert BATCH.yb[0].eq(1).all()


def test_a_counter_that_a_callback_can_see_is_put_back():
    calls = 0

    class Counting(Callback):
        def after_pred(self):
            nonlocal calls
            calls, self.learn.pred = calls + 1, self.pred[0]

    assert replay(three_outputs(Counting()), BATCH).error is None and calls == 0


def test_a_users_callback_that_is_not_needed_is_not_called(tmp_path):
    def log(cb):
        (tmp_path / "log").touch()

    learn = synth_learner(cbs=Callback(before_batch=log, after_pred=log, after_loss=log, after_batch=log))
    assert replay(learn, BATCH, "grads").error is None and not list(tmp_path.iterdir())


def test_a_batch_is_neither_mixed_again_nor_scaled_for_accumulation():
    learn = synth_learner(cbs=[MixUp(), GradientAccumulation(64)])
    learn.training = True
    loss = learn.loss_func(learn.model(*BATCH.xb), *BATCH.yb)
    run = replay(learn, BATCH, "grads")
    assert run.loss == loss and run.grads == torch.autograd.grad(loss, list(learn.model.parameters()))


def test_a_validation_batch_runs_in_eval_mode():
    learn = synth_learner(model=nn.Sequential(nn.Linear(1, 1), nn.Dropout(1.0)))
    assert replay(learn, BATCH, "pred", validation=True).pred.any() and not replay(learn, BATCH, "pred").pred.any()
    assert all(module.training for module in learn.model.modules())


def test_a_loss_that_overflows_behind_a_callback_is_seen():
    learn = three_outputs(Pick())
    assert fails_now(learn, BATCH) is False and has_finite_gradients(learn, BATCH) is True
    nn.init.constant_(learn.model[1].bias, 1e30)
    assert fails_now(learn, BATCH) is True


@pytest.mark.parametrize("question", [fails_now, has_finite_gradients])
def test_a_question_that_cannot_be_answered_says_so(question):
    learn = three_outputs(GuardCB())
    with pytest.warns(GuardWarning, match="could not run a batch again"):
        assert question(learn, BATCH) is None
    assert [finding.evidence for finding in learn.guard.findings] == [{"exception": "AttributeError"}]


def test_metrics_that_cannot_be_tried_early_are_logged(caplog):
    learn = synth_learner(model=nn.Linear(2, 1), metrics=mae)
    with caplog.at_level(logging.INFO, "fastai_guard"):
        assert try_metrics(learn) is None
    assert "could not try the metrics" in caplog.records[0].finding.message
