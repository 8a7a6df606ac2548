"One run of a recipe: its data, then its learner, then its fit. A fault steps in between these."

import hashlib
import math
from collections.abc import Callable
from copy import deepcopy
from typing import Any

import torch
from fastai.callback.core import Callback
from fastai.callback.progress import ProgressCallback
from fastai.callback.tracker import TrackerCallback
from fastai.learner import Learner
from fastai.torch_core import set_seed
from fastcore.basics import noop

from .data import Data
from .recipes import Recipe

STEPS_TO_LEARN = 40


class Run:
    def __init__(self, recipe: Recipe, seed: int = 0, guard: Callable[[], Callback] | None = None) -> None:
        set_seed(seed)
        self.recipe, self.guard = recipe, guard
        self.data = recipe.data()
        self.learn: Learner | None = None
        self.reported: list[Any] = []  # what `check_data` found
        self.culprits: list[int] | None = None  # the rows that a fault has spoilt, which alone may be named

    def build(self, data: Data | None = None) -> Learner:
        "A quiet learner on the run's data as it is now, or on `data`."
        self.learn = self.recipe.learner(self.recipe.loaders(data or self.data)).remove_cb(ProgressCallback)
        self.learn.logger, self.untrained = noop, deepcopy(self.learn.model.state_dict())
        return self.learn.add_cb(self.guard()) if self.guard else self.learn

    def fit(self, epochs: int | None = None, lr: Any = None) -> None:
        "Follow the recipe's schedule, with its own number of epochs and rate unless others are given."
        self.recipe.schedule(self.learn or self.build(), epochs or self.recipe.epochs, lr or self.recipe.lr)

    def learns(self) -> bool:
        "Whether a short fit ends with a lower validation loss than the untrained weights have."
        learn = self.learn
        learn.guard.findings.clear()
        self.fit(min(self.recipe.epochs, math.ceil(STEPS_TO_LEARN / len(learn.dls.train))))
        learn.remove_cbs([TrackerCallback])  # `validate` fails under one that watches a metric
        trained, now = learn.validate()[0], learn.model.state_dict()
        fitting = {name: t for name, t in self.untrained.items() if name in now and t.shape == now[name].shape}
        learn.model.load_state_dict(fitting, strict=False)
        return trained < learn.validate()[0]

    def check_data(self) -> None:
        self.reported += (self.learn or self.build()).check_data()

    def findings(self) -> list[Any]:
        return [*self.learn.guard.findings, *self.reported] if self.learn else []

    def weights(self) -> str:
        "A hash of the bytes of every parameter and buffer."
        digest = hashlib.sha256()
        for value in self.learn.model.state_dict().values():
            digest.update(value.as_subclass(torch.Tensor).numpy().tobytes())
        return digest.hexdigest()
