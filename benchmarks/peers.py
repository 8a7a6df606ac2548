"Other libraries' learning-rate sweeps, on the model, the loss and the data of a fastai learner."

import logging
import tempfile
from collections.abc import Callable, Iterable
from functools import partial
from itertools import chain, islice, repeat
from typing import Any

import lightning
import torch
from fastai.learner import Learner
from lightning.pytorch.tuner import Tuner
from matplotlib.figure import Figure
from torch import Tensor, nn
from torch_lr_finder import LRFinder, TrainDataLoaderIter

MakeOptimizer = Callable[..., torch.optim.Optimizer]
Batches = Iterable[Any]
logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)

# PyTorch's optimizers with fastai's settings. PyTorch has no Lookahead, so ranger is its RAdam alone.
OPTIMIZERS: dict[str, MakeOptimizer] = {
    "Adam": partial(torch.optim.AdamW, betas=(0.9, 0.99), eps=1e-5),
    "SGD": torch.optim.SGD,
    "ranger": partial(torch.optim.RAdam, betas=(0.95, 0.99), eps=1e-6, weight_decay=0.01, decoupled_weight_decay=True),
}


def bare_loop(model: nn.Module, loss_func: Callable[..., Tensor], batches: Batches, rates: list[float]) -> list[float]:
    "Takes a step at each rate and reads its loss; restores nothing and suggests nothing."
    opt, losses = torch.optim.AdamW(model.parameters()), []
    for rate, (*xb, y) in zip(rates, islice(chain.from_iterable(repeat(batches)), len(rates)), strict=True):
        opt.param_groups[0]["lr"] = rate
        loss = loss_func(model(*xb), y)
        loss.backward()
        opt.step()
        opt.zero_grad()
        losses.append(loss.item())
    return losses


class _TakesList(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, xb: list[Tensor]) -> Tensor:
        return self.model(*xb)


class _Pairs(TrainDataLoaderIter):
    def inputs_labels_from_batch(self, batch: list[Tensor]) -> tuple[list[Tensor], Tensor]:
        return list(batch[:-1]), batch[-1]


def torch_lr_finder(learn: Learner, batches: Batches, optimizer: MakeOptimizer, **options: Any) -> LRFinder:
    "Sweeps from 1e-7, as the library's README does, and restores the model."
    model = _TakesList(learn.model)
    finder = LRFinder(model, optimizer(model.parameters(), 1e-7), learn.loss_func)
    finder.range_test(_Pairs(batches), **options)
    finder.reset()
    return finder


def torch_lr_finder_rate(finder: LRFinder) -> float:
    "The library gives its suggestion only with its plot."
    return float(finder.plot(ax=Figure().subplots())[1])


class _Lit(lightning.LightningModule):
    def __init__(self, learn: Learner, optimizer: MakeOptimizer) -> None:
        super().__init__()
        self.model, self.loss_func, self.make_optimizer, self.lr = learn.model, learn.loss_func, optimizer, 1e-3

    def training_step(self, batch: list[Tensor], n: int) -> Tensor:
        return self.loss_func(self.model(*batch[:-1]), batch[-1])

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return self.make_optimizer(self.parameters(), self.lr)


def lightning_tuner(learn: Learner, batches: Batches, optimizer: MakeOptimizer, **options: Any) -> float:
    "Lightning's suggestion. Where it has none, the module keeps its rate, 1e-3."
    module = _Lit(learn, optimizer)
    with tempfile.TemporaryDirectory() as folder:
        quiet = {"logger": False, "enable_checkpointing": False, "enable_model_summary": False}
        trainer = lightning.Trainer(accelerator="cpu", default_root_dir=folder, max_epochs=100, **quiet)
        Tuner(trainer).lr_find(module, batches, **options)
    return module.lr
