"The faults. Each takes a run of any recipe that it can apply to, spoils it in one way, and trains."

import math
import os
import shutil
from collections import namedtuple
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F
from fastai import losses, metrics
from fastai.callback.mixup import MixHandler, MixUp
from fastai.callback.tracker import EarlyStoppingCallback, SaveModelCallback
from fastai.callback.training import GradientAccumulation, ShortEpochCallback
from fastai.data.transforms import IntToFloatTensor, Normalize
from fastai.layers import SigmoidRange
from fastai.learner import Learner
from fasttransform import ItemTransform, Pipeline
from PIL import Image
from torch import Tensor, nn

from .run import Run
from .traits import LONG, Traits

Inject = Callable[[Run], None]


class NoEffect(Exception):
    "The change did not produce the fault in this recipe, so there is nothing to name."


@dataclass(frozen=True)
class Fault:
    name: str
    codes: list[str]  # the first is the one that it is counted under; any of them is right
    applies: Callable[[Traits], bool]
    inject: Inject
    curable: bool = True  # False for a fault that is faked, and so would come back after any fix


FAULTS: dict[str, Fault] = {}


def fault(
    codes: str, applies: Callable[[Traits], bool] = lambda _: True, curable: bool = True
) -> Callable[[Inject], Inject]:
    "Declare a fault. Its docstring is its name in the scorecard."

    def declare(inject: Inject) -> Inject:
        FAULTS[inject.__name__] = Fault(inject.__doc__, codes.split(), applies, inject, curable)
        return inject

    return declare


def end_with(run: Run, last_step: Callable[[Tensor], Any]) -> Learner:
    "Build the learner, with one more step at the end of its model. A text model returns its predictions first."

    def change(model: nn.Module, inputs: Any, output: Any) -> Any:
        return (last_step(output[0]), *output[1:]) if isinstance(output, tuple) else last_step(output)

    learn = run.build()
    layers = getattr(learn.model, "layers", learn.model)
    if isinstance(last_step, nn.Module) and type(layers) is nn.Sequential:
        layers.append(last_step)
    else:  # as in a `forward`, which no pasted line can edit
        learn.model.register_forward_hook(change)
    return learn


def class_axis(run: Run) -> int:
    return 1 if run.data.target == "mask" else -1


# The model, the loss and the targets


@fault("output-mismatch", lambda t: t.loss == "cross-entropy")
def softmax(run: Run) -> None:
    "A softmax before cross-entropy"
    end_with(run, nn.Softmax(class_axis(run)))
    run.fit(1)


@fault("output-mismatch", lambda t: t.loss == "BCE with logits")
def sigmoid(run: Run) -> None:
    "A sigmoid before BCE with logits"
    end_with(run, nn.Sigmoid())
    run.fit(1)


@fault("output-mismatch", lambda t: t.loss == "cross-entropy")
def scores_into_nll(run: Run) -> None:
    "Raw scores into `NLLLoss`"
    learn = run.build()
    learn.loss_func = losses.BaseLoss(nn.NLLLoss, axis=class_axis(run))
    learn.loss_func.y_int, learn.loss_func.func.ignore_index = True, 255  # for MixUp, and for a void label
    run.fit(1)


@fault("output-mismatch", lambda t: t.loss == "BCE with logits")
def scores_into_bce(run: Run) -> None:
    "Raw scores into `BCELoss`"
    run.build().loss_func = losses.BCELossFlat()
    run.fit(1)


@fault("output-mismatch", lambda t: t.known_loss and t.source != "text")  # `RNNCallback` would pick one of them
def two_outputs(run: Run) -> None:
    "Two outputs for a loss that takes one"
    end_with(run, lambda output: (output, output.mean()))
    run.fit(1)


def broadcast(run: Run, loss_func: Callable[[Tensor, Tensor], Tensor]) -> None:
    "Predictions of the shape [n, 1] for targets of the shape [n], or the reverse."
    learn = end_with(run, lambda pred: pred.view(-1, 1) if learn.y.ndim == 1 else pred.view(-1))
    learn.loss_func = loss_func
    run.fit(1)


@fault("loss-broadcast", lambda t: t.one_number)
def broadcast_in_mse(run: Run) -> None:
    "A column against a row, in `F.mse_loss`"
    broadcast(run, F.mse_loss)


@fault("loss-broadcast", lambda t: t.one_number)
def broadcast_in_own_loss(run: Run) -> None:
    "A column against a row, in the user's loss"
    broadcast(run, lambda pred, y: (y - pred).cosh().clamp(max=1e6).log().mean())


@fault("target-mismatch", lambda t: t.loss == "BCE with logits")
def targets_of_255(run: Run) -> None:
    "Targets of 0 and 255 under BCE"
    run.data.frame[run.data.targets] *= 255
    run.fit(1)


@fault("target-mismatch", lambda t: t.loss == "BCE with logits")
def targets_of_1_and_2(run: Run) -> None:
    "Classes numbered 1 and 2 under BCE"
    run.data.frame[run.data.targets] += 1
    run.fit(1)


@fault("target-mismatch shape-mismatch", lambda t: t.loss == "cross-entropy")
def bce_for_classes(run: Run) -> None:
    "BCE where cross-entropy belongs"
    run.build().loss_func = losses.BCEWithLogitsLossFlat()
    run.fit(1)


@fault("target-mismatch", lambda t: t.y_range)
def targets_beyond_y_range(run: Run) -> None:
    "Targets on twice the scale of `y_range`"
    run.data.frame[run.data.targets] *= 2
    run.fit(1)


@fault("target-mismatch", lambda t: t.loss == "regression" and t.target == "numbers" and not t.y_range)
def narrow_sigmoid_range(run: Run) -> None:
    "A `sigmoid_range` that covers half of the targets"
    low, high = np.quantile(run.data.frame[run.data.targets].iloc[run.data.train], [0.25, 0.75]).tolist()
    end_with(run, SigmoidRange(low, high))
    run.fit(1)


@fault("target-mismatch bad-item", lambda t: t.one_number and t.inferred_loss and t.source != "ids")
def numbers_as_classes(run: Run) -> None:
    "A continuous column read as classes"
    run.data.target = "class"
    run.build().metrics = []
    run.fit(1)


@fault("target-mismatch metric-mismatch", lambda t: t.classes > 0 and t.inferred_loss and t.source == "table")
def classes_as_numbers(run: Run) -> None:
    "Class numbers read as a regression"
    frame, column = run.data.frame, run.data.targets[0]
    frame[column], run.data.target = pd.factorize(frame[column])[0], "numbers"
    run.fit(1)


@fault("target-mismatch", lambda t: t.classes > 0)
def single_class(run: Run) -> None:
    "A single class in the whole set"
    run.data.frame[run.data.targets] = "images"
    run.build().metrics = []
    run.learn.remove_cbs([SaveModelCallback, EarlyStoppingCallback])  # they watched the metrics
    run.fit(1)


# Metrics and trackers


def fit_with(run: Run, metric: Any = None, cbs: Any = (), epochs: int = 1) -> None:
    learn = run.build().add_cbs(list(cbs))
    if metric:
        learn.metrics = [*learn.metrics, metric]
    run.fit(epochs)


@fault("metric-mismatch", lambda t: t.known_loss and t.target in ("numbers", "labels"))
def accuracy_without_classes(run: Run) -> None:
    "`accuracy` on a regression, on one column or on many labels"
    fit_with(run, metrics.accuracy)


@fault("metric-mismatch", lambda t: t.target == "mask")
def accuracy_on_masks(run: Run) -> None:
    "`accuracy` on masks, along the wrong axis"
    fit_with(run, metrics.accuracy)


@fault("metric-mismatch", lambda t: t.classes > 0)
def accuracy_multi_on_classes(run: Run) -> None:
    "`accuracy_multi` on single labels"
    fit_with(run, metrics.accuracy_multi)


@fault("metric-mismatch", lambda t: t.classes > 0)
def rmse_on_classes(run: Run) -> None:
    "`rmse` on classes"
    fit_with(run, metrics.rmse)


@fault("metric-mismatch", lambda t: t.classes > 2)
def binary_f1(run: Run) -> None:
    "A binary `F1Score` on more than two classes"
    fit_with(run, metrics.F1Score())


@fault("monitor-mismatch")
def misspelt_monitor(run: Run) -> None:
    "A tracker that watches `val_loss`"
    fit_with(run, cbs=[EarlyStoppingCallback("val_loss")])


@fault("monitor-mismatch", lambda t: t.validates)
def tracker_without_validation(run: Run) -> None:
    "A tracker of `valid_loss`, with no validation set"
    run.data.valid = []
    fit_with(run, cbs=[EarlyStoppingCallback()])


@fault("monitor-mismatch", lambda t: t.loss == "regression")
def keeps_the_worst(run: Run) -> None:
    "A tracker that keeps the largest `mse`"
    fit_with(run, metrics.mse, [SaveModelCallback("mse", fname="worst")], epochs=3)


@fault("monitor-mismatch", lambda t: t.validates)
def always_nan(run: Run) -> None:
    "A tracker of a metric that is always NaN"

    def score(pred: Any, y: Tensor) -> float:
        return math.nan

    fit_with(run, score, [SaveModelCallback("score", fname="best")])


@fault("monitor-mismatch", lambda t: t.validates and t.metrics)
def shifted_column(run: Run) -> None:
    "A tracker that reads the next column, after `ShortEpochCallback`"
    fit_with(run, cbs=[ShortEpochCallback(0.5, short_valid=False), SaveModelCallback(fname="short")], epochs=2)


# The course of training


def fit_at_length(run: Run, lr: float | None = None) -> None:
    run.fit(lr=lr)
    if run.learn.train_iter < LONG:
        raise NoEffect


@fault("not-learning", lambda t: t.long and t.known_loss)
def tiny_rate(run: Run) -> None:
    "A rate ten million times too low"
    fit_at_length(run, run.recipe.lr / 1e7)


@fault("not-learning", lambda t: t.long and t.known_loss and t.relu)
def dead_units(run: Run) -> None:
    "Every ReLU is dead"
    for module in run.build().model.modules():
        if isinstance(module, nn.ReLU):
            module.register_forward_pre_hook(lambda _, inputs: inputs[0] - 1000)
    fit_at_length(run)


@fault("not-learning")
def never_steps(run: Run) -> None:
    "Accumulation over more items than the fit has"
    run.build().remove_cb(GradientAccumulation).add_cb(GradientAccumulation(10**6))
    run.fit(2)


@fault("blow-up diverged not-learning", lambda t: t.validates)  # the others are GANs, which the check leaves out
def huge_rate(run: Run) -> None:
    "A rate ten thousand times too high, where the loss ends at three times its start or more"
    run.fit(min(run.recipe.epochs, 4), run.recipe.lr * 1e4)
    first, *_, last = run.learn.recorder.losses
    if last - first < 2 * abs(first):
        raise NoEffect


# Crashes


@contextmanager
def must_crash() -> Iterator[None]:
    yield
    raise NoEffect


@fault("argument-mismatch")
def pytorch_optimizer(run: Run) -> None:
    "`torch.optim.Adam` as `opt_func`"
    learn = run.build()
    learn.opt_func, learn.opt = torch.optim.Adam, None
    run.fit(1)


@fault("argument-mismatch", lambda t: t.classes > 0 and t.source in ("files", "tensors"))
def mixup_without_y_int(run: Run) -> None:
    "MixUp with PyTorch's own cross-entropy"
    run.build().remove_cb(MixHandler).add_cb(MixUp()).loss_func = nn.CrossEntropyLoss()
    run.fit(1)


@fault("argument-mismatch")
def whole_sweep_result(run: Run) -> None:
    "All of `lr_find`'s suggestions as the rate"
    suggestions = namedtuple("SuggestedLRs", "minimum steep valley slide")(1e-2, 3e-3, 2e-3, 5e-3)
    with must_crash():  # it is a valid rate for a model with four parameter groups
        run.fit(1, suggestions)


@fault("argument-mismatch")
def rate_and_epochs_swapped(run: Run) -> None:
    "The rate and the number of epochs swapped"
    run.fit(run.recipe.lr, 3)


@fault("dtype-mismatch", lambda t: t.loss == "regression")
def float64_targets(run: Run) -> None:
    "Float64 targets, which crash the Recorder"
    loader = run.build().dls.train
    transforms = loader.after_batch
    if hasattr(transforms, "add"):
        transforms.add(DoubleTargets())
    else:
        loader.after_batch = DoubleTargets()
    with must_crash():
        run.fit(1)


class DoubleTargets(ItemTransform):
    order = 100

    def encodes(self, batch: Any) -> Any:
        return (*batch[:-1], batch[-1].double())


@fault("out-of-memory", curable=False)
def out_of_memory(run: Run) -> None:
    "The forward pass raises CUDA's out-of-memory error"

    def fail(_: Tensor) -> None:
        raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")

    end_with(run, fail)
    run.fit(1)


@fault("worker-died")
def worker_dies(run: Run) -> None:
    "A loader's worker process ends"
    loader = run.build().dls.train
    workers = getattr(loader, "fake_l", loader)  # where fastai keeps the settings that PyTorch reads
    workers.num_workers, workers.prefetch_factor, workers.worker_init_fn = 1, 2, lambda _: os._exit(1)
    run.fit(1)


@fault("load-mismatch")
def saved_with_another_head(run: Run) -> None:
    "Loading a model with a larger last layer"
    learn = run.build()
    file, weights = learn.save("other", with_opt=False), learn.model.state_dict()
    name = [name for name, value in learn.model.named_parameters() if value.ndim > 1][-1]
    torch.save(weights | {name: torch.cat([weights[name], weights[name]])}, file)
    learn.load("other")


@fault("load-mismatch", lambda t: t.classes > 0 and t.named)
def saved_with_other_classes(run: Run) -> None:
    "Loading a model that was saved with other classes"
    frame, column = run.data.frame, run.data.targets[0]
    renamed = frame.assign(**{column: frame[column].replace(frame[column].min(), "zebra")})
    run.build(replace(run.data, frame=renamed)).save("other")
    run.build().load("other")


@fault("load-mismatch", lambda t: t.normalises or (t.source == "table" and t.numeric))
def saved_with_other_statistics(run: Run) -> None:
    "Loading a model that was saved with another normalisation"
    if "file" in run.data.inputs:
        normalize = next(tfm for tfm in run.build().dls.train.after_batch.fs if isinstance(tfm, Normalize))
        normalize.mean, normalize.std = normalize.mean + 0.4, normalize.std * 2
    else:
        run.build(replace(run.data, frame=run.data.frame.assign(**run.data.frame[measures(run)] * 10)))
    run.learn.save("other")
    run.build().load("other")


# The data


def measures(run: Run) -> list[str]:
    "The continuous inputs that vary, the most varied first."
    spread = run.data.frame[[name for name in run.data.inputs if name not in run.data.categories]].std()
    return list(spread[spread > 0].sort_values(ascending=False).index)


def set_cells(run: Run, rows: list[int], column: str, value: Any) -> None:
    run.data.frame.loc[run.data.frame.index[rows], column] = value
    run.culprits = rows


def copy_of(file: Path) -> Path:
    Path("copies").mkdir(exist_ok=True)
    return Path(shutil.copy(file, Path("copies") / f"{file.parent.name}-{file.name}"))


def damage_a_file(run: Run, damage: Callable[[Path], Any]) -> None:
    "The file is in the validation set if there is one, because fastai reads some training files as it sets up."
    row = (run.data.valid or run.data.train)[-3]
    file = copy_of(run.data.frame.file.iloc[row])
    damage(file)
    set_cells(run, [row], "file", file)


def data_fault(
    codes: str, applies: Callable[[Traits], bool], in_a_fit: Callable[[Traits], bool] = lambda _: True
) -> Callable[[Inject], None]:
    "Declare a fault twice: for a fit to find, and for `check_data`."

    def declare(spoil: Inject) -> None:
        def fit(run: Run) -> None:
            spoil(run)
            run.fit(1)

        def check(run: Run) -> None:
            spoil(run)
            run.check_data()

        name, key = spoil.__doc__, spoil.__name__
        FAULTS[key] = Fault(name, codes.split(), lambda t: applies(t) and in_a_fit(t), fit)
        FAULTS[f"{key}_checked"] = Fault(f"{name}, by `check_data`", codes.split(), applies, check)

    return declare


@data_fault("bad-item", lambda t: t.source == "files")
def truncated_file(run: Run) -> None:
    "A truncated image"
    damage_a_file(run, lambda file: file.write_bytes(file.read_bytes()[:70]))


@data_fault("bad-item", lambda t: t.source == "files" and not t.resizes)
def larger_image(run: Run) -> None:
    "An image of another size"
    damage_a_file(run, lambda file: Image.open(file).resize((24, 24)).save(file))


# With text, fastai meets the label while it builds the loaders, before there is a learner to guard.
@data_fault("bad-item target-out-of-range", lambda t: t.classes > 0 and t.source in ("files", "table"))
def unseen_label(run: Run) -> None:
    "A label that only a validation item has"
    set_cells(run, run.data.valid[-3:-2], run.data.targets[0], "aardvark")


@data_fault("nonfinite-input", lambda t: t.numeric or t.target in ("numbers", "labels"))
def infinite_values(run: Run) -> None:
    "Two validation rows with an infinite value"
    column = run.data.targets[0] if run.data.target in ("numbers", "labels") else measures(run)[0]
    set_cells(run, run.data.valid[2:4], column, math.inf)


@data_fault("split-leak", lambda t: t.held_out, in_a_fit=lambda t: t.named)  # a fit starts from equal names
def overlapping_splits(run: Run) -> None:
    "A third of the validation items are training items too"
    run.culprits = run.data.valid[::3]
    run.data.train = run.data.train + run.culprits


@fault("split-leak", lambda t: t.held_out and not t.coarse)
def copied_items(run: Run) -> None:
    "Training items copied into the validation set under new names, by `check_data`"
    data, originals = run.data, run.data.train[:5]
    copies = data.frame.iloc[originals].set_axis(range(9000, 9005))
    if "file" in copies:
        copies["file"] = copies.file.map(copy_of)
    added = list(range(len(data.frame), len(data.frame) + 5))
    data.frame, data.valid, run.culprits = pd.concat([data.frame, copies]), data.valid + added, originals + added
    run.check_data()


def is_supervised_table(t: Traits) -> bool:
    return t.source == "table" and t.target != "input"


@data_fault("target-leak", lambda t: is_supervised_table(t) and t.target == "numbers")
def target_among_inputs(run: Run) -> None:
    "The target column among the inputs"
    run.data.inputs.append(run.data.targets[0])


@data_fault("target-leak", is_supervised_table)
def copy_of_the_target(run: Run) -> None:
    "A copy of the target among the inputs"
    data = run.data
    data.frame["outcome"] = data.frame[data.targets[0]]
    data.inputs.append("outcome")
    if data.target == "class":
        data.categories.append("outcome")


def scale_validation(run: Run, columns: list[str], factor: float) -> None:
    run.data.frame.loc[run.data.frame.index[run.data.valid], columns] *= factor
    run.fit(1)


@fault("split-shift", lambda t: t.numeric and t.held_out)
def validation_on_another_scale(run: Run) -> None:
    "Validation inputs 255 times the training inputs"
    scale_validation(run, measures(run), 255)


@fault("split-shift", lambda t: t.numeric and t.held_out)
def one_column_in_other_units(run: Run) -> None:
    "One validation column in units a thousand times smaller"
    scale_validation(run, measures(run)[:1], 1000)


@fault("split-shift", lambda t: t.source == "files" and t.held_out)
def validation_images_unscaled(run: Run) -> None:
    "Validation images left at 0 to 255"
    valid = run.build().dls.valid
    tfms = [IntToFloatTensor(div=1.0) if isinstance(tfm, IntToFloatTensor) else tfm for tfm in valid.after_batch.fs]
    valid.after_batch = Pipeline(tfms, split_idx=1)
    run.fit(1)


@fault("unshuffled", lambda t: t.classes > 0 or (t.target == "labels" and t.columns == 1))
def sorted_by_class(run: Run) -> None:
    "Training items sorted by class, and not shuffled"
    labels = run.data.frame[run.data.targets[0]].to_numpy()
    run.data.train, run.data.shuffle = sorted(run.data.train, key=labels.__getitem__), False
    if torch.cat([batch[-1] for batch in run.build().dls.train]).flatten().diff().lt(0).any():
        raise NoEffect  # the loader has an order of its own
    run.fit(1)


@fault("many-skipped", lambda t: t.source == "tensors" or t.target in ("numbers", "labels"))
def many_missing_values(run: Run) -> None:
    "A NaN in about a third of the training batches"
    rows = run.data.train[:: int(2.5 * len(run.data.train) / len(run.build().dls.train))]
    set_cells(run, rows, run.data.targets[0] if run.data.target in ("numbers", "labels") else measures(run)[0], np.nan)
    run.build()
    run.fit(2)
