"""Run notebooks as `nbdev-test` does, but each in a process of its own. With `--save`, keep their outputs.

A notebook that wraps a method of `Learner` or registers a check changes its whole process, and `nbdev-test` runs many
in one. The large libraries are imported once, before the processes are forked.
"""

import os
import sys
from multiprocessing import connection, get_context
from multiprocessing.process import BaseProcess
from pathlib import Path

import fastai.basics  # noqa: F401
import sklearn.datasets  # noqa: F401
import torchvision  # noqa: F401
from fastai.torch_core import set_seed
from nbdev.test import test_nb

ROOT = Path(__file__).resolve().parent.parent


def is_notebook(file: Path) -> bool:
    return file.suffix == ".ipynb" and file.parent.name != ".ipynb_checkpoints"


def run(notebook: Path, save: bool) -> None:
    set_seed(0)  # so that a run can be repeated, and saved outputs change only with the code
    passed, _ = test_nb(notebook, skip_flags=["notest"], force_flags=[], basepath=ROOT, save=save)
    sys.exit(not passed)


def run_all(notebooks: list[Path], save: bool) -> list[BaseProcess]:
    context = get_context("fork" if sys.platform == "linux" else "spawn")
    processes = [context.Process(target=run, args=(notebook, save), name=str(notebook)) for notebook in notebooks]
    for process in processes:
        if len(busy := [other.sentinel for other in processes if other.is_alive()]) >= (os.cpu_count() or 1):
            connection.wait(busy)
        process.start()
    for process in processes:
        process.join()
    return processes


if __name__ == "__main__":
    paths = [Path(word).resolve() for word in sys.argv[1:] if word != "--save"] or [ROOT / "nbs"]
    found = [file for path in paths for file in (sorted(path.rglob("[!.]*.ipynb")) if path.is_dir() else [path])]
    done = run_all([file for file in found if is_notebook(file)], "--save" in sys.argv)
    failed = [process.name for process in done if process.exitcode]
    print(*failed, f"notebooks: {len(done) - len(failed)} passed, {len(failed)} failed", sep="\n")
    sys.exit(bool(failed))
