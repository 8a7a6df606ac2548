"`diagnose(budget=...)` finds by experiment what makes a model learn, and leaves no trace."

from functools import partial

import apps
import fastai.tabular.all as fastai
import pytest
import torch
import torch.nn.functional as F
from datasets_kit import digits, mlp, on_rows, on_table, on_tensors, patient_table, patients, start
from fixes_kit import follow
from kit import differing, make, weights, with_cell
from torch import nn

from fastai_guard import GuardCB

x, y = digits()


def classifier(model=None, inputs=x, labels=y, loss=None, **kwargs):
    return on_tensors(inputs, labels, model or mlp(64, 10), loss or fastai.CrossEntropyLossFlat(), **kwargs)


def zeroed(model):
    for p in model.parameters():
        nn.init.zeros_(p)
    return model


def one_huge_column():
    inputs, targets = patients()
    return on_tensors(inputs * torch.tensor([1e7] + [1] * 9), targets, mlp(10, 1), fastai.MSELossFlat())


def counted(build):
    "A learner, and a list that gets an entry for each training batch. A hook is no callback, so no trial removes it."
    learn, batches = start(build), []
    learn.model.register_forward_hook(lambda model, xb, out: batches.append(1) if model.training else None)
    return learn, batches


STUCK = {  # a learner that does not learn at its own `lr`, and a word of the change that cures it
    "rate far too high": (partial(classifier, lr=3.0), "rate"),
    "rates in a slice": (partial(classifier, lr=slice(1e-7), splitter=lambda m: [*map(fastai.params, m[::2])]), "rate"),
    "inputs in the thousands": (partial(classifier, inputs=x * 4000, opt_func=fastai.SGD, lr=0.1), "inputs"),
    "one huge column": (one_huge_column, "inputs"),
    "targets in the thousands": (
        lambda: on_tensors(*patients(lambda t: t * 100), mlp(10, 1), fastai.MSELossFlat()),
        "targets",
    ),
    "all weights zero": (lambda: classifier(zeroed(mlp(64, 10))), "weights"),
    "weight decay, and a summed loss": (
        partial(classifier, wd=100.0, loss=partial(F.cross_entropy, reduction="sum")),
        "decay",
    ),
    "accumulation that never steps": (lambda: classifier(cbs=fastai.GradientAccumulation(50_000)), "accumulation"),
    "dropout, and a low rate": (
        lambda: classifier(nn.Sequential(nn.Dropout(0.999), mlp(64, 10)), lr=1e-6),
        "dropout and a rate",
    ),
}


@pytest.mark.parametrize("cause", STUCK)
def test_the_fix_makes_it_learn(cause):
    build, change = STUCK[cause]
    learn, batches = counted(build)
    before = weights(learn)
    (finding,) = learn.diagnose(budget=600)
    assert finding.evidence["tried"] and change in finding.evidence["change"], finding
    assert len(batches) <= 600 and not differing(before, weights(learn)) and not learn.guard.findings
    follow(finding.fix, learn)
    learn.fit_one_cycle(6)
    preds, targets = learn.get_preds()
    if targets.is_floating_point():
        assert F.mse_loss(preds.flatten(), targets) < 0.7 * targets.var()
    else:
        assert (preds.argmax(1) == targets).float().mean() > 0.5


def test_labels_that_have_nothing_to_do_with_the_inputs_get_no_false_cure():
    learn, batches = counted(lambda: classifier(labels=y[torch.randperm(len(y))]))
    (finding,) = learn.diagnose(budget=600)
    assert "labels" in finding.message and not finding.evidence.get("tried") and len(batches) <= 600
    assert "tune_lr" not in str(finding) and "with a rate of 0.001: a validation loss" in finding.message


@pytest.mark.parametrize("validates, lr", [(True, 1e-3), (False, 1e-2)])
def test_a_learner_that_learns_costs_one_trial(validates, lr):
    rows = list(zip(x, y, strict=True))
    learn, batches = counted(lambda: on_rows(rows[:500], rows[500:] * validates, mlp(64, 10), F.cross_entropy, lr=lr))
    report = learn.diagnose(budget=600)
    assert not report and "The model learns" in str(report) and len(batches) <= 150


@pytest.mark.parametrize("guard", [True, False])
def test_the_trials_leave_no_trace(guard):
    def trained(budget):
        cbs = [fastai.GradientClip(1e-9), fastai.CSVLogger(f"{budget}.csv")]
        learn = start(partial(classifier, inputs=x * 99, opt_func=fastai.SGD, lr=0.3, cbs=cbs), guard=guard)
        learn.fit(1)
        log = learn.csv_logger.read_log()
        assert not budget or (
            "scaled inputs" in str(learn.diagnose(budget)) and log.equals(learn.csv_logger.read_log())
        )
        learn.fit(1)
        return weights(learn), learn.validate(), learn.lr, len(learn.cbs)

    (first, *rest), (second, *others) = trained(0), trained(400)
    assert not differing(first, second) and rest == others


def test_a_change_that_breaks_the_learner_is_shown_and_the_search_goes_on():
    pair = fastai.Lambda(lambda scores: (scores, None))
    first = fastai.Callback(after_pred=lambda cb: setattr(cb.learn, "pred", cb.pred[0]))
    learn = start(lambda: classifier(mlp(64, 10, pair), cbs=first, opt_func=partial(fastai.Adam, eps=1e4)))
    (finding,) = learn.diagnose(budget=600)
    assert "'callback': it raised" in finding.message and "Adam" in finding.fix and first.learn is learn


def test_ctrl_c_in_a_trial_puts_the_learner_back():
    def interrupt(cb):
        if cb.learn.lr == 0.01:
            raise KeyboardInterrupt

    learn = start(partial(classifier, lr=1e-7, cbs=fastai.Callback(after_step=interrupt)))
    before = weights(learn)
    with pytest.raises(KeyboardInterrupt):
        learn.diagnose(budget=600)
    assert learn.lr == 1e-7 and learn.opt is None and not differing(before, weights(learn))


@pytest.mark.parametrize("budget, words", [(20, "at least 81"), (100, "learn.diagnose(budget=400)")])
def test_a_small_budget_is_kept_and_blames_nothing(budget, words):
    learn, batches = counted(partial(classifier, lr=1e-7))
    text = str(learn.diagnose(budget=budget))
    assert words in text and "labels" not in text and len(batches) <= budget


@pytest.mark.parametrize(
    "build",
    [
        lambda: classifier(mlp(64, 10).requires_grad_(False)),
        lambda: classifier(nn.LazyLinear(10)),
        lambda: classifier(cbs=GuardCB(ignore="not-learning")),
    ],
    ids=["an error", "lazy", "ignored"],
)
def test_it_says_when_it_has_not_trained(build):
    assert "Not tried: training" in str(start(build, guard=False).diagnose(budget=600))


@pytest.mark.parametrize("budget", [-1, 600.0, True, "600", None])
def test_a_bad_budget(budget):
    with pytest.raises(ValueError, match="budget must be a whole number, at least 0"):
        start(classifier).diagnose(budget=budget)


def test_one_bar_covers_the_trials(capsys):
    classifier().diagnose(budget=100)
    assert "/100" in capsys.readouterr().out


def test_a_fit_with_no_cause_of_its_own_leads_to_the_trials():
    learn = start(partial(classifier, inputs=torch.rand(640, 1).expand(-1, 64), labels=y % 2))
    learn.fit(13)
    assert [finding.fix.split()[0] for finding in learn.guard.findings] == ["learn.diagnose(budget=600)"]


@pytest.mark.slow
@pytest.mark.parametrize("app", ["vision", "unet", "tabular", "collab", "language_model", "text_classifier", "pytorch"])
def test_the_trials_run_on_each_application(app):
    learn = apps.build(app, lr=1e-8)
    before = weights(learn)
    report = learn.diagnose(budget=190)
    assert {finding.code for finding in report} <= {"not-learning"} and not differing(before, weights(learn))
    assert "a validation loss of" in str(report) and "it raised" not in str(report), report


def test_an_exported_learner_keeps_the_scale_of_its_outputs():
    df = patient_table()
    learn = start(lambda: on_table(df.assign(progression=df.progression * 1e4 + 1e5)), guard=False)
    (finding,) = learn.diagnose(budget=300)
    follow(finding.fix, learn)
    learn.export("model.pkl")
    assert 5e4 < fastai.load_learner("model.pkl").predict(df.iloc[0])[2] < 2e5


class WithLabels(nn.Sequential):
    def forward(self, inputs):
        scores = super().forward(inputs)
        return scores, scores.argmax(1)


def only_categories():
    df = fastai.pd.DataFrame({"day": range(400)}) % 7
    names = dict(cat_names=["day"], y_names="is_late", y_block=fastai.CategoryBlock)
    dls = fastai.TabularDataLoaders.from_df(df.assign(is_late=df.day > 3), procs=fastai.Categorify, bs=16, **names)
    return fastai.tabular_learner(dls, layers=[8], lr=1e-2)


def validated_on(valid):
    return on_rows(list(zip(x[:500], y[:500], strict=True)), valid, mlp(64, 10), F.cross_entropy, lr=1e-2)


HEALTHY = {
    "a table without continuous columns": only_categories,
    "integers among the outputs": lambda: classifier(
        WithLabels(mlp(64, 10)), loss=lambda out, y: F.cross_entropy(out[0], y) * 2, lr=1e-2
    ),
    "NaN in each validation batch": lambda: validated_on([(row * torch.nan, y[0]) for row in x[500:]]),
    "validation items without labels": lambda: validated_on([(row,) for row in x[500:]]),
    "one validation item": lambda: validated_on([(x[600], y[600])]),
    "one class in validation": lambda: validated_on([(row, y[3]) for row in x[y == y[3]]]),
}


@pytest.mark.parametrize("case", HEALTHY)
def test_an_unusual_learner_that_learns_gets_no_finding(case):
    report = start(HEALTHY[case]).diagnose(budget=200)
    assert not report and "The model learns" in str(report), report
    assert ("scored on training items" in str(report)) == ("validation" in case)


def test_a_batch_that_the_trials_skip_is_reported():
    (finding,) = make(xy=with_cell(torch.nan), lr=1e-2).diagnose(budget=200)
    assert finding.code == "nonfinite-input" and finding.evidence["items"] == [173]
