"""Random combinations of loader, model, callbacks, optimizer, device and fault, each from a seed.

A recovered fit must equal a stock fit in which the reported action is made by hand, and a resumed fit an unbroken one.
`pytest -m slow tests/recovery/test_differential.py` runs a thousand of them.
"""

import itertools
import math
import random
from collections import defaultdict
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple
from unittest.mock import patch

import numpy as np
import pytest
import torch
from fastai.callback.core import Callback, CancelBatchException, TrainEvalCallback
from fastai.callback.mixup import CutMix, MixUp
from fastai.callback.progress import ProgressCallback
from fastai.callback.tracker import ReduceLROnPlateau
from fastai.callback.training import GradientAccumulation, GradientClip
from fastai.data.core import DataLoaders
from fastai.data.load import DataLoader
from fastai.learner import Learner
from fastai.losses import CrossEntropyLossFlat
from fastai.optimizer import SGD, Adam, ranger
from fastai.torch_core import set_seed
from fastcore.basics import noop
from kit import AdamW, CpuMixedPrecision, body_and_head, differing, weights
from torch import nn

from fastai_guard import CheckpointCB, GuardCB

N_TRAIN, N_VALID, BS, FITS_IN_MEMORY, NO_CLASS = 22, 8, 8, 4, 99


# ---- What is combined


class Images:
    "Small images of three classes. Where `by_hand`, an item that cannot be read is marked instead."

    def __init__(self, case, size, by_hand):
        generator = torch.Generator().manual_seed(size)
        self.y = torch.arange(size) % 3
        self.x = torch.randn(size, 1, 4, 4, generator=generator) + self.y.view(-1, 1, 1, 1) - 1
        self.is_augmented = case.is_augmented and size == N_TRAIN
        bad = [n for n in case.bad_items if n < size][: 2 if size == N_TRAIN else 1]
        self.unreadable, self.by_hand = bad if case.fault == "unreadable item" else [], by_hand
        if case.fault == "NaN row":
            self.x[bad] = math.nan
        if case.fault == "label without a class":
            self.y[bad] = NO_CLASS
        if case.fault == "wild row" and size == N_TRAIN:
            self.x[bad[0]] *= 1e6

    def __len__(self):
        return len(self.y)

    def __getitem__(self, n):
        if n in self.unreadable and self.by_hand:
            return self.x[n] * math.nan, self.y[n]
        if n in self.unreadable:
            raise OSError("image file is truncated")
        return self.x[n] + (0.1 * torch.randn(4) * random.random() if self.is_augmented else 0), self.y[n]


TorchLoader = torch.utils.data.DataLoader
LOADERS = {
    "fastai": partial(DataLoader, shuffle=True),
    "fastai, whole batches": partial(DataLoader, shuffle=True, drop_last=True),
    "fastai, in order": DataLoader,
    "PyTorch": partial(TorchLoader, shuffle=True),
    "PyTorch, own generator": lambda *a, **k: TorchLoader(*a, shuffle=True, generator=torch.Generator(), **k),
}


class NumpyMask(nn.Module):
    def forward(self, x):
        return x * torch.from_numpy(np.random.rand(*x.shape) > 0.2).to(x.device) if self.training else x


class OwnMask(nn.Module):
    def __init__(self):
        super().__init__()
        self.generator = torch.Generator().manual_seed(1)

    def forward(self, x):
        return x * (torch.rand(x.shape, generator=self.generator) > 0.2).to(x.device) if self.training else x


class RunningScale(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("size", torch.ones(()))

    def forward(self, x):
        if self.training:
            self.size.lerp_(x.detach().float().abs().mean().clamp(max=10), 0.2)
        return x / self.size.clone()


LAYERS = {
    "dropout": partial(nn.Dropout, 0.2),
    "BatchNorm": partial(nn.BatchNorm1d, 8),
    "NumPy mask": NumpyMask,
    "own generator": OwnMask,
    "running scale": RunningScale,
}


def run_out_of_memory(*_):
    raise torch.OutOfMemoryError("CUDA out of memory.")


class Model(nn.Sequential):
    "Where `by_hand`, it cuts a batch that is too large itself."

    def __init__(self, case, by_hand):
        super().__init__(nn.Linear(16, 8), nn.ReLU(), *(LAYERS[name]() for name in case.layers), nn.Linear(8, 3))
        self.rows = FITS_IN_MEMORY if case.fault == "out of memory" else BS
        self.fails_in_backward = case.fails_in_backward
        self.by_hand, self.writes_to_input, self.gives_two = by_hand, case.writes_to_input, "pick" in case.callbacks

    def scores(self, x):
        scores = super().forward((x.mul_(0.5) if self.writes_to_input else x).flatten(1))
        if len(x) > self.rows and self.fails_in_backward and scores.requires_grad:
            scores.register_hook(run_out_of_memory)
        elif len(x) > self.rows:
            run_out_of_memory()
        return scores

    def forward(self, x):
        parts = x.tensor_split(math.ceil(len(x) / self.rows)) if self.by_hand else [x]
        scores = torch.cat([self.scores(part.clone() if len(parts) > 1 else part) for part in parts])
        return (scores, scores.detach()) if self.gives_two else scores


def rates(opt):
    return np.array([group["lr"] for group in opt.hypers])


class Pick(Callback):
    def after_pred(self):
        self.learn.pred = self.pred[0]


class StepDecay(Callback):
    order, run_valid = 70, False

    def before_batch(self):
        self.opt.set_hyper("lr", 0.05 if self.pct_train < 0.6 else 0.005)


class HalvesEachEpoch(Callback):
    def after_epoch(self):
        self.opt.set_hyper("lr", rates(self.opt) / 2)


class DecaysAfterEachBatch(Callback):
    run_valid = False

    def after_batch(self):
        self.opt.set_hyper("lr", rates(self.opt) * 0.95)


class CountedNoise(Callback):
    run_valid, batches = False, 0

    def before_batch(self):
        self.batches += 1
        self.learn.xb = (self.x + np.random.rand() / self.batches,)


CALLBACKS = {  # at most one from each row
    "mixing": {"MixUp": MixUp, "CutMix": CutMix},
    "accumulation": {"accumulation": partial(GradientAccumulation, 2 * BS)},
    "clipping": {"clipping": partial(GradientClip, 0.5)},
    "precision": {"float16": partial(CpuMixedPrecision, init_scale=64)},
    "output": {"pick": Pick},
    "input": {"noise": CountedNoise},
    "rate": {
        "steps": StepDecay,
        "plateau": partial(ReduceLROnPlateau, min_delta=10, factor=2),
        "each epoch": HalvesEachEpoch,
        "each batch": DecaysAfterEachBatch,
    },
}
OPTIMIZERS = {"SGD": SGD, "momentum": partial(SGD, mom=0.9), "Adam": Adam, "ranger": ranger, "AdamW": AdamW}
METHODS = {
    "fit": lambda learn, epochs: learn.fit(epochs, [0.02, 0.05]),
    "fit_one_cycle": lambda learn, epochs: learn.fit_one_cycle(epochs, slice(0.02, 0.05)),
    "fit_flat_cos": lambda learn, epochs: learn.fit_flat_cos(epochs, 0.05),
    "fine_tune": lambda learn, epochs: learn.fine_tune(epochs - 1, 0.05, lr_mult=2),
}
FAULTS = ["none", "NaN row", "label without a class", "unreadable item", "out of memory", "wild row", "NaN weights"]


@dataclass
class Case:
    fault: str
    bad_items: list
    fault_at: int  # the training batch after which the weights are spoilt
    fails_in_backward: bool  # where memory runs out
    loader: str
    workers: int
    is_augmented: bool
    layers: list
    writes_to_input: bool
    callbacks: list
    optimizer: str
    method: str
    epochs: int
    device: str
    stop: tuple  # the event at which the run is broken off, and with what
    stop_share: float
    every_steps: int | None


def draw_case(seed):
    draw = random.Random(seed)
    device = "sim:0" if draw.random() < 0.15 else "cpu"
    callbacks = [draw.choice(list(row)) for row in CALLBACKS.values() if draw.random() < 0.35]
    fault = FAULTS[seed % len(FAULTS)]
    is_long = fault == "NaN weights" and draw.random() < 0.25  # enough for a good point after the start
    epochs = 8 if is_long else 3 if "plateau" in callbacks else 2
    return Case(
        fault=fault,
        bad_items=draw.sample(range(N_TRAIN), 2),
        fault_at=draw.randrange(4) + 19 * is_long,
        fails_in_backward=device == "cpu" and draw.random() < 0.3,
        loader=draw.choice(list(LOADERS)),
        workers=int(draw.random() < 0.04),
        is_augmented=draw.random() < 0.4,
        layers=[name for name in LAYERS if draw.random() < 0.3],
        writes_to_input=draw.random() < 0.2,
        callbacks=[name for name in callbacks if name != "float16" or device == "cpu"],
        optimizer=draw.choice(list(OPTIMIZERS)),
        method=draw.choice(list(METHODS)),
        epochs=epochs,
        device=device,
        stop=draw.choice([("after_batch", KeyboardInterrupt), ("before_batch", SystemExit), ("after_pred", OSError)]),
        stop_share=draw.random(),
        every_steps=draw.choice([None, None, None, 2]),
    )


def learner(case, *cbs, by_hand=False):
    set_seed(0)
    train = LOADERS[case.loader](Images(case, N_TRAIN, by_hand), batch_size=BS, num_workers=case.workers)
    dls = DataLoaders(train, DataLoader(Images(case, N_VALID, by_hand), BS), device=case.device)
    own = [make() for row in CALLBACKS.values() for name, make in row.items() if name in case.callbacks]
    options = dict(opt_func=OPTIMIZERS[case.optimizer], splitter=lambda model: body_and_head(nn.Sequential(*model)))
    learn = Learner(dls, Model(case, by_hand), CrossEntropyLossFlat(), cbs=[*own, *cbs], **options)
    learn.remove_cb(ProgressCallback)
    learn.logger = noop
    return learn


# ---- The actions, by hand


class Actions:
    "What the findings of a recovered fit say was done, by the number of the fit within the call."

    def __init__(self):
        self.scales, self.passed_over = {}, defaultdict(set)

    def add(self, finding, fit, steps_in_epoch):
        if "restored" in finding.evidence:
            epoch = int(finding.evidence["restored"].split()[-1])
            self.passed_over[fit] = {step for step in self.passed_over[fit] if step < epoch * steps_in_epoch}
            if "scale" in finding.evidence:
                self.scales[fit, epoch] = finding.evidence["scale"]
        elif "step" in finding.evidence:
            self.passed_over[fit].add(finding.evidence["step"])


class FirstByHand(Callback):
    "Drops the bad rows, and notes what it takes to pass over a batch."

    order = -100

    def __init__(self, case):
        self.case = case

    def before_fit(self):
        self.has_met_bad_row = False

    def before_batch(self):
        self.kept = [buffer.clone() for buffer in self.model.buffers()]
        good = self.x.flatten(1).isfinite().all(1) & (self.y != NO_CLASS)
        if not good.all():
            self.learn.xb, self.learn.yb = (self.x[good],), (self.y[good],)
            if self.training and self.train_iter and not self.has_met_bad_row and self.case.fault != "unreadable item":
                self.drop_gradients()  # the first batch that shows the fault has been through its backward pass
            self.has_met_bad_row = True

    def drop_gradients(self):
        self.opt.zero_grad()
        if "accumulation" in self.case.callbacks:
            self.gradient_accumulation.count = 0

    def after_step(self):
        self.opt.set_hyper("lr", self.own_rates)


class LastByHand(Callback):
    "Passes over the wild batches, and scales the rate for the step alone."

    order, fit_number, scale = 100, -1, 1.0

    def __init__(self, actions):
        self.actions = actions

    def before_fit(self):
        self.fit_number += 1

    def before_epoch(self):
        self.scale = self.actions.scales.get((self.fit_number, self.epoch), self.scale)

    def after_backward(self):
        if self.train_iter in self.actions.passed_over[self.fit_number]:
            for buffer, values in zip(self.model.buffers(), self.first_by_hand.kept, strict=True):
                buffer.copy_(values)
            self.first_by_hand.drop_gradients()
            raise CancelBatchException

    def before_step(self):
        self.first_by_hand.own_rates = rates(self.opt)
        self.opt.set_hyper("lr", rates(self.opt) * self.scale)

    def after_cancel_step(self):
        self.first_by_hand.own_rates = rates(self.opt)


# ---- The runs


class Mark(NamedTuple):
    "The start of an epoch, or of a try at a training batch."

    fit: int
    n_findings: int
    step: int | None


def run(case, learn, is_faulty=True, stop_at=math.inf):
    "Fit, and give the trail of marks. The run is broken off once there are `stop_at` of them."
    trail, (event, error) = [], case.stop
    # Accidents come from streams. As plain variables of `listen` they would be an edit that a rerun refuses.
    stops = (len(trail) >= stop_at for _ in itertools.count())
    faults = (is_faulty and n == case.fault_at for n in itertools.count())

    def listen(cb, name):
        if name == "before_fit":
            fits.append(None)
        if name == "before_train" or (learn.training and name == "before_batch"):
            found = len(learn.guard.findings) if hasattr(learn, "guard") else 0
            trail.append(Mark(len(fits) - 1, found, learn.train_iter if name == "before_batch" else None))
        result = Callback.__call__(cb, name)
        if name == event and learn.training and next(stops):
            raise error("broken off")
        if name == "after_batch" and learn.training and next(faults) and case.fault == "NaN weights":
            learn.model[-1].weight.data.fill_(math.nan)
        return result

    fits = []
    with patch.object(TrainEvalCallback, "__call__", listen):  # so that no run has a callback that another lacks
        METHODS[case.method](learn, case.epochs)
    return trail


def reported_actions(learn, trail):
    actions = Actions()
    for n, finding in enumerate(learn.guard.findings):
        fit = [mark.fit for mark in trail if mark.n_findings <= n][-1]
        actions.add(finding, fit, len(learn.dls.train))
    return actions


def result(learn):
    return weights(learn) | {"valid_loss": torch.tensor([row[1] for row in learn.recorder.values])}


def check(seed):
    print(case := draw_case(seed))
    trail = run(case, recovered := learner(case, GuardCB(recover=True)))
    findings = recovered.guard.findings
    print(*findings, sep="\n")
    assert case.fault != "none" or not findings

    stock = learner(case, FirstByHand(case), LastByHand(reported_actions(recovered, trail)), by_hand=True)
    run(case, stock, is_faulty=False)
    torch.testing.assert_close(result(recovered), result(stock), rtol=1e-5, atol=1e-6, equal_nan=True)

    # A resumed fit cannot go back beyond its checkpoint, so the run is broken off after the last return and a step.
    returns = max((n + 1 for n, finding in enumerate(findings) if "restored" in finding.evidence), default=0)
    stops = [n + 1 for n, mark in enumerate(trail) if mark.n_findings >= returns and mark.step is not None]
    stops = stops[bool(returns) :]
    if "accumulation" in case.callbacks:  # nor during a second try, before which the waiting gradients were dropped
        stops = [n for n in stops if trail[n - 1] != trail[n - 2]]
    script = lambda: learner(case, GuardCB(recover=True), CheckpointCB("run", every_steps=case.every_steps))  # noqa: E731
    with pytest.raises(case.stop[1], match="broken off"):
        run(case, script(), stop_at=stops[int(case.stop_share * len(stops))])
    run(case, resumed := script(), is_faulty=False)
    assert not differing(result(resumed), result(recovered))


@pytest.mark.parametrize("seed", [10, 208, 627, *range(1000, 1014)])
def test_a_few_combinations(seed):
    check(seed)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(1000))
def test_a_thousand_combinations(seed):
    check(seed)
