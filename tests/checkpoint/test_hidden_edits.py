"Edits that hide inside a function's arguments, a dataset or a tensor are noticed, and other people's files are kept."

import contextlib
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from apps import build
from datasets_kit import on_table, patient_table, start, write_folder
from fastai.callback.mixup import MixUp
from fastai.callback.progress import CSVLogger
from fastai.data.core import DataLoaders
from fastai.learner import load_learner
from fastai.losses import CrossEntropyLossFlat
from fastai.vision.data import ImageDataLoaders
from kit import codes, data, fails_with, finding, make, net, raise_once
from torch import nn

from fastai_guard import CheckpointCB


class MovesItsWeights(nn.Module):
    def __init__(self, last):
        super().__init__()
        self.weights = torch.linspace(1, last, 10)

    def forward(self, pred, y):
        self.weights = self.weights.to(pred.device)
        return F.cross_entropy(pred, y, self.weights)


class Constants(nn.Module):
    def __init__(self, high=3.0, temperature=1.0, drop_path=0):
        super().__init__()
        self.range, self.drop_path, self.noise = torch.tensor([-high, high]), drop_path, torch.rand(2)
        self.register_buffer("t", torch.tensor(temperature))

    def forward(self, x):
        return x.clamp(*self.range) / self.t


class Rows(torch.utils.data.Dataset):
    def __init__(self, transform=None, target="digit"):
        (self.x, self.y), self.transform, self.target = data(), transform, target

    def __len__(self):
        return len(self.x)

    def __getitem__(self, n):
        return (self.transform or torch.clone)(self.x[n]), self.y[n] % (10 if self.target == "digit" else 2)


def penalised(pred, y, weights):
    return F.cross_entropy(pred, y) + weights["l2"] * pred.square().mean()


def on_rows(**options):
    learn = make()
    learn.dls = DataLoaders(*(torch.utils.data.DataLoader(Rows(**options), 64) for _ in range(2)))
    return learn


def on_names(pattern):
    files = write_folder(96, classes=2)
    learn = make(lambda: nn.Sequential(nn.Flatten(), nn.Linear(768, 10)))
    learn.dls = ImageDataLoaders.from_name_re(".", files, pattern, valid_pct=0.0, seed=0, bs=8, num_workers=0)
    return learn


EDITS = {
    "weights that the loss moves": (lambda last: make(loss_func=MovesItsWeights(last)), 1, 9),
    "a tensor attribute": (lambda high: make(lambda: net(Constants(high))), 3.0, 9.0),
    "a buffer": (lambda t: make(lambda: net(Constants(temperature=t))), 1.0, 0.07),
    "drop_path": (lambda p: make(lambda: net(Constants(drop_path=p))), 0, 0.5),
    "a dictionary in a partial": (lambda l2: make(loss_func=partial(penalised, weights={"l2": l2})), 0, 0.5),
    "a dataset's first transform": (lambda transform: on_rows(transform=transform), None, torch.sqrt),
    "a dataset's target": (lambda target: on_rows(target=target), "digit", "odd"),
    "the pattern of the labels": (on_names, r"(\d)\.", r"(\d)\d*\."),
}


@pytest.mark.parametrize("edit", EDITS)
def test_a_finished_fit_is_passed_over_only_if_unedited(edit):
    learner, before, after = EDITS[edit]
    learner(before).fit(1, cbs=CheckpointCB("run"))
    (again := learner(before)).fit(1, cbs=CheckpointCB("run"))
    assert codes(again) == {"fit-already-done"}
    with fails_with("checkpoint-mismatch"):
        learner(after).fit(1, cbs=CheckpointCB("run"))


def test_a_small_tensor_that_was_drawn_comes_back():
    first, second = (make(lambda: net(Constants()), seed=None, cbs=[CheckpointCB("run")]) for _ in range(2))
    first.fit(1), second.fit(1)
    assert second.model[4].noise.equal(first.model[4].noise)


def test_loaded_weights_are_known_by_their_values_and_not_by_their_file():
    for fold, seed in [("a", 0), ("b", 1), ("copy", 0)]:
        Path("models", fold).mkdir(parents=True)
        make(seed=seed).save(f"{fold}/best")
    make(seed=None).load("a/best").fit(1, cbs=CheckpointCB("run"))
    with pytest.warns(match="fit-already-done"):
        make(seed=None).load("copy/best").fit(1, cbs=CheckpointCB("run"))
    with fails_with("checkpoint-mismatch", "starting weights"):
        make(seed=None).load("b/best").fit(1, cbs=CheckpointCB("run"))


def test_a_callback_added_to_a_fit_that_is_passed_over():
    learn = make(cbs=[CheckpointCB("run")], loss_func=CrossEntropyLossFlat())
    learn.fit(1)
    with contextlib.suppress(SystemExit):
        learn.fit(2, cbs=raise_once("after_loss", 9, SystemExit()))
    learn = make(cbs=[CheckpointCB("run")], loss_func=CrossEntropyLossFlat())
    learn.fit(1, cbs=MixUp())
    assert "MixUp: added" in finding(learn, "checkpoint-changed").message


def test_a_resume_keeps_what_another_fit_has_appended_to_the_log():
    with contextlib.suppress(SystemExit):
        make().fit(3, cbs=[CheckpointCB("run"), CSVLogger(append=True), raise_once("after_loss", 11, SystemExit())])
    make(seed=1).fit(2, cbs=CSVLogger(append=True))
    make().fit(3, cbs=[CheckpointCB("run"), CSVLogger(append=True)])
    assert [line.split(",")[0] for line in Path("history.csv").read_text().split()] == "epoch 0 1 epoch 0 1 2".split()


def test_start_epoch_is_no_change_of_callbacks():
    (learn := make()).fit_one_cycle(3, start_epoch=1, cbs=CheckpointCB("run"))
    assert not codes(learn)


def test_an_exported_learner_keeps_its_trained_weights():
    (learn := build("tabular")).fit(1, cbs=CheckpointCB("run"))
    learn.export()
    loaded = load_learner("export.pkl")
    loaded.dls = build("tabular").dls
    with fails_with("checkpoint-mismatch", "starting weights"):
        loaded.fit(1, cbs=CheckpointCB("run"))


def test_the_evidence_has_the_folder_as_the_user_gave_it(tmp_path):
    make(path=tmp_path).fit(1, cbs=CheckpointCB("run"))
    with fails_with("checkpoint-mismatch") as caught:
        make(path=tmp_path).fit(2, cbs=CheckpointCB("run"))
    assert caught.value.findings[0].evidence["folder"] == str(tmp_path / "models" / "run")


def test_columns_in_another_order_are_named_in_a_rerun_and_a_load():
    def learner(*columns):
        return start(lambda: on_table(patient_table(), cont=columns))

    (first := learner("age", "bmi", "bp")).fit(1, cbs=CheckpointCB("run"))
    with fails_with("checkpoint-mismatch", "cont_names=['age', 'bmi', 'bp']"):
        learner("bmi", "age", "bp").fit(1, cbs=CheckpointCB("run"))
    first.save("model")
    assert finding(learner("bmi", "age", "bp").load("model"), "load-mismatch").fix.endswith(
        "cont_names=['age', 'bmi', 'bp']"
    )


def fit_on_noise(draw):
    class Drawn(torch.utils.data.Dataset):
        def __init__(self):
            self.generator = torch.Generator()

        def __len__(self):
            return 64

        def __getitem__(self, n):
            return draw(self.generator), n % 10

    learn = make()
    learn.dls = DataLoaders(*(torch.utils.data.DataLoader(Drawn(), 32) for _ in range(2)))
    learn.fit(1, cbs=CheckpointCB("run"))
    return codes(learn)


def test_a_dataset_with_a_generator_of_its_own_is_compared():
    assert [fit_on_noise(lambda own: torch.rand(64, generator=own)) for _ in range(2)] == [set(), {"fit-already-done"}]


def test_items_that_cannot_be_compared_are_not_passed_over():
    def draw(_):
        return torch.tensor(np.random.default_rng().random(64, np.float32))

    fit_on_noise(draw)
    with fails_with("checkpoint-mismatch", "could not be compared"):
        fit_on_noise(draw)
