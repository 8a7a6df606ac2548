"The time of `safe_lr_find` beside other sweeps, and the time and memory of `tune_lr` beside a stock fit."

import sys
import tempfile
import warnings
from collections.abc import Callable
from functools import partial

import numpy as np
import peers
import torch
from fastai.callback.core import Callback
from fastai.learner import Learner
from fastcore.xtras import working_directory
from models import resnet, small
from timing import Work, compare, quiet, seconds, tensor_bytes

import fastai_guard  # noqa: F401  (adds safe_lr_find and tune_lr)

START, END, STEPS = 1e-7, 0.1, 100
ADAM = peers.OPTIMIZERS["Adam"]


def torch_loader(learn: Learner) -> torch.utils.data.DataLoader:
    return torch.utils.data.DataLoader(learn.dls.train_ds, learn.dls.train.bs, shuffle=True, drop_last=True)


def in_pytorch(sweep: Callable[[Learner, peers.Batches], object]) -> Work:
    "The other libraries get PyTorch's loader and loss, as their users would give them."

    def work(learn: Learner) -> None:
        learn.loss_func = torch.nn.functional.cross_entropy
        sweep(learn, torch_loader(learn))

    return work


def fastai_loop(learn: Learner, rates: list[float]) -> None:
    "The least that a sweep with fastai's numbers has to do."
    learn.create_opt()
    for rate, (*inputs, target) in zip(rates, learn.dls.train, strict=True):
        learn.opt.set_hyper("lr", rate)
        learn.loss_func(learn.model(*inputs), target).backward()
        learn.opt.step()
        learn.opt.zero_grad()


def sweeps() -> dict[str, Work]:
    "Each takes the same hundred steps, and none stops early."
    fastai = {"end_lr": END, "num_it": STEPS, "stop_div": False, "show_plot": False}
    lightning = {"min_lr": START, "max_lr": END, "num_training": STEPS, "early_stop_threshold": None}
    finder = {"end_lr": END, "num_iter": STEPS, "diverge_th": 1e9}
    rates = np.geomspace(START, END, STEPS).tolist()
    return {
        "`lr_find`": lambda learn: learn.lr_find(**fastai),
        "`safe_lr_find`": lambda learn: learn.safe_lr_find(**fastai),
        "Lightning's tuner": in_pytorch(partial(peers.lightning_tuner, optimizer=ADAM, **lightning)),
        "torch-lr-finder": in_pytorch(partial(peers.torch_lr_finder, optimizer=ADAM, **finder)),
        "A bare loop, with fastai's loader and optimizer": partial(fastai_loop, rates=rates),
        "A bare loop": in_pytorch(lambda learn, batches: peers.bare_loop(learn.model, learn.loss_func, batches, rates)),
    }


def tunings(budget: int) -> dict[str, Work]:
    return {
        f"`fit_one_cycle` of {budget} batches": lambda learn: learn.fit_one_cycle(budget // len(learn.dls.train)),
        f"`tune_lr(budget={budget})`": lambda learn: learn.tune_lr(
            budget=budget, epochs=budget // len(learn.dls.train), show_plot=False
        ),
    }


def most_held(learn: Learner, work: Work) -> int:
    "The most that `work` holds in tensors beyond what was there before it, looking at every fortieth step."
    before, held = tensor_bytes(), list[int]()
    look = Callback(after_step=lambda cb: cb.train_iter % 40 == 10 and held.append(tensor_bytes()))
    with learn.added_cbs(look), quiet():
        work(learn)
    return max(held) - before


def memory() -> None:
    "On a trained model, whose snapshot has gradients and the optimizer's state too."
    learn = small(20, width=50)
    with quiet():
        learn.fit(1)
    before = tensor_bytes()
    with learn.snapshot():
        snapshot = tensor_bytes() - before
    fit, tuning = (most_held(learn, work) for work in tunings(400).values())
    print(f"\n`tune_lr` holds {(tuning - fit) / snapshot:.2f} snapshots of {snapshot / 1e6:.1f} MB more than a fit.")


def main(rounds: int) -> None:
    for work in sweeps().values():  # a first call pays for imports
        seconds(partial(work, small()))
    compare("Sweep, small network", small, rounds, sweeps())
    compare("Tuning, small network", small, max(rounds // 2, 2), tunings(400))
    if rounds > 2:  # two rounds are a quick check that the script runs
        compare("Sweep, ResNet-18", resnet, 4, {name: work for name, work in sweeps().items() if "lr_find" in name})
    memory()


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    with tempfile.TemporaryDirectory() as scratch, working_directory(scratch):
        main(int(sys.argv[1]) if sys.argv[1:] else 30)
