"A guarded fit beside other ways to catch a NaN, what `recover=True` adds, device syncs, and the size of a snapshot."

import warnings
from functools import partial
from statistics import median

import simdevice
import torch
from fastai.callback.tracker import TerminateOnNaNCallback
from fastai.learner import Learner
from models import resnet, small
from timing import Work, compare, seconds, tensor_bytes

from fastai_guard import GuardCB


def with_anomaly_detection(learn: Learner) -> None:
    with torch.autograd.set_detect_anomaly(True):
        learn.fit(2)


def fits() -> None:
    guarded: dict[str, Work] = {
        "`GuardCB()`": lambda learn: learn.fit(2, cbs=GuardCB()),
        "`GuardCB(recover=True)`": lambda learn: learn.fit(2, cbs=GuardCB(recover=True)),
    }
    peers: dict[str, Work] = {
        "Stock fastai": lambda learn: learn.fit(2),
        "`GuardCB()`": guarded["`GuardCB()`"],
        "`TerminateOnNaNCallback`": lambda learn: learn.fit(2, cbs=TerminateOnNaNCallback()),
        "`detect_anomaly`": with_anomaly_detection,
    }
    for work in (peers | guarded).values():  # a first call pays for imports
        seconds(partial(work, small()))
    compare("Two epochs, small network", small, 20, peers)
    compare("Recovery, small network", small, 80, guarded)
    compare("Recovery, ResNet-18", partial(resnet, 10), 12, guarded)


def syncs() -> None:
    def count(batches: int, cbs: GuardCB | None) -> int:
        learn = small(batches, cbs=cbs)
        learn.dls.to("sim")
        simdevice.counts.clear()
        seconds(partial(learn.fit, 1))
        return simdevice.counts["syncs"]

    stock, guarded = ((count(20, cbs) - count(10, cbs)) / 12 for cbs in (None, GuardCB()))
    print(f"\nDevice syncs a batch: {stock:.2f} in stock fastai, and {guarded:.2f} with the guard.")


def snapshots() -> None:
    print("\n| State | Time of a snapshot | Its size, over the state's |\n| --- | --- | --- |")
    for width in (200, 2000):
        learn = small(5, width)
        seconds(partial(learn.fit, 1))
        state, before = 4 * sum(p.nbytes for p in learn.model.parameters()), tensor_bytes()
        with learn.snapshot():
            size = tensor_bytes() - before
        time = median(seconds(learn.snapshot) for _ in range(9))
        print(f"| {state / 1e6:.0f} MB | {time * 1e3:.1f} ms | {size / state:.2f} |")


if __name__ == "__main__":
    simdevice.install()  # must come before the first backward pass
    warnings.simplefilter("ignore")
    snapshots()  # first, while no other learner's tensors are waiting to be freed
    fits()
    syncs()
