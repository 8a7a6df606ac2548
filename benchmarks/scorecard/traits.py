"What a recipe is like, read from its learner without the guard. Each fault says from these where it can apply."

from dataclasses import dataclass

import torch.nn.functional as F
from fastai import losses
from fastai.data.core import TfmdDL
from fastai.data.transforms import Normalize
from fastai.layers import SigmoidRange
from fastai.vision.augment import RandomResizedCrop, Resize
from torch import nn

from .recipes import RECIPES
from .run import Run

LONG = 200  # steps; `not-learning` judges no shorter fit
LOSSES = {
    "cross-entropy": (nn.CrossEntropyLoss, F.cross_entropy, losses.LabelSmoothingCrossEntropy, losses.FocalLoss),
    "BCE with logits": (nn.BCEWithLogitsLoss, F.binary_cross_entropy_with_logits),
    "probabilities": (nn.BCELoss, nn.NLLLoss),
    "regression": (nn.MSELoss, nn.L1Loss),
}


@dataclass(frozen=True)
class Traits:
    loss: str  # a key of `LOSSES`, or "other"
    target: str  # as in `Data`
    columns: int  # of the target
    classes: int  # 0 unless the target is a class
    source: str  # "files", "text", "ids", "table" or "tensors"
    named: bool  # its items have names, and not only positions
    coarse: bool  # many of its inputs are equal by chance
    validates: bool
    held_out: bool  # its validation items are not its training items
    long: bool
    relu: bool
    y_range: bool
    resizes: bool
    normalises: bool
    metrics: bool
    inferred_loss: bool  # fastai chose the loss from the targets

    @property
    def known_loss(self) -> bool:
        return self.loss != "other"

    @property
    def numeric(self) -> bool:
        "Its inputs are columns of measurements."
        return self.source in ("table", "tensors") and not self.coarse

    @property
    def one_number(self) -> bool:
        "The model predicts one number for each item."
        return self.loss == "regression" and self.columns == 1


def family(loss_func: object) -> str:
    inner = getattr(loss_func, "func", loss_func)
    return next((name for name, kinds in LOSSES.items() if inner in kinds or type(inner) in kinds), "other")


def source(run: Run) -> str:
    if isinstance(run.learn.dls.train, TfmdDL):
        return {"file": "files", "text": "text", "user": "ids"}.get(run.data.inputs[0], "table")
    return "tensors"


def traits_of(name: str) -> Traits:
    recipe = RECIPES[name]
    run = Run(recipe)
    data, learn = run.data, run.build()
    named, modules = isinstance(learn.dls.train, TfmdDL), list(learn.model.modules())
    tfms = [*learn.dls.train.after_item.fs, *learn.dls.train.after_batch.fs] if named else []
    return Traits(
        loss=family(learn.loss_func),
        target=data.target,
        columns=len(data.targets),
        classes=data.frame[data.targets[0]].nunique() if data.target == "class" else 0,
        source=source(run),
        named=named,
        coarse=data.frame[data.inputs].duplicated().mean() > 0.05,
        validates=bool(data.valid),
        held_out=bool(set(data.valid) - set(data.train)),
        long=recipe.epochs * len(learn.dls.train) >= LONG,
        relu=any(isinstance(module, nn.ReLU) for module in modules),
        y_range=any(isinstance(module, SigmoidRange) or getattr(module, "y_range", None) for module in modules),
        resizes=any(isinstance(tfm, Resize | RandomResizedCrop) for tfm in tfms),
        normalises=any(isinstance(tfm, Normalize) for tfm in tfms),
        metrics=bool(learn.metrics),
        inferred_loss=named and learn.loss_func is getattr(learn.dls.train_ds, "loss_func", None),
    )
