"Checkpoints: interrupts, live notebooks, refusals, damage and the format."

import datetime
import errno
import math
import os
import random
import shutil
import signal
from pathlib import Path

import pytest
import torch
from apps import build, state, table
from fastai.callback.core import Callback
from fastai.callback.mixup import MixUp
from fastai.callback.progress import CSVLogger, ProgressCallback
from fastai.callback.tracker import EarlyStoppingCallback, ReduceLROnPlateau, SaveModelCallback
from fastai.callback.training import GradientAccumulation, ShortEpochCallback
from fastai.losses import CrossEntropyLossFlat
from fastai.optimizer import SGD, ranger
from fit.test_properties import EVENTS
from kit import (
    Apply,
    CpuMixedPrecision,
    body_and_head,
    codes,
    data,
    differing,
    every_optimizer,
    fails_with,
    make,
    net,
    once,
    raise_once,
    send_once,
    weights,
    with_cell,
)
from state.test_snapshots import Average, Stateful
from torch import nn

from fastai_guard import CheckpointCB, GuardWarning


def files():
    return sorted(int(file.stem) for file in Path("models/run").glob("*.pth"))


def saving(*cbs, every_steps=None, **options):
    return make(cbs=[CheckpointCB("run", every_steps=every_steps), *cbs], **options)


def die(step):
    return raise_once("after_loss", step, SystemExit())


def broken_off(step=13, script=lambda learn: learn.fit_one_cycle(3), **options):
    with pytest.raises(SystemExit):
        script(saving(die(step), every_steps=4, **options))


def throw():
    raise KeyboardInterrupt


def at(event):
    return 0 if event == "before_fit" else 24 if event == "after_fit" else 11 if 2 < EVENTS.index(event) < 11 else 8


@pytest.mark.parametrize("event", EVENTS)
@pytest.mark.parametrize("how", ["signal", "exception"])
@pytest.mark.parametrize("live, guard", [(True, False), (False, True)])
def test_ctrl_c_at_any_event(event, how, live, guard):
    def options():
        cbs = [MixUp(), GradientAccumulation(64), CpuMixedPrecision(init_scale=64.0), CSVLogger(), SaveModelCallback()]
        return dict(loss_func=CrossEntropyLossFlat(), opt_func=ranger, guard=guard), cbs

    def build_learner(*more):
        named, cbs = options()
        return make(cbs=[*cbs, *more], **named)

    expected = build_learner()
    expected.fit_one_cycle(3)
    log = [row.rpartition(",")[0] for row in Path("history.csv").read_text().split()]
    stop = send_once(event, at(event), signal.SIGINT) if how == "signal" else once(event, at(event), throw)
    learn = build_learner(CheckpointCB("run"), stop)
    with pytest.raises(KeyboardInterrupt):
        learn.fit_one_cycle(3)
    assert files() == [] if event == "before_fit" else files() in ([at(event)], [at(event) + 1])
    learn = learn if live else build_learner(CheckpointCB("run"))
    learn.fit_one_cycle(3)
    assert state(learn) == state(expected)
    assert [row.rpartition(",")[0] for row in Path("history.csv").read_text().split()] == log


def test_ctrl_c_from_the_loss_or_the_data():
    expected = make(lambda: net(Stateful()))
    expected.fit(2)
    learn, calls = saving(model=lambda: net(Stateful())), iter(range(99))
    learn.model.register_forward_hook(
        lambda *args: throw() if next(calls) in (3, 9) else None
    )  # the second in validation
    for written in (3, 8):
        with pytest.raises(KeyboardInterrupt):
            learn.fit(2)
        assert files()[-1] == written
    learn.fit(2)
    assert state(learn) == state(expected)


def test_a_live_fine_tune_goes_on_in_its_second_fit(capsys):
    expected = make(splitter=body_and_head)
    expected.fine_tune(2)
    learn = make(splitter=body_and_head, cbs=[send_once("after_pred", 12, signal.SIGINT)]).add_cb(ProgressCallback())
    with pytest.raises(KeyboardInterrupt):
        learn.fine_tune(2, cbs=CheckpointCB("run"))
    learn.fine_tune(2, cbs=CheckpointCB("run"))
    assert state(learn) == state(expected) and "000000021.pth: epoch 1, after batch 5" in capsys.readouterr().out


def test_a_live_crash_goes_on_from_its_last_step():
    expected = make(cbs=[GradientAccumulation(64)])
    expected.fit(2)
    learn = saving(GradientAccumulation(64), die(11), every_steps=4)
    with pytest.raises(SystemExit):
        learn.fit(2)
    learn.fit(2)
    assert state(learn) == state(expected)


@pytest.mark.parametrize("old_cell_kept", [False, True])
def test_another_call_after_ctrl_c_starts_the_next_fit(old_cell_kept):
    learn = saving(send_once("after_pred", 12, signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        learn.fit_one_cycle(3, 1e-2)
    learn.fit(1, 1e-3)
    learn.fit(1, 1e-3)
    assert files() == [13, 21, 29] and not codes(learn)
    again = saving()
    if old_cell_kept:
        again.fit_one_cycle(3, 1e-2)
    again.fit(1, 1e-3)
    again.fit(1, 1e-3)
    assert state(again) == state(learn) and codes(again) == {"fit-already-done"}


def test_state_of_every_kind_and_the_trackers_carry_on():
    def options():
        trackers = [ReduceLROnPlateau(min_delta=9, patience=2), EarlyStoppingCallback(min_delta=9, patience=4)]
        return [Average(), *trackers], dict(model=lambda: net(Stateful(), nn.LazyLinear(16)), opt_func=SGD)

    cbs, named = options()
    expected = make(cbs=cbs, **named)
    expected.fit(9)
    cbs, named = options()
    with pytest.raises(SystemExit):
        saving(*cbs, die(21), every_steps=1, **named).fit(9)
    for _ in range(2):
        cbs, named = options()
        learn = saving(*cbs, seed=None, **named)
        learn.fit(9)
        assert (
            state(learn) == state(expected) and len(learn.recorder.values) == 5 and "cannot-restore" not in codes(learn)
        )


def test_ctrl_c_after_an_epoch_that_was_cut_short():
    expected = make(cbs=[ShortEpochCallback(0.6)])
    expected.fit(3)
    learn = saving(ShortEpochCallback(0.6), send_once("before_validate", 6, signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        learn.fit(3)
    learn = saving(ShortEpochCallback(0.6))
    learn.fit(3)
    assert state(learn) == state(expected)


def test_a_setting_changed_between_runs_is_not_changed_back():
    class Die(Callback):
        def __init__(self, at):
            self.at = at

        def after_batch(self):
            if self.train_iter == self.at:
                raise SystemExit

    with pytest.raises(SystemExit):
        saving(Die(13), every_steps=4).fit(3)
    learn = saving(Die(None))
    learn.fit(3)
    assert learn.train_iter == 24


def test_state_that_is_not_plain_data_gets_a_warning():
    learn = saving(
        Callback(after_batch=lambda cb: None),
        type("Clock", (Callback,), {"after_step": lambda cb: setattr(cb, "last", datetime.date.today())})(),
    )
    with pytest.warns(GuardWarning, match="cannot-restore.*Clock 0.last"):
        learn.fit(1)


@every_optimizer
@pytest.mark.parametrize("first, second", [("cpu", "sim"), ("sim", "cpu")])
def test_a_checkpoint_moves_between_devices(first, second, opt_func):
    expected = make(opt_func=opt_func)
    expected.fit_one_cycle(3)
    broken_off(opt_func=opt_func, dl=dict(device=first))
    learn = saving(opt_func=opt_func, dl=dict(device=second), guard=False)
    learn.fit_one_cycle(3)
    assert state(learn) == state(expected) and learn.model[0].weight.device.type == second


def test_which_files_are_kept():
    learn = make(cbs=[CheckpointCB("run", every_steps=3, keep=3)])
    learn.safe_lr_find(show_plot=False)
    learn.lr_find(show_plot=False)
    learn.validate()
    assert not Path("models").exists()
    learn.fit(1)
    learn.fit(2)
    assert files() == [8, 18, 21, 24] and len(list(Path("models").rglob("[!.]*"))) == 5


def test_every_seconds():
    make(cbs=[CheckpointCB("run", every_seconds=1e-9, keep=99)]).fit(1)
    assert files() == list(range(1, 9))


def test_starting_afresh_renames_the_folder_once():
    for _ in range(3):
        make(cbs=[CheckpointCB("run", resume=False)], splitter=body_and_head).fine_tune(1)
    assert {p.name: len(list(p.glob("[!.]*"))) for p in Path("models").iterdir()} == {
        "run": 2,
        "run.old": 2,
        "run.old-2": 2,
    }


@pytest.mark.parametrize(
    "mention, options, lr",
    [
        ("model", dict(model=lambda: net(nn.Tanh())), None),
        ("model", dict(model=lambda: nn.Sequential(*net()[:-1], nn.Linear(16, 11))), None),
        ("batch size", dict(dl=dict(bs=16)), None),
        ("optimizer", dict(opt_func=SGD), None),
        ("set_seed", {}, 2e-3),
        ("validation split", dict(xy=with_cell(0.123, 300)), None),
    ],
)
def test_a_refusal_names_what_differs(mention, options, lr):
    broken_off()
    learn = saving(**options)
    before = weights(learn)
    with fails_with("checkpoint-mismatch", mention, "resume=False"):
        learn.fit_one_cycle(3, lr)
    assert files() == [12, 13] and not differing(before, weights(learn))


def test_another_tabular_split_is_refused():
    build("tabular", cbs=[CheckpointCB("run")]).fit(1)
    with fails_with("checkpoint-mismatch", "training split", "seed"):
        build("tabular", cbs=[CheckpointCB("run")], frame=table().iloc[::-1].reset_index(drop=True)).fit(1)


@pytest.mark.parametrize("kind", ["subset", "sampler", "computed"])
def test_the_next_fold_is_refused(kind):
    class Computed(torch.utils.data.Dataset):
        def __init__(self, start):
            self.start = start

        def __len__(self):
            return 64

        def __getitem__(self, n):
            return whole[self.start + n][0] + torch.rand(()), whole[self.start + n][1]

    def fold(start, seed):
        rows, learn = range(start, start + 64), saving(seed=seed)
        dataset = {"subset": torch.utils.data.Subset(whole, rows), "sampler": whole, "computed": Computed(start)}[kind]
        sampler = torch.utils.data.SubsetRandomSampler(rows) if kind == "sampler" else None
        learn.dls.train = torch.utils.data.DataLoader(dataset, 32, sampler=sampler)
        learn.fit(1)
        return codes(learn)

    whole = torch.utils.data.TensorDataset(*data())
    assert (fold(0, 0), fold(0, None)) == (set(), {"fit-already-done"})
    with fails_with("checkpoint-mismatch", "training split"):
        fold(64, 0)


def test_two_live_runs_cannot_share_a_folder():
    def second_run():
        with fails_with("checkpoint-mismatch", "Another run"):
            saving().fit(1)
        tried.append(True)

    tried = []
    saving(once("after_batch", 3, second_run)).fit(1)
    assert tried and files() == [8]


@pytest.mark.parametrize("seed", range(12))
def test_a_flipped_bit_never_changes_the_result(seed):
    expected = make()
    expected.fit_one_cycle(3)
    broken_off()
    file, rng = Path("models/run/000000013.pth"), random.Random(seed)
    damaged = bytearray(file.read_bytes())
    damaged[rng.randrange(len(damaged))] ^= 1 << rng.randrange(8)
    file.write_bytes(damaged)
    learn = saving()
    learn.fit_one_cycle(3)
    assert state(learn) == state(expected) and codes(learn) <= {"checkpoint-damaged"}


def test_a_full_disk_is_a_warning(monkeypatch):
    def full(handle):
        raise OSError(errno.ENOSPC, "No space left on device")

    learn = saving(once("after_batch", 9, lambda: monkeypatch.setattr(os, "fsync", full)), every_steps=4)
    learn.fit(2)
    assert (
        codes(learn) == {"checkpoint-failed"} and learn.train_iter == 16 and not Path("models/run/writing.tmp").exists()
    )
    assert files() == [4, 8]


def test_a_folder_that_cannot_be_made_is_a_warning():
    Path("models").touch()
    learn = saving()
    learn.fit(1)
    assert codes(learn) == {"checkpoint-failed"}


def test_nothing_non_finite_is_saved():
    with pytest.warns(GuardWarning, match="checkpoint-failed.*not finite"):
        saving(every_steps=1, xy=with_cell(math.nan), guard=False).fit(2)
    saved = torch.load(max(Path("models/run").iterdir()))
    assert files()[-1] < 8 and all(t.isfinite().all() for t in saved["ranks"][0]["state"]["tensors"])


def test_the_weights_come_out_without_the_package():
    learn = saving()
    learn.fit(1)
    other = make(seed=1, guard=False)
    other.model.load_state_dict(torch.load("models/run/000000008.pth", weights_only=True)["model"])
    assert not differing(weights(learn), weights(other))


def test_a_file_that_holds_code_is_not_run():
    class Trap:
        def __reduce__(self):
            return Path("ran").touch, ()

    Path("models/run").mkdir(parents=True)
    torch.save({"run": Trap()}, "models/run/000000004.pth")
    learn = saving()
    learn.fit(1)
    assert not Path("ran").exists() and codes(learn) == {"checkpoint-damaged"}


def test_a_newer_version_is_refused():
    broken_off()
    file = "models/run/000000012.pth"
    torch.save(torch.load(file) | {"version": 4}, file)
    with fails_with("checkpoint-mismatch", "version 4", "Upgrade"):
        saving().fit_one_cycle(3)


def version_1_learner(*cbs):
    "Its numbers are exact in binary, so the file's data hash is the same on every machine."
    x = torch.arange(64.0).view(32, 2) / 64
    options = dict(dl=dict(bs=4, n_train=24), loss_func=nn.MSELoss(), opt_func=ranger, cbs=cbs)
    noise = Apply(lambda h: h * torch.rand_like(h))  # dropout's masks differ between builds of PyTorch
    return make(
        lambda: nn.Sequential(nn.Linear(2, 2, bias=False), nn.BatchNorm1d(2), noise, nn.Linear(2, 1)),
        (x, x[:, :1] * 2),
        **options,
    )


def test_a_version_1_file_still_resumes(capsys):
    "The file is step 9 of this very fit. Never write it again: it stands for the files that users have."
    expected = version_1_learner()
    expected.fit_one_cycle(3, 0.1)
    Path("models/run").mkdir(parents=True)
    shutil.copy(Path(__file__).parents[1] / "data" / "version-1.pth", "models/run/000000009.pth")
    learn = version_1_learner(CheckpointCB("run"))
    nn.init.zeros_(learn.model[0].weight)
    learn.fit_one_cycle(3, 0.1)
    torch.testing.assert_close(weights(learn), weights(expected), rtol=1e-3, atol=1e-4)
    assert "epoch 1, after batch 3" in capsys.readouterr().out and len(learn.recorder.losses) == 18 and not codes(learn)
