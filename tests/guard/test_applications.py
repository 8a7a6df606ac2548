"The promises hold in each of fastai's applications, with each kind of optimizer."

import pytest
import torch
from apps import APPS, build, recipe, state
from fastai.callback.core import Callback
from fastai.callback.mixup import MixUp
from fastai.callback.training import GradientAccumulation
from kit import CpuMixedPrecision, codes, every_optimizer, nonfinite, raise_once
from torch import nn

from fastai_guard import CheckpointCB

every_app = pytest.mark.parametrize("app", APPS)


@every_app
@every_optimizer
def test_a_sound_run_is_untouched(app, opt_func):
    def run(guard):
        learn = build(app, guard, opt_func=opt_func)
        recipe(app, learn)
        return learn, (state(learn), torch.get_rng_state().tolist())

    (_, stock), (learn, guarded) = run(False), run(True)
    assert stock == guarded and not codes(learn)


@every_app
@every_optimizer
def test_sweeps_snapshots_and_diagnoses_leave_no_trace(app, opt_func):
    def run(between):
        learn = build(app, opt_func=opt_func)
        between(learn)
        learn.fit(1, 1e-3)
        between(learn)
        middle = state(learn)
        learn.fit(1, 1e-3)
        return middle, state(learn)

    def look_around(learn):
        learn.safe_lr_find(num_it=12, end_lr=0.1, stop_div=False, show_plot=False)
        with pytest.raises(KeyboardInterrupt):
            learn.safe_lr_find(cbs=raise_once("after_pred", 7, KeyboardInterrupt()))
        with learn.snapshot():
            learn.fit_one_cycle(1, 0.1)
        assert list(learn.diagnose()) == []

    assert run(look_around) == run(lambda learn: None)


@every_app
def test_suggestions_equal_fastais(app, monkeypatch):
    monkeypatch.setenv("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "1")  # fastai 2.8.1 cannot load a text learner's own file
    options = dict(num_it=30, end_lr=0.05, show_plot=False)
    stock = build(app)
    expected = stock.lr_find(**options, stop_div=False)
    found = build(app).safe_lr_find(**options, stop_div=False)
    assert found == expected and found.losses == [float(loss) for loss in stock.recorder.losses]


class Poison(Callback):
    "Makes the activations of the third training batch NaN, from inside the model."

    def before_batch(self):
        if self.training and self.train_iter == 2:
            layers = [m for m in self.model.modules() if isinstance(m, nn.Linear | nn.Conv2d | nn.Embedding)]
            self.handles = [m.register_forward_hook(lambda m, i, o: o * torch.nan) for m in layers]
            lstms = [m for m in self.model.modules() if isinstance(m, nn.LSTM)]  # poisons the hidden state too
            self.handles += [m.register_forward_pre_hook(lambda m, i: (i[0] * torch.nan, *i[1:])) for m in lstms]

    def after_batch(self):
        for handle in vars(self).pop("handles", ()):
            handle.remove()


@every_app
def test_one_bad_batch_costs_one_batch(app):
    learn = build(app, guard=True, cbs=[Poison()])
    learn.fit(1, 1e-3)
    assert [f.code for f in learn.guard.findings] == ["nonfinite-activation"]
    assert not nonfinite(learn) and len(learn.recorder.losses) == len(learn.dls.train) - 1
    assert all(loss.isfinite() for loss in learn.recorder.losses)


def die_at(n):
    left = [n]

    def after_loss(cb):
        left[0] -= cb.training
        if left[0] == 0:
            raise SystemExit

    return Callback(after_loss=after_loss)


def check_resume(app, at, company=list, **options):
    expected = build(app, cbs=company(), **options)
    recipe(app, expected)
    with pytest.raises(SystemExit):
        recipe(app, build(app, True, [CheckpointCB("run", every_steps=1), die_at(at), *company()], **options))
    learn = build(app, True, [CheckpointCB("run"), *company()], **options)
    torch.rand(99)  # another seed would be another run
    recipe(app, learn)
    assert state(learn) == state(expected) and codes(learn) <= {"fit-already-done"}


@every_app
@pytest.mark.parametrize("at", [4, 11, 13])
def test_resume(app, at):
    check_resume(app, at)


@every_optimizer
@pytest.mark.parametrize("at", [8, 13])
def test_resume_with_amp_mixup_and_accumulation(at, opt_func):
    def company():
        return [CpuMixedPrecision(init_scale=2.0**18, growth_interval=2), MixUp(), GradientAccumulation(24)]

    check_resume("vision", at, company, opt_func=opt_func)


@pytest.mark.parametrize(
    "app, options", [("vision", dict(workers=2)), ("pytorch", dict(workers=2)), ("pytorch", dict(own_generator=True))]
)
def test_resume_with_other_loaders(app, options):
    check_resume(app, 13, **options)
