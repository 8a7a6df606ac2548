"Real folders: links, odd names, other people's files, and drives that behave differently."

import errno
import os
from pathlib import Path

import pytest
import torch
from filelock import FileLock
from kit import codes, fails_with, finding, make

from checkpoint.test_checkpoints import broken_off, files, saving
from fastai_guard import CheckpointCB
from fastai_guard._core.checkpoint.store import files as checkpoint_files


def test_a_folder_behind_a_link_stays_behind_it():
    Path("models").mkdir()
    Path("models/run").symlink_to(Path("drive/run").absolute())
    for _ in range(2):
        make(cbs=[CheckpointCB("run", resume=False)]).fit(1)
    assert Path("models/run").is_symlink() and sorted(os.listdir("drive")) == ["run", "run.old"] and files() == [8]


@pytest.mark.parametrize("name", ["fold[1]*", "résumé 1.0", "a/data/b", "x" * 255], ids=lambda name: name[:9])
def test_any_legal_name(name):
    for options, said in [({}, set()), ({}, {"fit-already-done"}), ({"resume": False}, set())]:
        learn = make(cbs=[CheckpointCB(name, **options)])
        learn.fit(1)
        assert codes(learn) == said


def test_the_users_files_are_neither_moved_nor_overwritten():
    saving().fit(1)
    own = [make().save("run/000000004"), Path("models/run/notes.txt")]
    own[1].write_text("mine")
    before = [file.read_bytes() for file in own]
    learn = make(cbs=[CheckpointCB("run", every_steps=4, resume=False)])
    learn.fit(1)
    assert [file.read_bytes() for file in own] == before and os.listdir("models/run.old") == ["000000008.pth"]
    assert codes(learn) == {"checkpoint-damaged", "checkpoint-failed"}


def test_a_read_that_fails_half_way_is_not_damage(monkeypatch):
    class Failing:
        def __init__(self, file, mode):
            self.file = open(file, mode)
            self.seek, self.tell, self.seekable = self.file.seek, self.file.tell, self.file.seekable

        def read(self, size):
            raise OSError(errno.EIO, "Input/output error")

        def __enter__(self):
            return self

        def __exit__(self, *error):
            self.file.close()

    broken_off()
    monkeypatch.setattr(checkpoint_files, "open", Failing, raising=False)
    with fails_with("checkpoint-failed", "Input/output"):
        saving().fit_one_cycle(3)
    assert files() == [12, 13]


@pytest.mark.parametrize("path, emptied", [("drive/MyDrive", True), ("disk", False)])
def test_a_pruned_file_is_emptied_only_on_google_drive(path, emptied, monkeypatch):
    binned, unlink = [], os.unlink

    def to_the_bin(file, **kwargs):
        if str(file).endswith(".pth"):
            binned.append(os.path.getsize(file))
        unlink(file, **kwargs)

    monkeypatch.setattr(os, "unlink", to_the_bin)
    monkeypatch.setattr(Path, "unlink", to_the_bin)
    saving(every_steps=2, path=path).fit(1)
    assert len(binned) == 2 and any(binned) != emptied


def test_any_error_in_a_write_is_a_warning(monkeypatch):
    def fail(*args):
        raise MemoryError

    monkeypatch.setattr(torch, "save", fail)
    learn = saving(every_steps=4)
    learn.fit(1)
    assert codes(learn) == {"checkpoint-failed"} and learn.train_iter == 8


@pytest.mark.parametrize("error", [OSError(errno.ENOLCK, "No locks available"), NotImplementedError("no flock")])
def test_a_folder_that_cannot_be_locked_gets_a_warning_and_its_checkpoints(error, monkeypatch):
    def fail(*args, **kwargs):
        raise error

    monkeypatch.setattr(FileLock, "acquire", fail)
    learn = saving()
    learn.fit(1)
    assert "could not be locked" in finding(learn, "checkpoint-failed").message and files() == [8]


def test_a_folder_that_cannot_be_made_is_not_blamed_on_the_lock():
    Path("models").touch()
    learn = saving()
    learn.fit(1)
    assert [f.message.partition(":")[0] for f in learn.guard.findings] == ["No checkpoint was written at step 8"]


def test_a_change_of_directory_between_fits_does_not_move_the_run(monkeypatch):
    learn, home = saving(), Path.cwd()
    learn.fit(1)
    Path("elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    learn.fit(1)
    assert not os.listdir() and len(list(home.glob("models/run/*.pth"))) == 2


def test_a_long_chain_of_dictionaries_that_training_changes():
    def script(*cbs):
        learn = saving(*cbs)
        learn.model.chain = link = {}
        for _ in range(3000):
            link = link.setdefault("next", {})
        learn.model.register_forward_hook(lambda *_: link.update(calls=link.get("calls", 0) + 1))
        learn.fit(1)
        return link["calls"]

    assert script() == script()
