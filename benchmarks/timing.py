"What the benchmarks share. Nothing here calls the garbage collector before a timing, since a user would not."

import gc
import io
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from functools import partial
from statistics import median, quantiles

import torch
from fastai.learner import Learner

Work = Callable[[Learner], object]


@contextmanager
def quiet() -> Iterator[None]:
    with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
        yield


def seconds(work: Callable[[], object]) -> float:
    with quiet():
        start = time.perf_counter()
        work()
        return time.perf_counter() - start


def compare(title: str, build: Callable[[], Learner], rounds: int, ways: dict[str, Work]) -> None:
    "Run the ways in a rotating order, each on a new learner, and print the median of each one's ratios to the first."
    names, times = list(ways), {name: list[float]() for name in ways}
    for n in range(rounds):
        for name in names[n % len(names) :] + names[: n % len(names)]:
            times[name].append(seconds(partial(ways[name], build())))
    print(f"\n| {title}, {rounds} rounds | Time | Quartiles |\n| --- | --- | --- |")
    print(f"| {names[0]} | {median(times[names[0]]) * 1e3:.0f} ms | |")
    for name in names[1:]:
        ratios = [mine / base for mine, base in zip(times[name], times[names[0]], strict=True)]
        low, middle, high = quantiles(ratios, method="inclusive")
        print(f"| {name} | {middle:.2f} of that | {low:.2f} to {high:.2f} |", flush=True)


def tensor_bytes() -> int:
    "The memory that all tensors in this process hold."
    storages = [t.untyped_storage() for t in gc.get_objects() if issubclass(type(t), torch.Tensor)]
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())
