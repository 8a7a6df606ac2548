"Other ways to sweep the learning rate, each over the same model, loader and number of steps."

import logging
import tempfile
from itertools import chain, islice, repeat
from typing import Any

import lightning
import torch
import torch.nn.functional as F
from fastai.learner import Learner
from lightning.pytorch.tuner import Tuner
from torch_lr_finder import LRFinder, TrainDataLoaderIter

START, END, STEPS = 1e-7, 0.1, 100
logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)


def _loader(learn: Learner) -> torch.utils.data.DataLoader:
    return torch.utils.data.DataLoader(learn.dls.train_ds, learn.dls.train.bs, shuffle=True, drop_last=True)


def bare_loop(learn: Learner) -> None:
    "Takes the steps and reads the losses; restores nothing and suggests nothing."
    opt, losses = torch.optim.AdamW(learn.model.parameters()), []
    for step, (*xb, y) in enumerate(islice(chain.from_iterable(repeat(_loader(learn))), STEPS)):
        opt.param_groups[0]["lr"] = START * (END / START) ** (step / STEPS)
        loss = F.cross_entropy(learn.model(*xb), y)
        loss.backward()
        opt.step()
        opt.zero_grad()
        losses.append(loss.item())


class _TakesList(torch.nn.Module):
    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, xb: list[torch.Tensor]) -> torch.Tensor:
        return self.model(*xb)


class _Batches(TrainDataLoaderIter):
    def inputs_labels_from_batch(self, batch: list[torch.Tensor]) -> tuple[list[torch.Tensor], torch.Tensor]:
        return batch[:-1], batch[-1]


def torch_lr_finder(learn: Learner) -> None:
    model = _TakesList(learn.model)
    finder = LRFinder(model, torch.optim.AdamW(model.parameters(), START), F.cross_entropy)
    finder.range_test(_Batches(_loader(learn)), end_lr=END, num_iter=STEPS, diverge_th=1e9)
    finder.reset()


class _Lit(lightning.LightningModule):
    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.model, self.lr = model, START

    def training_step(self, batch: list[torch.Tensor], n: int) -> torch.Tensor:
        return F.cross_entropy(self.model(*batch[:-1]), batch[-1])

    def configure_optimizers(self) -> Any:
        return torch.optim.AdamW(self.parameters(), self.lr)


def lightning_tuner(learn: Learner) -> None:
    with tempfile.TemporaryDirectory() as folder:
        quiet = {"logger": False, "enable_checkpointing": False, "enable_model_summary": False}
        trainer = lightning.Trainer(accelerator="cpu", default_root_dir=folder, max_epochs=STEPS, **quiet)
        limits = {"min_lr": START, "max_lr": END, "num_training": STEPS, "early_stop_threshold": None}
        Tuner(trainer).lr_find(_Lit(learn.model), _loader(learn), **limits)
