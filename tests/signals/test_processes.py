"A real process is killed, and run again."

import contextlib
import itertools
import multiprocessing
import os
import random
import signal
from pathlib import Path

import pytest
import torch
from apps import build, recipe, state
from fastai.callback.core import Callback

from fastai_guard import CheckpointCB
from fastai_guard._core.checkpoint.store.folder import lock

# A fork server imports fastai once, and has run no backward pass that a fork could inherit.
processes = multiprocessing.get_context("forkserver")
processes.set_forkserver_preload(["fastai.vision.all", "fastai.text.all", "fastai.collab", "sklearn.datasets"])


def script(folder, where=None, when=None, number=None):
    "Train for 15 batches and 3 validation batches. The `when`th time that it is at `where`, it gets signal `number`."
    os.chdir(folder)
    torch.set_num_threads(1)
    calls, save = itertools.count(1), torch.save

    def reach(place):
        if place == where and next(calls) == when:
            os.kill(os.getpid(), number)

    def slow_save(contents, file):
        save(contents, file)
        whole = file.read_bytes()
        os.truncate(file, len(whole) // 2)
        reach("write")
        file.write_bytes(whole)

    torch.save = slow_save
    learn = build("vision", True, [CheckpointCB("run", every_steps=4), Callback(after_loss=lambda cb: reach("loss"))])
    recipe("vision", learn)
    Path("result").write_text(repr(state(learn)))


def run(folder, *death):
    process = processes.Process(target=script, args=(folder, *death))
    process.start()
    process.join(120)
    return process.exitcode


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    folder = tmp_path_factory.mktemp("unbroken")
    assert run(folder) == 0
    return (folder / "result").read_text()


@pytest.mark.parametrize("seed", range(4))
def test_sigkill_twice_and_once_in_a_write(seed, tmp_path, unbroken):
    rng = random.Random(seed)
    deaths = [("loss", rng.randint(2, 8)), ("write", rng.randint(1, 2)), ("loss", rng.randint(1, 4))]
    assert [run(tmp_path, *death, signal.SIGKILL) for death in deaths] == [-signal.SIGKILL] * 3
    assert run(tmp_path) == 0 and Path("result").read_text() == unbroken
    assert all(file.suffix == ".pth" for file in Path("models/run").glob("[!.]*"))


@pytest.mark.parametrize("when, step", [(3, 3), (6, 5), (8, 7)])  # the sixth loss is a validation loss
def test_sigterm_writes_a_checkpoint_and_still_ends_the_process(when, step, tmp_path, unbroken):
    assert run(tmp_path, "loss", when, signal.SIGTERM) == -signal.SIGTERM
    assert int(max(Path("models/run").iterdir()).stem) == step
    assert run(tmp_path) == 0 and Path("result").read_text() == unbroken


def test_a_loaders_orphaned_workers_do_not_keep_the_folder_locked(tmp_path):
    def orphan():
        with contextlib.ExitStack() as exits:
            lock(tmp_path, exits)
            started, tell_started = os.pipe()
            if os.fork() == 0:
                os.write(tell_started, b"x")
                os.read(parent_is_done, 1)
            else:
                os.read(started, 1)
            os._exit(0)

    parent_is_done, tell = os.pipe()
    if (child := os.fork()) == 0:
        orphan()
    os.waitpid(child, 0)
    try:
        with contextlib.ExitStack() as exits:
            assert not lock(tmp_path, exits) and tmp_path.is_dir()
    finally:
        os.write(tell, b"x")
