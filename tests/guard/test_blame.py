"Telling a fault of the data from one of the weights, and naming the right rows."

import math

import pytest
import torch
import torch.nn.functional as F
from fastai.callback.core import Callback
from fastai.callback.training import GradientAccumulation
from fastai.data.load import DataLoader, SkipItemException
from fastai.optimizer import SGD
from kit import Apply, codes, data, differing, fails_with, finding, make, net, nonfinite, weights, with_cell
from torch import nn


def test_a_run_of_bad_gradients_from_the_data_keeps_the_progress():
    def model():
        normalise = Apply(lambda h: h / (h.square().sum(1, keepdim=True).sqrt() + 1e-6))
        return nn.Sequential(nn.Linear(64, 16, bias=False), normalise, nn.Linear(16, 10))

    x, y = data()
    x[128:224] = 0
    learn = make(model, (x, y), dl=dict(bs=8))
    learn.dls.train.shuffle, before = False, weights(learn)
    with fails_with("nonfinite-input", "gradient of 0.weight"):
        learn.fit(1, 1e-2)
    assert differing(before, weights(learn)) and learn.guard.discarded is None


def test_a_bad_last_batch_is_skipped_when_a_callback_reshapes_the_output():
    def pool(cb):
        cb.learn.pred = cb.pred.view(-1, 2, 5).sum(2)

    def loss(pred, y):
        return F.mse_loss(pred, y) + 0.01 * (pred[:, 0] - pred[:, 0].mean()).square().sum() / (len(y) - 1)

    x, _ = data()
    options = dict(loss_func=loss, dl=dict(n_train=257, drop_last=False), cbs=[Callback(after_pred=pool)])
    learn = make(lambda: nn.Linear(64, 10), (x, x[:, 20:22].clone()), **options)
    learn.fit(2, 1e-2)
    assert codes(learn) == {"nonfinite-loss"} and len(learn.recorder.values) == 2


def test_an_unlabelled_last_batch_after_a_rise_in_the_loss():
    x, y = data()
    y[224:256] = -100
    learn = make(xy=(x, y), loss_func=lambda p, y: F.cross_entropy(p, y) * (1 if learn.iter < 5 else 50))
    learn.dls.train.shuffle = False
    learn.fit(2)
    assert codes(learn) == {"nonfinite-loss"}


def test_a_bad_row_in_the_only_validation_batch():
    learn = make(lambda: nn.Sequential(Apply(torch.log1p), net()), with_cell(-3, 300), dl=dict(n_train=288))
    learn.fit(2)
    assert finding(learn, "nonfinite-activation").evidence["items"] == [12]


@pytest.mark.parametrize("company", [list, lambda: [GradientAccumulation(64)]])
def test_a_divergence_is_rolled_back_under_raise_too(company):
    x, y = data()
    options = dict(loss_func=F.mse_loss, opt_func=SGD, guard=dict(on_nonfinite="raise"), cbs=company())
    learn = make(lambda: nn.Sequential(nn.Linear(64, 16), nn.Linear(16, 1)), (x, y.float()[:, None]), **options)
    before = weights(learn)
    with fails_with("diverged"):
        learn.fit(4, 0.5)
    assert not differing(before, weights(learn))


class Centre(nn.Module):
    def __init__(self):
        super().__init__()
        self.mean = nn.Parameter(torch.zeros(16), requires_grad=False)

    def forward(self, x):
        self.mean.data.lerp_(x.detach().mean(0), 0.1)
        return x - self.mean


class CentreOutput(Callback):
    def __init__(self):
        self.mean = torch.zeros(10)

    def after_pred(self):
        self.mean = self.mean.lerp(self.pred.detach().mean(0), 0.1)
        self.learn.pred = self.pred - self.mean


@pytest.mark.parametrize("options", [lambda: dict(model=lambda: net(Centre())), lambda: dict(cbs=[CentreOutput()])])
def test_a_running_average_outside_the_buffers_is_taken_back(options):
    learn = make(xy=with_cell(math.nan), **options())
    learn.fit(2)
    assert [f.evidence["items"] for f in learn.guard.findings] == [[173]] * 2 and not nonfinite(learn)


def test_a_gradient_whose_square_overflows_does_not_stop_adam():
    learn = make(lambda: nn.Linear(64, 10), with_cell(1e25))
    learn.fit(1)
    assert finding(learn, "nonfinite-state").evidence["parameters"] == ["weight"]
    assert "sqr_avg" not in learn.opt.state[learn.model.weight]


def without_threes(row):
    if row[1] == 3:
        raise SkipItemException
    return row


@pytest.mark.parametrize(
    "hook, items",
    [
        (dict(after_item=without_threes), None),
        (dict(before_batch=lambda rows: sorted(rows, key=lambda row: int(row[1]))), None),
        (dict(before_batch=lambda rows: rows), [173]),
    ],
)
def test_no_innocent_item_is_named(hook, items):
    learn = make()
    learn.dls.train = DataLoader(list(zip(*with_cell(math.nan), strict=True))[:256], bs=32, drop_last=True, **hook)
    learn.fit(1)
    assert finding(learn, "nonfinite-input").evidence.get("items") == items
