"A run that learns the wrong thing, or nothing, says so. Each builder makes a faulty learner, or its sound twin."

import numpy as np
import pandas as pd
import pytest
import torch
import torch.nn.functional as F
from datasets_kit import (
    DIGITS,
    Fault,
    convnet,
    digits,
    drawn,
    mlp,
    on_folder,
    on_masks,
    on_rows,
    on_tensors,
    patients,
    start,
    stops_for,
    tumours,
    warns_of,
    write,
    write_folder,
)
from fastai.callback.core import Callback
from fastai.callback.tracker import EarlyStoppingCallback, SaveModelCallback
from fastai.data.block import RegressionBlock
from fastai.data.transforms import RandomSplitter
from fastai.layers import SigmoidRange
from fastai.learner import Learner
from fastai.losses import BCEWithLogitsLossFlat, CrossEntropyLossFlat, MSELossFlat
from fastai.metrics import accuracy, accuracy_multi, mae
from fastai.vision.data import ImageDataLoaders
from fastcore.basics import noop
from kit import fails_with
from torch import nn


def softmax_before_cross_entropy(sound):
    return on_tensors(*digits(), mlp(64, 10, nn.Identity() if sound else nn.Softmax(1)), CrossEntropyLossFlat())


def sigmoid_before_bce_with_logits(sound):
    return on_tensors(*tumours(), mlp(30, 1, nn.Identity() if sound else nn.Sigmoid()), BCEWithLogitsLossFlat())


def raw_scores_into_nll(sound):
    return on_tensors(*digits(), mlp(64, 10, nn.LogSoftmax(1) if sound else nn.Identity()), nn.NLLLoss())


def column_against_row(sound, loss_func=F.mse_loss):
    x, y = patients()
    return on_tensors(x, y[:, None] if sound else y, mlp(10, 1), loss_func)


def column_against_row_in_own_loss(sound):
    return column_against_row(sound, lambda pred, y: ((pred - y) ** 2).mean().sqrt())


def masks_of_255_under_bce(sound):
    return on_masks(lambda pixels: (pixels > 120) * (1 if sound else 255), 1, loss_func=BCEWithLogitsLossFlat())


def narrow_y_range(sound):
    return on_tensors(*patients(noop), mlp(10, 1, SigmoidRange(0, 350 if sound else 100)), MSELossFlat())


def one_folder_of_images(sound):
    files = write_folder() if sound else [write(f"digits/scans/{i}.png", drawn(i)) for i in range(60)]
    return on_folder(files, RandomSplitter(seed=0))


def whole_numbers_read_as_classes(sound):
    "`from_df` takes any one label column for classes."
    files = [write(f"scans/{i}.png", drawn(i)).name for i in range(160)]
    df = pd.DataFrame(dict(file=files, ink=DIGITS.data[:160].sum(1).astype(int)))
    y_block = RegressionBlock() if sound else None
    dls = ImageDataLoaders.from_df(df, folder="scans", y_block=y_block, seed=0, bs=16, num_workers=0)
    return Learner(dls, convnet(dls.c), lr=3e-2)


def accuracy_of_one_column(sound):
    x, y = tumours()
    metric = accuracy_multi if sound else accuracy
    return on_tensors(x, y[:, None], mlp(30, 1), BCEWithLogitsLossFlat(), metrics=metric)


def accuracy_of_many_labels(sound):
    "200 training batches an epoch."
    x, y = digits(1000)
    labels, metric = torch.stack([y % 2 == 0, y > 4, y % 3 == 0], 1).float(), accuracy_multi if sound else accuracy
    return on_tensors(x, labels, mlp(64, 3), BCEWithLogitsLossFlat(), bs=4, metrics=metric)


def keeps_the_largest_error(sound):
    "A tracker takes larger for better unless the name has 'loss' or 'error' in it."
    saver = SaveModelCallback(monitor="mae", comp=np.less if sound else None)
    x, y = patients()
    return on_tensors(x, y[:, None] + 3, mlp(10, 1), MSELossFlat(), metrics=mae, cbs=saver)


def misspelt_monitor(sound):
    saver = SaveModelCallback(monitor="accuracy" if sound else "acuracy")
    return on_tensors(*digits(), mlp(64, 10), CrossEntropyLossFlat(), metrics=accuracy, cbs=saver)


def tracker_without_validation(sound):
    "200 training batches an epoch."
    stopper = EarlyStoppingCallback(monitor="train_loss" if sound else "valid_loss")
    return on_rows(list(zip(*digits(800), strict=True)), [], mlp(64, 10), CrossEntropyLossFlat(), bs=4, cbs=stopper)


def dead_units(sound):
    model = mlp(64, 10)
    nn.init.constant_(model[0].bias, 0 if sound else -10)
    return on_tensors(*digits(), model, CrossEntropyLossFlat())


def tiny_rate(sound):
    return on_tensors(*digits(), mlp(64, 10), CrossEntropyLossFlat(), lr=1e-2 if sound else 1e-9)


def huge_rate(sound):
    return on_tensors(*patients(), mlp(10, 1), MSELossFlat(), lr=1e-2 if sound else 100)


SHAPES, RESHAPE = r"32\W+1\b|32x1\b", "squeeze|view|reshape|flat|None|ravel"
SILENT = [
    Fault(softmax_before_cross_entropy, "output-mismatch", "softmax"),
    Fault(sigmoid_before_bce_with_logits, "output-mismatch", "sigmoid"),
    Fault(raw_scores_into_nll, "output-mismatch", "nll", "log_?softmax|cross_?entropy"),
    Fault(column_against_row, "loss-broadcast", SHAPES, RESHAPE),
    Fault(column_against_row_in_own_loss, "loss-broadcast", SHAPES, RESHAPE),
    Fault(masks_of_255_under_bce, "target-mismatch", "255", "255|> ?0"),
    Fault(narrow_y_range, "target-mismatch", "100", "range"),
    Fault(one_folder_of_images, "target-mismatch", "scans"),
    Fault(accuracy_of_one_column, "metric-mismatch", "accuracy", "accuracy_multi|thresh|sigmoid|> ?0"),
    Fault(keeps_the_largest_error, "monitor-mismatch", "mae", "less", epochs=5),
    Fault(dead_units, "not-learning", "dead|zero|never", epochs=20),  # 320 steps
    Fault(tiny_rate, "not-learning", "move|change|1e-0?9", epochs=20),
    Fault(huge_rate, "blow-up", fix="lr|rate"),
]
LATE_CRASHES = [
    Fault(accuracy_of_many_labels, "metric-mismatch", "accuracy", "accuracy_multi", epochs=1),
    Fault(tracker_without_validation, "monitor-mismatch", "valid_loss", epochs=1),
]
CRASHES = [
    *LATE_CRASHES,
    Fault(misspelt_monitor, "monitor-mismatch", "acuracy", "accuracy"),
    Fault(whole_numbers_read_as_classes, "target-mismatch|bad-item", fix="RegressionBlock", epochs=4),
]
AT_A_GLANCE = (softmax_before_cross_entropy, column_against_row, masks_of_255_under_bce, misspelt_monitor)


def each(faults):
    return pytest.mark.parametrize("fault", faults, ids=lambda fault: fault.build.__name__)


@each(SILENT)
def test_a_silent_fault_is_a_warning(fault):
    warns_of(fault)


@each(CRASHES)
def test_a_crash_is_explained(fault):
    stops_for(fault)


@each(LATE_CRASHES)
def test_a_crash_at_the_end_of_the_epoch_comes_within_50_batches(fault):
    learn, batches = start(fault.build, False), []
    with fails_with(fault.code):
        learn.fit(1, cbs=Callback(after_backward=batches.append))
    assert len(learn.dls.train) == 200 and len(batches) <= 50


@each([fault for fault in SILENT + CRASHES if fault.build in AT_A_GLANCE])
def test_diagnose_finds_it_without_a_fit(fault):
    fault.among(list(start(fault.build, False, guard=False).diagnose()))
    assert list(start(fault.build, True, guard=False).diagnose()) == []
