"Slips that crash stock fastai. Each is explained, and once its fix is followed the learner learns."

import re
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from datasets_kit import digits, mlp, on_masks, on_rows, on_table, on_tensors, patient_table, patients, start, tumours
from fastai.callback.core import Callback
from fastai.callback.mixup import CutMix, MixUp
from fastai.callback.rnn import RNNCallback, RNNRegularizer
from fastai.callback.schedule import minimum, steep
from fastai.data.block import CategoryBlock
from fastai.losses import (
    BCELossFlat,
    BCEWithLogitsLossFlat,
    CrossEntropyLossFlat,
    FocalLossFlat,
    LabelSmoothingCrossEntropy,
    MSELossFlat,
)
from fastai.optimizer import OptimWrapper
from fastai.tabular.all import Normalize, TabularPandas, tabular_learner
from fixes_kit import follow, learns
from kit import Apply, body_and_head, codes, differing, weights
from torch import nn

from fastai_guard import GuardError

X, Y = digits(320)
IMAGES, MASKS = X.view(-1, 1, 8, 8), (X > 0.5).long().view(-1, 8, 8)
SEVERAL = torch.stack([Y % 2 == 0, Y > 4, Y % 3 == 0], 1).float()
TUMOURS, IS_BENIGN = tumours()
PATIENTS, PROGRESS = patients()


def classifier(loss=None, model=None, x=X, y=Y, **options):
    return on_tensors(x, y, model or mlp(64, 10), loss or CrossEntropyLossFlat(), **options)


def segmenter(loss=None, n_out=2, y=MASKS, stride=1, last=()):
    model = nn.Sequential(nn.Conv2d(1, 8, 3, stride, 1), nn.ReLU(), nn.Conv2d(8, n_out, 1), *last)
    return on_tensors(IMAGES, y, model, loss or CrossEntropyLossFlat(axis=1), lr=3e-2)


def binary(loss, *last, y=IS_BENIGN):
    return on_tensors(TUMOURS, y, mlp(30, 1, *last), loss)


def regressor(loss=None, n_out=1, y=PROGRESS):
    return on_tensors(PATIENTS, y, mlp(10, n_out, width=8), loss or MSELossFlat())


def yes_or_no(y_block=None, kind=int):
    df = patient_table()
    df = df.assign(progression=(df.progression > 0).astype(kind))
    splits = list(range(320)), list(range(320, 400))
    table = TabularPandas(df, [Normalize], [], ["bmi", "bp", "s5"], "progression", y_block=y_block, splits=splits)
    return tabular_learner(table.dataloaders(bs=32), layers=[8], loss_func=CrossEntropyLossFlat(), lr=1e-2)


def returning(wrap, loss=None):
    return classifier(loss, mlp(64, 10, Apply(wrap)))


def with_bare_optimizer():
    learn = classifier()
    learn.opt = torch.optim.Adam(learn.model.parameters())
    return learn


def with_ready_optimizer():
    model = mlp(64, 10)
    return classifier(model=model, opt_func=torch.optim.Adam(model.parameters()))


def with_two_targets():
    learn = on_rows(*[list(zip(X, Y, Y, strict=True))] * 2, mlp(64, 10), CrossEntropyLossFlat())
    learn.dls.n_inp = 1
    return learn


def convolution(*first, channels=1):
    return nn.Sequential(*first, nn.Conv2d(channels, 10, 8), nn.Flatten())


class Slip(NamedTuple):
    "A faulty learner, and what its fix must say. Unless `corrected` follows that advice, the fix itself is run."

    build: Callable
    fix: str
    corrected: Callable | None = None


ARGUMENTS = {
    "torch Adam": Slip(lambda: classifier(opt_func=torch.optim.Adam), "opt=torch.optim.Adam"),
    "torch Adam, groups": Slip(lambda: classifier(opt_func=torch.optim.AdamW, splitter=body_and_head), "OptimWrapper"),
    "partial of torch SGD": Slip(
        lambda: classifier(opt_func=partial(torch.optim.SGD, momentum=0.9), lr=0.1), "Wrapper"
    ),
    "lambda": Slip(lambda: classifier(opt_func=lambda p, lr: torch.optim.Adam(p, lr)), "OptimWrapper"),
    "ready-made optimizer": Slip(with_ready_optimizer, "OptimWrapper"),
    "bare learn.opt": Slip(with_bare_optimizer, "OptimWrapper"),
    "optimizer's name": Slip(lambda: classifier(opt_func="adam"), "= Adam"),
    "loss class": Slip(lambda: classifier(nn.CrossEntropyLoss), r"CrossEntropyLoss\(\)"),
    "flat loss class": Slip(lambda: classifier(CrossEntropyLossFlat), r"Flat\(\)"),
    "loss factory": Slip(lambda: regressor(MSELossFlat), r"MSELossFlat\(\)"),
    "loss's name": Slip(lambda: on_table(patient_table(), loss_func="mse", layers=[4]), "train_ds"),
    "loss of each row": Slip(lambda: classifier(CrossEntropyLossFlat(reduction="none")), "'mean'"),
    "loss as a number": Slip(lambda: classifier(lambda p, y: F.cross_entropy(p, y).item()), "item", classifier),
    "MixUp, module": Slip(lambda: classifier(nn.CrossEntropyLoss(torch.ones(10)), cbs=MixUp()), "y_int"),
    "MixUp, function": Slip(lambda: classifier(F.cross_entropy, cbs=MixUp()), "CrossEntropyLossFlat"),
    "MixUp, partial": Slip(lambda: classifier(partial(F.cross_entropy, label_smoothing=0.1), cbs=MixUp()), "y_int"),
    "MixUp, integers under BCE": Slip(
        lambda: classifier(BCEWithLogitsLossFlat(), mlp(64, 3), y=SEVERAL.long(), cbs=MixUp()),
        r"y.float\(\)",
        lambda: classifier(BCEWithLogitsLossFlat(), mlp(64, 3), y=SEVERAL, cbs=MixUp()),
    ),
    "MixUp, classes under BCE": Slip(lambda: classifier(BCEWithLogitsLossFlat(), cbs=MixUp()), "CrossEntropy"),
    "two MixUps": Slip(lambda: classifier(cbs=[MixUp(), MixUp()]), "remove_cbs"),
    "CutMix on vectors": Slip(lambda: classifier(cbs=CutMix()), "remove_cb"),
    "MixUp on a table": Slip(lambda: on_table(patient_table(), cat=["sex"], layers=[4], cbs=MixUp()), "remove_cb"),
    "two inputs": Slip(
        lambda: on_rows(*[list(zip(X, X, Y, strict=True))] * 2, mlp(64, 10), F.nll_loss), "n_inp", classifier
    ),
}

OUTPUTS = {
    "tuple": Slip(lambda: returning(lambda x: (x, x.mean())), r"pred\[0\]"),
    "scores second": Slip(lambda: returning(lambda x: [x.mean(), x], nn.CrossEntropyLoss()), r"pred\[1\]"),
    "dict": Slip(lambda: returning(lambda x: dict(aux=-x, out=x), LabelSmoothingCrossEntropy()), "'out'"),
    "tuple, own loss": Slip(lambda: returning(lambda x: (x, None), lambda p, y: F.cross_entropy(p, y)), r"pred\[0\]"),
    "two alike": Slip(lambda: returning(lambda x: (-x, x)), "only the scores", classifier),
    "one output for RNNCallback": Slip(lambda: classifier(cbs=[RNNCallback(), RNNRegularizer(2)]), "remove_cbs"),
    "one number": Slip(lambda: returning(torch.mean), "Return the scores", classifier),
    "no return": Slip(lambda: returning(lambda x: None), "return", classifier),
    "raw scores": Slip(lambda: binary(nn.BCELoss(), y=IS_BENIGN[:, None]), "BCEWithLogits"),
    "raw scores, flat": Slip(lambda: binary(BCELossFlat()), "BCEWithLogits"),
}

TARGETS = {
    "table of 0 and 1": Slip(yes_or_no, "^Build.*CategoryBlock", lambda: yes_or_no(CategoryBlock())),
    "table of 0.0 and 1.0": Slip(lambda: yes_or_no(kind=float), "CategoryBlock", lambda: yes_or_no(CategoryBlock())),
    "quantities": Slip(lambda: regressor(CrossEntropyLossFlat()), "MSELossFlat"),
    "quantities, wide head": Slip(lambda: regressor(nn.CrossEntropyLoss(), 5), r"MSELossFlat.*in_features, 1\)"),
    "words": Slip(lambda: classifier(y=[str(int(label)) for label in Y]), "CategoryBlock", classifier),
    "two targets": Slip(with_two_targets, "one argument for each", classifier),
    "255 under BCELoss": Slip(lambda: binary(BCELossFlat(), nn.Sigmoid(), y=IS_BENIGN * 255), "y > 127"),
}

SHAPES = {
    "axis": Slip(lambda: segmenter(CrossEntropyLossFlat(weight=torch.tensor([1.0, 2.0]))), "axis = 1"),
    "axis, focal": Slip(lambda: segmenter(FocalLossFlat()), "axis = 1"),
    "axis, sequence": Slip(lambda: segmenter(nn.CrossEntropyLoss(), last=[Apply(lambda x: x.movedim(1, -1))]), "Flat"),
    "BCE on labels": Slip(lambda: classifier(BCEWithLogitsLossFlat()), r"CrossEntropyLossFlat\(\)"),
    "BCE on masks": Slip(lambda: segmenter(BCEWithLogitsLossFlat()), r"CrossEntropyLossFlat\(axis=1\)"),
    "MSE on labels": Slip(lambda: classifier(MSELossFlat()), "CrossEntropyLossFlat"),
    "several labels": Slip(lambda: classifier(model=mlp(64, 3), y=SEVERAL), "BCEWithLogitsLossFlat"),
    "one-hot": Slip(lambda: classifier(y=F.one_hot(Y)), "argmax"),
    "soft labels": Slip(lambda: classifier(y=F.one_hot(Y) * 0.9 + 0.01), "nn.CrossEntropyLoss"),
    "column of labels": Slip(lambda: classifier(nn.CrossEntropyLoss(), y=Y[:, None]), "CrossEntropyLossFlat"),
    "column, weighted": Slip(
        lambda: classifier(nn.CrossEntropyLoss(torch.ones(10)), y=Y[:, None]), r"Flat\(weight=learn.loss_func.weight\)"
    ),
    "one output, yes or no": Slip(
        lambda: on_tensors(TUMOURS, IS_BENIGN.long(), mlp(30, 1, nn.Flatten(0)), CrossEntropyLossFlat()), "BCE"
    ),
    "row under BCE": Slip(lambda: binary(nn.BCEWithLogitsLoss()), "BCEWithLogitsLossFlat"),
    "wide head": Slip(lambda: regressor(n_out=3), r"model\[2\] = nn.Linear\(.*, 1\)"),
    "small output": Slip(
        lambda: segmenter(stride=2),
        r"Upsample\(size=\(8, 8\)",
        lambda: segmenter(stride=2, last=[nn.Upsample(size=(8, 8), mode="bilinear")]),
    ),
    "colour masks": Slip(lambda: segmenter(y=MASKS[:, None].repeat(1, 3, 1, 1)), "colour", segmenter),
    "classifier on masks": Slip(lambda: classifier(model=mlp(64, 2), y=MASKS), "each pixel", segmenter),
    "no pooling": Slip(lambda: segmenter(n_out=10, y=Y), "AdaptiveAvgPool2d", classifier),
    "lost rows": Slip(lambda: returning(lambda x: x.view(-1, 20)), "batch axis", classifier),
    "no Flatten": Slip(lambda: classifier(x=IMAGES), r"model\[0\].*flatten\(1\)"),
    "channels last": Slip(lambda: classifier(model=convolution(), x=IMAGES.movedim(1, -1)), r"movedim\(-1, 1\)"),
    "no channel axis": Slip(lambda: classifier(model=convolution(), x=IMAGES[:, 0]), "unsqueeze"),
    "other channels": Slip(lambda: classifier(model=convolution(channels=3), x=IMAGES), "n_in=1", classifier),
    "no Flatten, other width": Slip(lambda: classifier(model=mlp(60, 10), x=IMAGES), "Flatten.*=64", classifier),
    "norm": Slip(lambda: classifier(model=mlp(64, 10, nn.BatchNorm1d(8))), "num_features=10", classifier),
}

TYPES = {
    "float labels": Slip(lambda: classifier(y=Y.float()), r"y.long\(\)"),
    "masks divided by 255": Slip(lambda: segmenter(y=MASKS / 255), "do not divide", segmenter),
    "integers under BCE": Slip(lambda: binary(nn.BCEWithLogitsLoss(), y=IS_BENIGN[:, None].long()), "Flat"),
    # An older PyTorch fails in the loss itself, and fastai's own loss converts its targets.
    "float64 targets": Slip(
        lambda: regressor(F.mse_loss, y=PROGRESS[:, None].double()),
        "y.float" if torch.__version__ >= "2.7" else "MSELossFlat",
    ),
    "float64 inputs": Slip(lambda: classifier(x=X.double()), r"x\[0\].float\(\),"),
    "bytes": Slip(lambda: classifier(x=(X * 255).byte()), "/ 255"),
    "float64 model": Slip(lambda: classifier(model=mlp(64, 10).double()), "learn.model.float"),
}

LABELS = {
    "0 and 255": Slip(lambda: segmenter(y=MASKS * 255), "y > 127", segmenter),
    "0 and 255, blurred": Slip(lambda: segmenter(y=(X * 255).long().view(-1, 8, 8)), "y > 127", segmenter),
    "three greys": Slip(lambda: segmenter(n_out=3, y=(X * 2.9).long().view(-1, 8, 8) * 100), "0, 100, 200", segmenter),
    "-1 and 1": Slip(lambda: classifier(model=mlp(64, 2), y=(Y > 4) * 2 - 1), r"\[-1, 1\]", classifier),
    "from 1": Slip(lambda: classifier(y=Y + 1), "subtract 1", classifier),
    "narrow head": Slip(lambda: classifier(model=mlp(64, 9)), "every class", classifier),
    "more codes than outputs": Slip(lambda: on_masks(lambda p: p // 100, 2, "abc"), "out_channels=3", segmenter),
}

SLIPS = {
    "argument-mismatch": ARGUMENTS,
    "output-mismatch": OUTPUTS,
    "target-mismatch": TARGETS,
    "shape-mismatch": SHAPES,
    "dtype-mismatch": TYPES,
    "target-out-of-range": LABELS,
}


def explained(call, *args, **kwargs):
    with pytest.raises(GuardError) as caught:
        call(*args, **kwargs)
    [finding] = caught.value.findings
    print(finding)
    return finding


@pytest.mark.parametrize("code, name", [(code, name) for code, slips in SLIPS.items() for name in slips])
def test_the_fix_makes_it_learn(code, name):
    slip = SLIPS[code][name]
    learn = start(slip.build)
    finding = explained(learn.fit, 1)
    assert finding.code == code and re.search(slip.fix, finding.fix) and "ignore_index" not in finding.fix
    if slip.corrected:
        learn = start(slip.corrected)
    else:
        follow(finding.fix, learn)
    assert code in ("argument-mismatch", "target-out-of-range") or finding.evidence["tried"] == (not slip.corrected)
    learn.guard.findings.clear()
    assert learns(learn) and not codes(learn)


@pytest.mark.parametrize("name", ["torch Adam", "two MixUps", "tuple", "float64 targets", "axis", "loss class"])
def test_a_sweep_and_a_diagnosis_explain_it_too(name):
    [(code, slip)] = [(code, slips[name]) for code, slips in SLIPS.items() if name in slips]
    assert explained(start(slip.build).lr_find, show_plot=False).code == code
    assert [f.code for f in start(slip.build, guard=False).diagnose()] == [code]


def test_the_users_except_clause_still_catches_it():
    with pytest.raises(AttributeError) as caught:
        start(ARGUMENTS["torch Adam"].build).fit_one_cycle(1)
    assert isinstance(caught.value, GuardError)


def test_freezing_with_an_optimizer_of_pytorchs():
    assert "OptimWrapper" in explained(start(ARGUMENTS["torch Adam"].build).freeze).fix


def test_a_void_label_beside_two_classes_may_be_ignored():
    void = MASKS.where(X.view(-1, 8, 8) != 0.5, 255)
    assert "ignore_index=255" in explained(start(lambda: segmenter(y=void)).fit, 1).fix
    assert learns(start(lambda: segmenter(CrossEntropyLossFlat(axis=1, ignore_index=255), y=void)))


def test_where_the_evidence_does_not_decide_there_is_no_fix():
    assert explained(start(lambda: classifier(lambda p, y: (p - y).mean())).fit, 1).fix == ""


def test_a_loss_of_the_users_is_not_replaced():
    finding = explained(start(lambda: classifier(lambda p, y: F.binary_cross_entropy_with_logits(p, y))).fit, 1)
    assert re.match("In your loss.*CrossEntropy", finding.fix)


@pytest.mark.parametrize("method", ["fit", "fit_one_cycle", "fit_flat_cos", "fine_tune"])
def test_rate_and_epochs_swapped(method):
    learn = start(classifier)
    before = weights(learn)
    finding = explained(getattr(learn, method), 0.02, 3)
    assert finding.code == "argument-mismatch" and finding.fix.partition("  #")[0] == f"learn.{method}(3, 0.02)"
    assert not differing(before, weights(learn))
    follow(finding.fix, learn)
    assert learn.recorder.values[-1][1] < 1.5


RATES = {
    "text": ("fit", "1e-3", r"float\('1e-3'\)"),
    "text, scheduled": ("fit_one_cycle", "1e-3", "float"),
    "too many": ("fit_one_cycle", [1e-3, 1e-2], "lr_max=0.001"),
    "array": ("fit", np.array([1e-3, 1e-2]), "lr=0.001"),
    "slice": ("fine_tune", slice(1e-4, 1e-2), "base_lr=0.01"),
    "callbacks": ("fit", [Callback()], "cbs="),
}


@pytest.mark.parametrize("case", RATES)
def test_a_rate_that_is_none(case):
    method, rate, fix = RATES[case]
    learn = start(classifier)
    finding = explained(getattr(learn, method), 1, rate)
    assert finding.code == "argument-mismatch" and re.search(fix, finding.fix) and learns(learn)


@pytest.mark.parametrize("method", ["fit", "fit_one_cycle", "fine_tune"])
def test_a_sweeps_whole_result_as_the_rate(method):
    learn = start(classifier)
    result = learn.lr_find(show_plot=False, suggest_funcs=(steep, minimum), num_it=30)
    assert "result.steep" in explained(getattr(learn, method), 1, result).fix


def test_a_schedule_for_momentum_that_the_optimizer_lacks():
    learn = start(lambda: classifier(opt_func=partial(OptimWrapper, opt=torch.optim.Adagrad), lr=0.1))
    assert "fit_flat_cos" in explained(learn.fit_one_cycle, 1).fix
    learn.fit_flat_cos(4)
    assert learn.recorder.values[-1][1] < 1


def test_an_odd_rate_that_works_is_not_blamed_for_another_crash():
    learn = start(lambda: classifier(model=mlp(63, 10), splitter=body_and_head))
    assert explained(learn.fit, np.int64(1), (torch.tensor(1e-3), np.float32(1e-2))).code == "shape-mismatch"


def test_a_crash_in_a_callback_names_it():
    class Noise(Callback):
        def before_batch(self):
            noise = torch.randn(63)
            self.learn.xb = (self.x + noise,)

    finding = explained(start(lambda: classifier(cbs=Noise())).fit, 1)
    assert (finding.code, finding.fix) == ("shape-mismatch", "") and re.search("(?s)Noise.*63", finding.message)


@pytest.mark.parametrize(
    "types, code",
    [
        (("torch.cuda.HalfTensor", "torch.FloatTensor"), "device-mismatch"),
        (("torch.FloatTensor", "torch.cuda.HalfTensor"), "device-mismatch"),
        (("torch.FloatTensor", "MPSFloatType"), "device-mismatch"),
        (("CUDABFloat16Type", "torch.FloatTensor"), "device-mismatch"),
        (("MPSFloatType", "MPSHalfType"), "dtype-mismatch"),
        (("CUDABFloat16Type", "torch.cuda.FloatTensor"), "dtype-mismatch"),
        (("torch.cuda.DoubleTensor", "torch.cuda.FloatTensor"), "dtype-mismatch"),
    ],
)
def test_a_convolutions_complaint(types, code):
    def complain(x):
        raise RuntimeError("Input type ({}) and weight type ({}) should be the same".format(*types))

    assert explained(start(lambda: returning(complain)).fit, 1).code == code
