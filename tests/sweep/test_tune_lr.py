"`tune_lr` gives a rate that trains well, within its budget, and changes nothing."

import math
import warnings
from functools import partial

import apps
import fastai.tabular.all as tabular
import matplotlib.pyplot as plt
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from datasets_kit import digits, mlp, on_rows, on_tensors, start
from fastai.callback.core import Callback
from fastai.callback.mixup import MixUp
from fastai.callback.progress import CSVLogger, ProgressCallback
from fastai.callback.tracker import SaveModelCallback
from fastai.callback.training import GradientAccumulation, ShortEpochCallback
from fastai.losses import CrossEntropyLossFlat
from fastai.optimizer import SGD, Adam, OptimWrapper
from kit import (
    Apply,
    CpuMixedPrecision,
    body_and_head,
    codes,
    data,
    differing,
    every_optimizer,
    fails_with,
    finding,
    make,
    net,
    raise_once,
    regression,
    weights,
    with_cell,
)
from sklearn.datasets import load_breast_cancer
from torch import nn

from fastai_guard import GuardCB
from fastai_guard._core.sweep.tune_lr import RateSearch, _FineTuneWatcher
from fastai_guard._core.trials.budget import Budget, TrialWatcher, one_cycle
from fastai_guard._core.trials.running import with_runner

TASKS = {
    "Adam": lambda: on_tensors(*digits(1797), mlp(64, 10), F.cross_entropy, opt_func=Adam),
    "SGD": lambda: on_tensors(*digits(1797), mlp(64, 10), F.cross_entropy, opt_func=SGD),
    "SGD, a loss a thousand times as large": lambda: on_tensors(
        *digits(1797), mlp(64, 10), lambda pred, y: F.cross_entropy(pred, y) * 1000, opt_func=SGD
    ),
}


def tuned(learn, budget=250, **options):
    "The default here buys three trials, for a fit that is long enough to be worth them."
    options.setdefault("epochs", math.ceil(250 / len(learn.dls.train)))
    return learn.tune_lr(budget=budget, show_plot=False, **options)


def spent(learn, **options):
    "How many batches `tune_lr` trains on."
    batches = []
    learn.tune_lr(show_plot=False, cbs=Callback(after_backward=lambda _: batches.append(None)), **options)
    return len(batches)


@pytest.fixture(scope="module")
def usual():
    return tuned(make())


def final_loss(task, rate):
    learn = start(TASKS[task], guard=False)
    learn.fit_one_cycle(3, rate)
    loss = learn.recorder.values[-1][1]
    return loss if math.isfinite(loss) else math.inf


@pytest.mark.parametrize("task", TASKS)
def test_the_rate_trains_nearly_as_well_as_the_best(task):
    rate = start(TASKS[task], guard=False).tune_lr(show_plot=False)
    powers = (-9, -4) if "thousand" in task else (-4, 2)
    best = min(final_loss(task, 10 ** (power / 2)) for power in range(*powers))
    assert type(rate) is float and final_loss(task, rate) < 1.5 * best


@pytest.mark.parametrize("budget", [20, 100, 270])
def test_the_budget_holds(budget):
    assert 0 < spent(make(), budget=budget, epochs=1000) <= budget


@pytest.mark.parametrize("options, most", [({}, 100), (dict(epochs=1), 100), (dict(epochs=26, fine_tune=True), 216)])
def test_it_costs_no_more_than_the_fit_or_one_sweep(options, most):
    assert most - 20 < spent(make(splitter=body_and_head), **options) <= most


def test_it_stops_once_the_best_rate_has_a_worse_one_on_each_side():
    assert 200 < spent(start(TASKS["Adam"]), epochs=10) <= 340


@pytest.mark.parametrize("options", [dict(epochs=0), dict(epochs=1e-3), dict(epochs=True), dict(fine_tune="yes")])
def test_a_bad_plan_is_refused(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        make().tune_lr(**options)


def test_a_budget_too_small_to_choose_with_is_refused():
    with pytest.raises(ValueError, match="budget"):
        make().tune_lr(budget=3)


def after(between, **kwargs):
    "The weights after a fit, `between`, and another fit."
    learn = make(splitter=body_and_head, **kwargs)
    learn.fit_one_cycle(1, 1e-2)
    between(learn)
    learn.fit_one_cycle(1, 1e-2)
    return weights(learn)


@every_optimizer
def test_it_leaves_no_trace(opt_func):
    run = partial(after, opt_func=opt_func)
    assert not differing(run(lambda _: None), run(lambda learn: learn.tune_lr(budget=40, show_plot=False)))


def test_ctrl_c_leaves_no_trace():
    def interrupted(learn):
        with pytest.raises(KeyboardInterrupt):
            learn.tune_lr(show_plot=False, cbs=[raise_once("after_backward", 40, KeyboardInterrupt())])

    assert not differing(after(lambda _: None), after(interrupted))


def test_one_bad_row_does_not_spoil_the_choice(usual):
    learn = make(xy=with_cell(math.nan))
    assert usual / 5 < tuned(learn) < usual * 5 and codes(learn) == {"nonfinite-input"}


def test_a_frozen_model_gets_the_usual_diagnosis():
    learn = make()
    learn.model.requires_grad_(False)
    with fails_with("all-frozen"):
        learn.tune_lr(show_plot=False)


@pytest.mark.parametrize("budget", [0, -1, 100.0, True, None, "400"])
def test_the_budget_is_a_whole_number(budget):
    with pytest.raises(ValueError, match="budget"):
        tuned(make(), budget, epochs=1)


@pytest.mark.parametrize("scale", [1e-2, 1e4])
def test_the_rate_of_sgd_follows_the_scale_of_the_loss(scale):
    def rate(scale):
        return tuned(make(opt_func=SGD, loss_func=lambda pred, y: F.cross_entropy(pred, y) * scale), 100) * scale

    assert 1 / 3 < rate(scale) / rate(1) < 3


@pytest.mark.parametrize("shift", [-100, 100])
def test_a_constant_in_the_loss_hardly_moves_the_rate(usual, shift):
    learn = make(loss_func=lambda pred, y: F.cross_entropy(pred, y) + shift)
    assert usual / 3 < tuned(learn) < usual * 3 and not codes(learn)


def test_a_loss_that_cannot_blow_up_gets_a_good_rate():
    def miss_rate(pred, y):
        return 1 - pred.softmax(1).gather(1, y[:, None]).mean()

    learn = start(lambda: on_tensors(*digits(1797), mlp(64, 10), miss_rate))
    assert 5e-3 < tuned(learn, 100) < 0.2 and not codes(learn)


def test_a_trained_model_gets_a_rate_that_improves_it():
    learn = start(TASKS["Adam"])
    learn.fit_one_cycle(2, 1e-2)
    [before] = learn.validate()
    learn.fit_one_cycle(2, tuned(learn, 100))
    assert learn.validate()[0] < 0.9 * before and not codes(learn)


# On PyTorch 2.6, fastai's own `unfreeze` breaks Adagrad.
@pytest.mark.parametrize("opt, fine_tune", [(torch.optim.Adagrad, False), (torch.optim.Adadelta, True)])
def test_an_optimizer_without_momentum_gets_a_call_that_works(capsys, opt, fine_tune):
    learn = make(opt_func=partial(OptimWrapper, opt=opt))
    tuned(learn, 60, fine_tune=fine_tune)
    exec(capsys.readouterr().out.removeprefix("Train with: "), {"learn": learn})
    assert learn.validate()[0] < 1


def test_blowing_up_is_no_finding():
    learn = make(**regression())
    rate = tuned(learn, 400)
    assert not codes(learn)
    learn.fit_one_cycle(3, rate)
    assert not codes(learn)


def test_a_loss_that_raises_when_the_weights_blow_up_is_no_finding():
    def likelihood(pred, y):
        return -torch.distributions.Normal(pred[:, 0], pred[:, 1].exp()).log_prob(y / 9).mean()

    learn = make(partial(mlp, 64, 2), loss_func=likelihood, opt_func=SGD)
    assert 1e-3 < tuned(learn) < 1 and not codes(learn)


@pytest.mark.parametrize("budget", [100, 250])
def test_a_model_that_learns_at_no_rate_gets_a_warning_and_a_low_rate(budget, capsys):
    learn = make(lambda: nn.Sequential(net(), Apply(lambda x: x * 0)))
    assert tuned(learn, budget) <= 1e-3 and codes(learn) == {"flat-curve"}
    assert "fit_one_cycle" not in capsys.readouterr().out


def test_data_that_is_all_bad_is_an_error_with_the_fix_for_the_data():
    x, y = data()
    with fails_with("no-suggestion", "NaN", "fill in"):
        tuned(make(xy=(x * math.nan, y)))


@pytest.mark.parametrize(
    "options", [dict(xy=with_cell(math.nan, 319)), dict(dl=dict(n_train=320))], ids=["bad", "none"]
)
def test_it_does_without_a_good_validation_set(usual, options):
    assert usual / 5 < tuned(make(**options)) < usual * 5


def test_every_trial_sees_the_same_batches_and_the_same_mix_of_a_sorted_validation_set():
    x, y = digits(1797)
    rows, runs = list(zip(x, y, strict=True)), []
    learn = start(on_rows, rows[:320], sorted(rows[320:], key=lambda row: int(row[1])), mlp(64, 10), F.cross_entropy)
    note = Callback(
        before_fit=lambda _: runs.append({True: [], False: []}),
        before_batch=lambda cb: runs[-1][cb.training].extend(cb.y.tolist()),
    )
    tuned(learn, cbs=note)
    untrained, *trials = runs[2:]
    assert len(trials) >= 2 and all(run == {True: trials[0][True], False: untrained[False]} for run in trials)
    assert len(untrained[False]) == 640 and len(set(untrained[False])) == 10 and not learn.dls.valid.shuffle


def test_under_accumulation_the_runs_are_counted_in_steps(usual):
    steps = []
    learn = make(dl=dict(bs=8), cbs=[GradientAccumulation(32), Callback(after_step=lambda _: steps.append(1))])
    assert usual / 5 < tuned(learn, 100) < usual * 5 and 80 < len(steps) <= 100


def test_it_works_under_mixed_precision(usual):
    learn = make(cbs=[CpuMixedPrecision()])
    assert usual / 5 < tuned(learn) < usual * 5 and not codes(learn) and not torch.is_autocast_enabled("cpu")


def test_loggers_trackers_and_metrics_sit_out(tmp_path):
    calls = []
    learn = make(
        cbs=[CSVLogger(), SaveModelCallback(), MixUp()],
        loss_func=CrossEntropyLossFlat(),
        metrics=lambda pred, y: calls.append(1) or 0,
    )
    tuned(learn)
    assert not calls and not list(tmp_path.iterdir())


def test_a_guard_in_cbs_keeps_the_findings_of_every_run_and_each_is_shown_once():
    learn, guard = make(xy=with_cell(math.nan), guard=False), GuardCB()
    with warnings.catch_warnings(record=True) as shown:
        warnings.simplefilter("always")
        tuned(learn, 60, cbs=guard)
    assert len(shown) == 1 and len(guard.findings) > 1 and "guard" not in vars(learn)


def test_it_shows_one_bar_one_line_and_a_plot(capsys):
    learn = make().add_cb(ProgressCallback)
    rate = learn.tune_lr(budget=250, epochs=32)
    [line] = [line for line in capsys.readouterr().out.splitlines() if "learn." in line]
    assert line.endswith(f"learn.fit_one_cycle(32, {rate})")
    drawn = {line.get_label(): line.get_xdata() for line in plt.gca().lines}
    assert len(drawn["sweep"]) > 50 and len(drawn["trials"]) and drawn[f"pick: {rate}"][0] == rate
    plt.close("all")


@pytest.mark.parametrize("app", ["vision", "unet", "tabular", "collab", "language_model", "text_classifier", "pytorch"])
def test_fastais_learners_train_afterwards_as_if_it_had_not_run(app):
    def trained(between):
        learn = apps.build(app, guard=True)
        between(learn)
        learn.fit(1)
        assert codes(learn) <= {"flat-curve"}
        return apps.state(learn)

    assert trained(partial(tuned, budget=250 if app in ("collab", "language_model") else 30)) == trained(id)


@pytest.mark.parametrize("app", ["tabular", "language_model", "text_classifier"])
def test_a_sample_of_fastais_validation_loaders_is_the_same_each_time_and_their_order_comes_back(app, monkeypatch):
    monkeypatch.setattr("fastai_guard._core.trials.budget.VALID_BATCHES", 2)
    learn = apps.build(app)
    learn.dls.valid = learn.dls.train.new(shuffle=False)

    def targets():
        return [batch[-1].tolist() for batch in learn.dls.valid]

    def trials(runner):
        return [TrialWatcher(Budget(runner, 9), one_cycle(learn, 1e-3), steps).run() for steps in (0, 3)]

    before, seen = targets(), []
    with_runner(learn, Callback(before_batch=lambda cb: cb.training or seen.append(cb.y.tolist())), trials)
    assert seen[:2] == seen[2:] != before[:2] and targets() == before


def test_on_an_accelerator_the_model_stays_there(usual):
    learn = make(dl=dict(device="sim"))
    learn.model.to("sim")
    assert usual / 5 < tuned(learn) < usual * 5 and {p.device.type for p in learn.model.parameters()} == {"sim"}


def test_a_sorted_pytorch_loader_is_sampled_from_end_to_end():
    x, y = digits(1797)
    rows, seen = list(zip(x, y, strict=True)), set()
    learn = start(on_rows, rows[:320], [], mlp(64, 10), F.cross_entropy)
    learn.dls.valid = torch.utils.data.DataLoader(sorted(rows[320:], key=lambda row: int(row[1])), batch_size=16)
    note = Callback(before_batch=lambda cb: cb.training or seen.add(tuple(cb.y.tolist()) + (cb.iter,)))
    tuned(learn, 200, cbs=note)
    assert len(seen) == 19 and len({batch[0] for batch in seen}) >= 9


def test_a_trial_for_fine_tune_has_the_stages_and_rates_of_fine_tune():
    def record(call):
        runs, learn = [], make(splitter=body_and_head)
        note = Callback(
            before_fit=lambda _: runs.append([]),
            after_backward=lambda cb: runs[-1].append(
                [cb.model[0].weight.requires_grad, *(h[key] for h in cb.opt.hypers for key in ("lr", "mom"))]
            ),
        )
        call(learn, note)
        return runs

    def one_trial(learn, note):
        with_runner(learn, note, lambda runner: _FineTuneWatcher(RateSearch(runner, 40, 4, True), 0.01, 40).run())

    [trial], (frozen, unfrozen) = record(one_trial), record(lambda learn, note: learn.fine_tune(4, 0.01, cbs=note))
    assert np.allclose(trial, frozen + unfrozen, rtol=1e-3, atol=1e-9)


def test_a_fragile_body_lowers_the_rate_for_fine_tune():
    def rate(gain):
        learn = start(lambda: on_tensors(*digits(1797), mlp(64, 10), F.cross_entropy, splitter=body_and_head))
        learn.fit_one_cycle(2, 2e-2)
        learn.model[-1].reset_parameters()
        learn.model[0].weight.data /= gain  # the same function, from weights that a step changes far more
        learn.model[0].register_forward_pre_hook(lambda _, xb: xb[0] * gain)
        learn.opt = None
        learn.freeze()
        return learn.tune_lr(epochs=1, fine_tune=True, show_plot=False)

    assert rate(3000) < rate(1) / 3


def test_tuning_for_fine_tune_leaves_no_trace_and_no_finding(capsys):
    def tune(learn):
        rate = tuned(learn, 200, fine_tune=True)
        assert f"learn.fine_tune(32, {rate})" in capsys.readouterr().out and not codes(learn)

    assert not differing(after(lambda _: None), after(tune))


def test_a_frozen_learner_is_offered_a_fine_tune_that_works(capsys):
    learn = make(splitter=body_and_head)
    learn.freeze()
    learn.tune_lr(show_plot=False)
    exec(capsys.readouterr().out.rpartition(": ")[2], {"learn": learn})
    plt.close("all")
    assert learn.model[0].weight.requires_grad and learn.validate()[0] < 1


def test_a_long_fit_that_would_learn_its_items_by_heart_gets_a_lower_rate():
    x, y = data()
    y[::4] = y[::4].roll(1)  # wrong labels, which only memory can fit

    def loss_at(rate):
        learn = make(partial(mlp, 64, 10, width=128), xy=(x, y), guard=False)
        learn.fit_one_cycle(80, rate or learn.tune_lr(epochs=80, show_plot=False))
        return learn.validate()[0]

    for_a_few = make(partial(mlp, 64, 10, width=128), xy=(x, y)).tune_lr(show_plot=False)
    assert loss_at(None) < 0.7 * loss_at(for_a_few)


def test_on_a_plateau_it_looks_higher():
    learn = start(lambda: on_tensors(*digits(1797), sigmoids(), F.cross_entropy, opt_func=SGD))
    learn.fit_one_cycle(9, learn.tune_lr(epochs=9, show_plot=False))
    assert learn.validate()[0] < 1.7 and not codes(learn)


def sigmoids():
    return nn.Sequential(nn.Linear(64, 32), nn.Sigmoid(), nn.Linear(32, 32), nn.Sigmoid(), nn.Linear(32, 10))


class Unreadable(list):
    def __getitem__(self, n):
        if n == 7:
            raise OSError("cannot identify image file")
        return super().__getitem__(n)


def with_bad_item(fault, **options):
    x, y = data()
    y[7] = y[263] = 99 if fault == "target-out-of-range" else 0
    rows, kind = list(zip(x, y, strict=True)), Unreadable if fault == "bad-item" else list
    learn = start(on_rows, kind(rows[:256]), kind(rows[256:]), net(), F.cross_entropy, guard=False)
    return learn.add_cb(GuardCB(**options))


@pytest.mark.parametrize("fault", ["bad-item", "target-out-of-range"])
def test_with_recover_it_passes_over_bad_items(usual, fault):
    learn = with_bad_item(fault, recover=True)
    assert usual / 5 < tuned(learn, 200) < usual * 5 and codes(learn) == {fault}
    assert {finding.severity for finding in learn.guard.findings} == {"repaired"}
    with fails_with(fault):
        tuned(with_bad_item(fault))


@pytest.mark.parametrize("seed", [2, 5, 6])
def test_a_table_that_is_learnt_in_two_steps_is_not_flat(seed):
    df = load_breast_cancer(as_frame=True).frame
    tabular.set_seed(seed)
    names = dict(cont_names=sorted(df.columns[:-1]), y_names="target", y_block=tabular.CategoryBlock)
    learn = tabular.tabular_learner(
        tabular.TabularDataLoaders.from_df(df, procs=tabular.Normalize, **names), cbs=GuardCB
    )
    learn.fit_one_cycle(5, learn.tune_lr(show_plot=False))
    assert not codes(learn) and learn.recorder.final_record[1] < 0.2


def test_it_leaves_a_plateau_without_a_validation_set_too():
    rows = list(zip(*digits(1437), strict=True))
    learn = start(lambda: on_rows(rows, [], sigmoids(), F.cross_entropy, opt_func=SGD))
    assert learn.tune_lr(epochs=9, show_plot=False) > 0.3 and not codes(learn)


@pytest.mark.parametrize("share", [0, 0.2])
def test_a_callback_that_shortens_each_epoch_does_not_shorten_the_sweeps(usual, share):
    learn = make(cbs=[ShortEpochCallback(share)])
    assert 80 < spent(learn) <= 100 and usual / 5 < tuned(learn) < usual * 5 and not codes(learn)


def test_accumulation_may_be_given_as_the_class():
    build = partial(make, dl=dict(bs=8))
    assert tuned(build(), 40, cbs=GradientAccumulation) == tuned(build(), 40, cbs=GradientAccumulation())


def test_the_losses_of_a_gan_recommend_no_rate(capsys):
    learn = apps.build("gan", guard=True)
    assert tuned(learn, 30) <= 1e-3 and "GAN" in finding(learn, "flat-curve").message and not capsys.readouterr().out
