"Print the figures of the Benchmarks page. Run it with `make bench`, or `make bench ONLY=fits` for one section."

import gc
import io
import os
import sys
import tempfile
import time
import tracemalloc
import warnings
from collections.abc import Callable
from contextlib import redirect_stderr, redirect_stdout, suppress
from statistics import median, quantiles
from typing import Any

import simdevice
import torch
from fastai.callback.core import Callback
from fastai.callback.tracker import TerminateOnNaNCallback
from fastai.learner import Learner
from fastcore.xtras import working_directory
from models import Build, resnet, small

from fastai_guard import CheckpointCB, GuardCB

Timed = Callable[[], float]
MODELS = {"small network": small, "ResNet-18": resnet}


def seconds(work: Callable[[], object]) -> float:
    gc.collect()
    with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
        start = time.perf_counter()
        work()
        return time.perf_counter() - start


def timed(build: Build, work: Callable[[Learner], object]) -> Timed:
    def once() -> float:
        learn = build()
        return seconds(lambda: work(learn))

    return once


def compare(title: str, rounds: int, contenders: dict[str, Timed], warm_up: bool = True) -> None:
    "Run the contenders in turn, in a rotating order, and print the median of each one's ratios to the first."
    names, times = list(contenders), {name: list[float]() for name in contenders}
    for name in names[: len(names) if warm_up else 1]:
        contenders[name]()
    for n in range(rounds):
        for name in names[n % len(names) :] + names[: n % len(names)]:
            times[name].append(contenders[name]())
    print(f"\n{title}: {names[0]} takes {median(times[names[0]]) * 1e3:.1f} ms; {rounds} rounds")
    for name in names[1:]:
        ratios = [mine / base for mine, base in zip(times[name], times[names[0]], strict=True)]
        low, middle, high = quantiles(ratios, method="inclusive")
        print(f"  {name:28} {middle:.2f}  (quartiles {low:.2f} to {high:.2f})", flush=True)


def with_anomaly_detection(learn: Learner) -> None:
    with torch.autograd.set_detect_anomaly(True):
        learn.fit(2)


def fits() -> None:
    ways = {
        "stock": lambda learn: learn.fit(2),
        "GuardCB": lambda learn: learn.fit(2, cbs=GuardCB()),
        "TerminateOnNaNCallback": lambda learn: learn.fit(2, cbs=TerminateOnNaNCallback()),
        "detect_anomaly": with_anomaly_detection,
    }
    for (name, build), rounds in zip(MODELS.items(), (16, 12), strict=True):
        compare(f"Two epochs, {name}", rounds, {way: timed(build, work) for way, work in ways.items()}, build is small)


def syncs() -> None:
    def count(batches: int, cbs: Any) -> int:
        learn = small(batches, cbs=cbs)
        learn.dls.to("sim")
        simdevice.counts.clear()
        seconds(lambda: learn.fit(1))
        return simdevice.counts["syncs"]

    stock, guarded = ((count(20, cbs) - count(10, cbs)) / 12 for cbs in (None, GuardCB))
    print(f"\nDevice syncs a batch: stock {stock:.2f}, guarded {guarded:.2f}")


def megabytes() -> float:
    "Held by all tensors, and by the Python objects made since tracing began."
    gc.collect()
    python = tracemalloc.get_traced_memory()[0]
    storages = [t.untyped_storage() for t in gc.get_objects() if issubclass(type(t), torch.Tensor)]
    return (sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values()) + python) / 1e6


def snapshot_size(learn: Learner) -> float:
    tracemalloc.start()
    before = megabytes()
    with learn.snapshot():
        size = megabytes() - before
    tracemalloc.stop()
    return size


def scaling() -> None:
    print("\nSnapshots")
    for width in (200, 2000):
        learn = small(5, width)
        seconds(lambda learn=learn: learn.fit(1))
        state = 4 * sum(p.nbytes for p in learn.model.parameters()) / 1e6
        time_taken, size = median(seconds(learn.snapshot) for _ in range(9)), snapshot_size(learn)
        print(
            f"  {state:.0f} MB of state: {time_taken * 1e3:.1f} ms, {size:.0f} MB ({size / state:.2f} times the state)"
        )
    print("Memory at the last step, beyond a stock fit's")
    for epochs in (3, 30):
        stock, guarded = (held_at_the_end(epochs, cbs) for cbs in (None, GuardCB))
        print(f"  {epochs * 100} steps: {guarded - stock:.2f} MB")


def held_at_the_end(epochs: int, cbs: Any) -> float:
    def last_step(cb: Callback) -> None:
        if cb.train_iter == epochs * 100:
            held.append(megabytes())

    learn, held = small(cbs=cbs), list[float]()
    tracemalloc.start()
    seconds(lambda: learn.fit(epochs, cbs=Callback(after_train=last_step)))
    tracemalloc.stop()
    return held[0]


def synced_save(learn: Learner) -> None:
    with open(learn.save("plain"), "rb+") as file:
        os.fsync(file.fileno())


def cost_between_batches(build: Build, checkpointed: bool) -> Timed:
    "The time from the last callback of one batch to the first of the next, which is where a checkpoint is written."

    def once() -> float:
        marks, gaps = list[float](), list[float]()

        def end(cb: Callback) -> None:
            marks.append(time.perf_counter())
            if cb.training and not checkpointed:
                synced_save(cb.learn)

        def begin(cb: Callback) -> None:
            if cb.training and cb.iter > 1:
                gaps.append(time.perf_counter() - marks[-1])

        clock = type("Clock", (Callback,), {"order": 99, "after_batch": end, "before_batch": begin})()
        with tempfile.TemporaryDirectory(dir=".") as folder:
            learn = build(6, path=folder, cbs=[clock, *[CheckpointCB("run", every_steps=1)] * checkpointed])
            learn.dls.train = list(learn.dls.train)  # so that the gap holds no loading
            seconds(lambda: learn.fit(1))
        return median(gaps)

    return once


def late_resume(build: Build) -> None:
    "Time a resume after 90% of an epoch, up to its first batch."

    def stop_at(step: int) -> Callback:
        return Callback(before_batch=lambda cb: cb.train_iter == step and sys.exit())

    def run(folder: str) -> float:
        learn = build(path=folder)
        late = len(learn.dls.train) * 9 // 10

        def fit() -> None:
            with suppress(SystemExit):
                learn.fit(1, cbs=[CheckpointCB("run", every_steps=late), stop_at(late)])

        return seconds(fit)

    with tempfile.TemporaryDirectory(dir=".") as folder:
        trained, resumed = run(folder), median(run(folder) for _ in range(3))
    print(f"  resuming after 90% of an epoch: {resumed * 1e3:.0f} ms, {resumed / trained:.2f} of training that far")


def checkpoints() -> None:
    for (name, build), rounds in zip(MODELS.items(), (15, 5), strict=True):
        ways = {"a synced learn.save": False, "a checkpoint": True}
        compare(f"Writing, {name}", rounds, {way: cost_between_batches(build, flag) for way, flag in ways.items()})
        late_resume(build)


if __name__ == "__main__":
    sections = {f.__name__: f for f in (fits, syncs, scaling, checkpoints)}
    simdevice.install()  # must come before the first backward pass
    warnings.simplefilter("ignore")
    print(f"torch {torch.__version__}, {torch.get_num_threads()} threads")
    with tempfile.TemporaryDirectory(dir=".") as scratch, working_directory(scratch):
        for name in sys.argv[1:] or sections:
            sections[name]()
