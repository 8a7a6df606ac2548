"`output-mismatch` and `loss-broadcast`, in fastai's losses, PyTorch's and the user's own."

import contextlib

import pytest
import torch
import torch.nn.functional as F
from apps import build
from datasets_kit import on_folder, on_masks, start, write_folder
from fastai.callback.mixup import MixUp
from fastai.layers import SigmoidRange, sigmoid_range
from fastai.losses import (
    BaseLoss,
    BCELossFlat,
    BCEWithLogitsLossFlat,
    DiceLoss,
    FocalLossFlat,
    LabelSmoothingCrossEntropy,
)
from kit import Apply, CpuMixedPrecision, codes
from torch import nn
from torch.distributions import Normal
from torch.overrides import has_torch_function

from .learners import binary, classifier, follow, learns, only_finding, regression

PASTED = {
    "softmax": lambda: classifier(nn.Softmax(1)),
    "softmax, PyTorch's loss": lambda: classifier(nn.Softmax(1), loss=F.cross_entropy),
    "softmax, focal": lambda: classifier(nn.Softmax(1), loss=FocalLossFlat()),
    "softmax, smoothing": lambda: classifier(nn.Softmax(1), loss=LabelSmoothingCrossEntropy()),
    "softmax, MixUp": lambda: classifier(nn.Softmax(1), cbs=MixUp()),
    "softmax, float16": lambda: classifier(nn.Softmax(1), cbs=CpuMixedPrecision()),
    "softmax, own": lambda: classifier(nn.Softmax(1), loss=lambda p, y: (p.logsumexp(1) - p[range(len(y)), y]).mean()),
    "sigmoid, cross-entropy": lambda: classifier(nn.Sigmoid()),
    "sigmoid, nested": lambda: binary(nn.Sequential(nn.Sigmoid())),
    "one output, cross-entropy": lambda: binary(loss=nn.CrossEntropyLoss(), target=lambda y: y[:, None]),
    "raw scores, NLLLoss": lambda: classifier(loss=nn.NLLLoss()),
    "y_range": lambda: binary(SigmoidRange(0, 1)),
    "softmax, NLLLoss": lambda: classifier(nn.Softmax(1), loss=F.nll_loss),
    "log_softmax over the batch": lambda: classifier(nn.LogSoftmax(0), loss=F.nll_loss),
}


@pytest.mark.parametrize("slip", PASTED)
def test_the_pasted_fix_for_an_output_learns(slip):
    learn = PASTED[slip]()
    assert [finding.code for finding in learn.diagnose()] == ["output-mismatch"]
    assert learns(follow(only_finding(learn, "output-mismatch"), learn))


DESCRIBED = {
    "forward": lambda: classifier(Apply(lambda x: x.softmax(1).view(len(x), -1))),
    "from the loss": lambda: classifier(loss=lambda p, y: F.cross_entropy(p.softmax(1), y)),
    "without y_range": lambda: binary(Apply(lambda x: sigmoid_range(x, 0, 1))),
    "with log_softmax": lambda: classifier(Apply(lambda x: x.softmax(1)), loss=F.nll_loss),
    "with a sigmoid": lambda: binary(Apply(lambda x: x.softmax(1)), loss=BCELossFlat()),
    "dim=1": lambda: classifier(Apply(lambda x: x.log_softmax(0)), loss=F.nll_loss),
}


@pytest.mark.parametrize("fix", DESCRIBED)
def test_the_fix_names_the_place(fix):
    assert fix in only_finding(DESCRIBED[fix](), "output-mismatch").fix


def test_a_text_classifier_whose_callback_adds_to_the_loss_in_place():
    only_finding(build("text_classifier", True, loss_func=nn.NLLLoss()), "output-mismatch")


def test_raw_scores_into_a_flattened_nll_under_mixup_and_on_masks():
    loss = BaseLoss(nn.NLLLoss)
    loss.y_int = True
    only_finding(classifier(loss=loss, cbs=MixUp()), "output-mismatch")
    learn = start(lambda: on_masks(lambda pixels: pixels > 100, 2, loss_func=BaseLoss(nn.NLLLoss, axis=1)))
    assert learns(follow(only_finding(learn, "output-mismatch"), learn))


def test_a_softmax_before_dice():
    learn = start(lambda: on_masks(lambda pixels: pixels > 100, 2, loss_func=DiceLoss()))
    learn.model.append(nn.Softmax(1))
    assert learns(follow(only_finding(learn, "output-mismatch"), learn))


@pytest.mark.parametrize("loss", [F.mse_loss, nn.MSELoss(), nn.L1Loss()], ids=["function", "mse", "l1"])
def test_the_pasted_fix_for_broadcasting_learns(loss):
    learn = regression(loss=loss)
    assert learns(follow(only_finding(learn, "loss-broadcast"), learn), 4)


OWN_LOSSES = {
    "huber": F.smooth_l1_loss,
    "target first": lambda p, y: (y - p).abs().mean(),
    "scaled": lambda p, y: (p * 2 - y.double() * 2).square().mean().float(),
    "likelihood": lambda p, y: -Normal(p, 1.0).log_prob(y).mean(),
}


@pytest.mark.parametrize("name", OWN_LOSSES)
def test_an_own_loss_learns_once_the_targets_have_the_predictions_shape(name):
    loss = OWN_LOSSES[name]
    finding = only_finding(regression(loss=loss), "loss-broadcast")
    assert finding.evidence["result"] == (32, 32) and "view_as(cb.pred)" in finding.fix
    assert learns(follow(finding, regression(loss=loss)), 4)


def test_a_row_of_predictions_against_a_column_of_targets():
    only_finding(regression(nn.Flatten(0), loss=F.mse_loss, target=lambda y: y[:, None]), "loss-broadcast")


def cox(pred, y):
    at_risk = (y[None] >= y[:, None]).float()
    return -(pred[:, 0] - (pred.exp() * at_risk.T).sum(0).log()).mean()


ON_PURPOSE = {
    "a risk set": lambda: regression(loss=cox),
    "as many bins as rows": lambda: regression(loss=lambda p, y: (p - torch.linspace(-1, 1, 32)).square().mean()),
    "every pair": lambda: regression(loss=lambda p, y: (p - y[None]).abs().min(1).values.mean()),
    "an added axis": lambda: regression(nn.Flatten(0), loss=lambda p, y: (p[:, None] - y).abs().min(1).values.mean()),
    "nll_loss as an index": lambda: classifier(
        nn.Softmax(1), loss=lambda p, y: -(-F.nll_loss(p, y, reduction="none")).log().mean()
    ),
    "the log of a softmax": lambda: classifier(Apply(lambda x: (x.softmax(1) + 1e-8).log()), loss=F.nll_loss),
    "vmap": lambda: regression(loss=lambda p, y: torch.vmap(F.mse_loss)(p[:, 0], y).mean()),
    "bounded scores": lambda: classifier(SigmoidRange(-15, 15)),
    "a gated score": lambda: binary(Apply(lambda x: x * x.sigmoid() - 1), loss=BCEWithLogitsLossFlat()),
}


@pytest.mark.parametrize("run", ON_PURPOSE)
def test_what_is_done_on_purpose(run):
    learn = ON_PURPOSE[run]()
    learn.fit(1)
    assert not codes(learn), learn.guard.report


def test_the_loss_is_called_once_a_batch_and_nothing_listens_after_a_crash():
    calls = []

    def loss(pred, y):
        calls.append(None)
        return F.cross_entropy(pred, y) if len(calls) != 22 else 1 / 0

    learn = classifier(loss=loss)
    learn.fit(1)
    assert len(calls) == len(learn.dls.train) + len(learn.dls.valid) == 20
    with pytest.raises(ZeroDivisionError):
        learn.fit(1)
    assert not has_torch_function((torch.ones(1),))


def test_predict_gives_a_label_once_the_loss_can_decode():
    files = write_folder()
    learn = start(lambda: on_folder(loss_func=nn.CrossEntropyLoss()))
    learn.fit(3)
    with contextlib.suppress(IndexError):
        learn.predict(files[0])
    [finding] = learn.guard.findings
    assert finding.code == "output-mismatch"
    assert follow(finding, learn).predict(files[0])[0] == files[0].parent.name and len(learn.guard.findings) == 1
