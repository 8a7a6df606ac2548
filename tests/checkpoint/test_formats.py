"Files and pickles that earlier releases wrote still work."

import pickle
import shutil
from pathlib import Path

import pytest
import torch
from fastai.metrics import mae, mse
from kit import codes, fails_with, finding, make, weights

from checkpoint.released_runs import RECOVERED_RUNS, RUNS, fine_tune, small
from fastai_guard import CheckpointCB

DATA = Path(__file__).parents[1] / "data"
VERSIONS = sorted(folder.name for folder in DATA.glob("version-*") if folder.is_dir())


def assert_same_result(learn, expected):
    "The files were written on another machine, whose arithmetic may round differently."
    torch.testing.assert_close(weights(learn), weights(expected), rtol=2e-3, atol=2e-4)
    torch.testing.assert_close(
        torch.tensor(learn.recorder.values), torch.tensor(expected.recorder.values), rtol=2e-3, atol=2e-4
    )


@pytest.mark.parametrize("name", RUNS)
@pytest.mark.parametrize("version", VERSIONS)
def test_a_released_run_resumes_and_is_then_passed_over(version, name, capsys):
    draw = torch.rand(2, dtype=torch.half, generator=torch.Generator().manual_seed(0))[0]
    if name == "mixed_precision" and draw != 0.496337890625:
        pytest.skip("this PyTorch draws other float16 numbers than the one that wrote the file")
    expected = RUNS[name]()
    shutil.copytree(DATA / version / name, "models/run")
    for _ in range(2):
        learn = RUNS[name](CheckpointCB("run"))
        assert_same_result(learn, expected)
        assert codes(learn) - codes(expected) <= {"fit-already-done"}
    said = capsys.readouterr().out
    assert said.count("epoch 1, after batch 3") == 1
    assert ("could not be compared: your own code" in said) == (version != "version-3")


@pytest.mark.parametrize("version", ["version-1", "version-2"])
def test_an_old_finished_fit_says_what_could_not_be_compared(version):
    shutil.copytree(DATA / version / "tabular", "models/run")
    assert "could not be compared" in finding(RUNS["tabular"](CheckpointCB("run")), "fit-already-done").message


@pytest.mark.parametrize("name", RECOVERED_RUNS)
def test_a_released_run_goes_on_with_the_actions_of_recovery(name, capsys):
    expected = RECOVERED_RUNS[name]()
    shutil.copytree(DATA / "version-2" / name, "models/run")
    learn = RECOVERED_RUNS[name](CheckpointCB("run"))
    assert_same_result(learn, expected)
    assert "epoch 9, after batch 3" in capsys.readouterr().out
    assert [hypers["lr"] for hypers in learn.opt.hypers] == pytest.approx([h["lr"] for h in expected.opt.hypers])
    assert "out-of-memory" not in codes(learn), "it knows the size of a part, and need not find it again"


@pytest.mark.parametrize("version", VERSIONS)
def test_a_released_run_keeps_a_new_metric_and_refuses_other_items(version):
    shutil.copytree(DATA / version / "fine_tune", "models/run")
    learn = fine_tune(CheckpointCB("run"), metrics=[mse, mae])
    assert list(learn.recorder.metric_names) == ["epoch", "train_loss", "valid_loss", "mse", "mae", "time"]
    assert [row.count(",") for row in Path("history.csv").read_text().split()] == [5] * 4
    shutil.copytree(DATA / version / "mixed_precision", "models/other")
    learn = small([CheckpointCB("other")])
    learn.dls.valid.dataset.reverse()
    with fails_with("checkpoint-mismatch", "validation split"):
        learn.fit_one_cycle(3, 0.05)


def test_a_callback_pickled_before_on_change_existed_refuses():
    old = CheckpointCB("run")
    del old.on_change
    make(cbs=[pickle.loads(pickle.dumps(old))]).fit(1)
    with fails_with("checkpoint-mismatch"):
        make(cbs=[pickle.loads(pickle.dumps(old))]).fit(2)
