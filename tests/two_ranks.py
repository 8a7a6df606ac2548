"The scenarios of test_distributed.py, run by two processes over gloo. Each writes what it saw to a file."

import contextlib
import io
import math
import os
import pickle
import signal
import warnings
from pathlib import Path

import torch
import torch.distributed as dist
import torch.nn.functional as F
from apps import state
from fastai.callback.training import GradientAccumulation
from fastai.distributed import DistributedDL
from kit import body_and_head, make, net, nonfinite, once, raise_once, send_once, with_cell, with_label
from torch import nn

from fastai_guard import CheckpointCB, GuardError

RANK = int(os.environ["RANK"])


def broadcast_on_cpu(self, values, rank):
    "fastai's own calls `.cuda()`."
    values = torch.tensor(values)
    dist.broadcast(values, rank)
    return values.tolist()


def together(learn, call, sync_bn=False):
    "What comes of `call(learn)` under `distrib_ctx`."
    torch.manual_seed(RANK)  # each rank has its own dropout
    learn.logger = print
    model, loaders = learn.model, list(learn.dls.loaders)
    with warnings.catch_warnings(record=True) as shown, contextlib.redirect_stdout(io.StringIO()) as printed:
        warnings.simplefilter("always")
        try:
            with learn.distrib_ctx(sync_bn=sync_bn, cpu=True):
                result = call(learn)
        except GuardError as error:
            result = error.code
        except (KeyboardInterrupt, SystemExit, ValueError) as error:
            result = type(error).__name__
    seen = state(learn)
    return {
        "result": result,
        "state": seen,
        "parameters": [seen["weights"][name] for name, _ in learn.model.named_parameters()],
        "findings": [(f.code, f.evidence) for f in learn.guard.findings] if "guard" in vars(learn) else [],
        "intact": learn.model is model and learn.dls.loaders == loaders and not nonfinite(learn),
        "said": [w.message.code for w in shown if hasattr(w.message, "code")]
        + [line for line in printed.getvalue().splitlines() if line.startswith(("Guard", "Resum"))],
    }


def fit(learn):
    learn.fit_one_cycle(3, 1e-2)


def fine_tune(learn):
    learn.fine_tune(3, 1e-2)


def on_rank_1(*cbs):
    return list(cbs) if RANK else []


def sweep(learn):
    found = learn.safe_lr_find(show_plot=False)
    return found.valley, found.lrs


def sweep_and_fit(learn):
    found = sweep(learn)
    fit(learn)
    return found


def replaced_head():
    learn = make(guard=dict(repair=False))
    learn.create_opt()
    if RANK:
        learn.model[-1] = nn.Linear(16, 10)
    return learn


def wrecked(**options):
    learn = make(**options)
    weight = learn.model[0].weight
    return learn.add_cbs(on_rank_1(once("after_step", 5, lambda: weight.data.fill_(math.nan))))


def saving(name, *cbs, **options):
    company = [GradientAccumulation(96), *cbs] + ([CheckpointCB(name, every_steps=5)] if name else [])
    return make(cbs=company, splitter=body_and_head, **options)


def scenarios():
    yield "stock", together(make(guard=False), fit)
    yield "guarded", together(make(), fit)
    yield "sweep and fit", together(make(), sweep_and_fit)
    yield "bad row", together(make(xy=with_cell(math.nan)), fit)
    yield "bad row in a sweep", together(make(xy=with_cell(math.nan)), sweep)
    yield "bad validation row", together(make(xy=with_cell(math.nan, 319)), fit)
    yield "raise", together(make(xy=with_cell(math.nan), guard=dict(on_nonfinite="raise")), fit)
    yield "label", together(make(xy=with_label(255)), fit)
    yield "frozen", together(make(lambda: net().requires_grad_(not RANK)), fit)
    yield "stale", together(replaced_head(), fit)
    yield "cut", together(make(loss_func=lambda p, y: F.cross_entropy(p.detach() if RANK else p, y)), fit)
    yield "diverged", together(wrecked(), fit)
    recover = dict(recover=True)
    yield "recovered from a bad row", together(make(xy=with_cell(math.nan), guard=recover), fit)
    yield "recovered from a label", together(make(xy=with_label(255), guard=recover), fit)
    yield "recovered from divergence", together(wrecked(guard=recover), fit)
    learn = make()  # fastai converts its BatchNorm, and DistributedDataParallel then refuses it on the CPU
    yield "sync_bn", together(learn, sweep, sync_bn=True) | {"norm": type(learn.model[1]).__name__}
    yield "unbroken", together(saving(None), fine_tune)
    yield "died", together(saving("a", raise_once("after_loss", 7, SystemExit())), fine_tune)
    yield "resumed", together(saving("a", seed=None), fine_tune)
    yield "refused", together(saving("a"), fit)
    yield "signalled", together(saving("b", *on_rank_1(send_once("after_pred", 8, signal.SIGINT))), fine_tune)
    late = on_rank_1(send_once("before_validate", 4, signal.SIGINT))
    yield "signalled in the last validation", together(saving("c", *late), fine_tune)
    yield "resumed after a signal", together(saving("b"), fine_tune)


if __name__ == "__main__":
    torch.set_num_threads(1)
    DistributedDL._broadcast = broadcast_on_cpu
    Path(f"rank{RANK}.pkl").write_bytes(pickle.dumps(dict(scenarios())))
    dist.destroy_process_group()
