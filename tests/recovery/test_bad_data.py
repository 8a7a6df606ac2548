"Recovery from bad rows, unreadable items and a full memory, beside the callbacks that shape training."

import math
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from datasets_kit import drawn, on_folder, on_table, patient_table, start, write, write_folder
from fastai.callback.mixup import MixUp
from fastai.callback.training import GradientAccumulation, GradientClip
from fastai.data.core import DataLoaders
from fastai.losses import CrossEntropyLossFlat
from fastai.optimizer import SGD
from kit import Apply, CpuMixedPrecision, codes, data, fails_with, make, net, nonfinite, weights, with_cell, with_label
from torch import nn

from fastai_guard import GuardCB
from recovery.test_recovery import RECOVER, Unreadable, fits_in_memory, plain, repaired, rows_trained, valid_loss


@pytest.mark.parametrize("option", [dict(repair=False), dict(rollback=False), dict(on_nonfinite="raise")])
def test_options_that_contradict_recovery(option):
    with pytest.raises(ValueError, match=next(iter(option))):
        GuardCB(recover=True, **option)


@pytest.mark.parametrize("device", ["cpu", "sim"])
@pytest.mark.parametrize("loss", [F.cross_entropy, lambda out, y: 2 * F.cross_entropy(out, y)], ids=["stock", "own"])
def test_labels_without_a_class_cost_only_their_rows(loss, device):
    x, y = data()
    y[[3, 100]], y[300], seen = 99, -1, []
    learn = make(xy=(x, y), guard=RECOVER, loss_func=loss, cbs=[rows_trained(seen)], dl=dict(device=device))
    learn.fit(3, 3e-2)
    assert sum(seen) == 3 * 254 and repaired(learn) == codes(learn) == {"target-out-of-range"}
    assert sorted(learn.guard.report.bad_items.position) == [3, 44, 100] and valid_loss(learn) < 1.5


def test_an_index_without_a_row_costs_only_its_row():
    x, y = data()
    x, seen = (x * 16).long(), []
    x[9, 2] = 500
    model = lambda: nn.Sequential(nn.Embedding(17, 2), nn.Flatten(), nn.Linear(128, 10))  # noqa: E731
    learn = make(model, (x, y), guard=RECOVER, cbs=[rows_trained(seen)])
    learn.fit(2)
    assert sum(seen) == 2 * 255 and list(learn.guard.report.bad_items.position) == [9]


def test_the_step_is_that_of_the_batch_without_the_row():
    x, y = with_cell(math.nan, 5)
    learn = make(plain, (x, y), guard=RECOVER, opt_func=SGD, dl=dict(bs=256))
    expected = make(
        plain, [torch.cat([t[:5], t[6:]]) for t in data()], guard=False, opt_func=SGD, dl=dict(bs=255, n_train=255)
    )
    for each in (learn, expected):
        each.fit(3, 0.1)
    torch.testing.assert_close(weights(learn), weights(expected))


def test_bad_rows_do_not_keep_accumulation_from_stepping():
    x, y = data()
    x[:256:12, 3], steps = math.nan, []
    company = [GradientAccumulation(100), MixUp(), CpuMixedPrecision(init_scale=64), rows_trained(steps)]
    learn = make(xy=(x, y), guard=RECOVER, cbs=company, loss_func=CrossEntropyLossFlat())
    learn.fit(4)
    assert len(steps) == 8 and codes(learn) == {"nonfinite-input"} and not nonfinite(learn)


def test_a_batch_with_one_good_row_is_passed_over_under_batchnorm():
    learn = make(xy=with_cell(math.nan), guard=RECOVER, dl=dict(bs=2))
    learn.fit(1)
    assert len(learn.recorder.losses) == 127 and repaired(learn) == {"nonfinite-input"}


def test_inputs_that_the_model_fills_in_are_kept():
    seen = []
    model = lambda: nn.Sequential(Apply(torch.nan_to_num), net())  # noqa: E731
    learn = make(model, with_cell(math.nan), guard=RECOVER, cbs=[rows_trained(seen)])
    learn.fit(2)
    assert sum(seen) == 2 * 256 and not codes(learn)


def test_a_table_names_its_rows_and_the_last_line_counts_validation():
    df, lines = patient_table(), []
    df.loc[df.index[[7, 50, 390]], "progression"] = math.nan
    learn = start(lambda: on_table(df, splits=(list(range(320)), list(range(320, 400)))), guard=False)
    learn.logger = lines.append
    learn.fit(8, cbs=(guard := GuardCB(recover=True)))
    assert set(guard.report.bad_items["item"]) == set(df.index[[7, 50, 390]]) and math.isfinite(valid_loss(learn))
    assert "79 of 80 rows" in lines[-1] and any("df.drop(" in str(line) for line in lines)


def test_a_model_with_recurrent_state_skips_as_usual():
    class Recurrent(nn.Sequential):
        def reset(self):
            pass

    learn = make(lambda: Recurrent(net()), with_cell(math.nan), guard=RECOVER)
    learn.fit(1)
    assert len(learn.recorder.losses) == 7 and not repaired(learn)


def test_mostly_bad_labels_stop_the_fit():
    with fails_with("target-out-of-range", "too many"):
        make(xy=with_label(99, slice(0, 256, 3)), guard=RECOVER).fit(1)


@pytest.mark.parametrize("num_workers", [0, 2])
def test_a_shuffled_pytorch_loader_gives_every_other_item_once(num_workers):
    rows, seen = [(x, y) for x, y in zip(*data(), strict=True)], []
    learn = make(guard=RECOVER, cbs=[rows_trained(seen)])
    loader = torch.utils.data.DataLoader
    learn.dls = DataLoaders(
        loader(Unreadable(rows[:256]), 32, True, num_workers=num_workers), loader(Unreadable(rows[256:]), 32)
    )
    learn.fit(2)
    table = learn.guard.report.bad_items
    assert sum(seen) == 2 * 254 and sorted(zip(table.split, table.position, strict=True)) == [
        ("training", 17),
        ("training", 101),
        ("validation", 17),
    ]


def test_a_damaged_folder_of_images_trains():
    write_folder()
    cut, large = Path("digits/train/one/011.png"), write("digits/train/two/022.png", drawn(22, zoom=3))
    cut.write_bytes(cut.read_bytes()[:80])
    learn = start(on_folder, guard=False).add_cb(GuardCB(recover=True))
    learn.fit(6)
    assert {Path(item).name for item in learn.guard.report.bad_items["item"]} == {cut.name, large.name}
    assert valid_loss(learn) < 1 and codes(learn) == {"bad-item"}


def test_mostly_unreadable_items_stop_the_fit_as_the_same_kind_of_error():
    class Broken(list):
        def __getitem__(self, i):
            if i % 3 == 1:
                raise OSError("image file is truncated")
            return super().__getitem__(i)

    learn = make(guard=RECOVER)
    learn.dls.train.dataset = Broken(learn.dls.train.dataset)
    with fails_with("bad-item", "too many") as caught:
        learn.fit(1)
    assert isinstance(caught.value, OSError)


COMPANY = {
    "accumulation and clipping": lambda: [GradientAccumulation(64), GradientClip(0.1)],
    "mixup": lambda: [MixUp()],
    "float16": lambda: [CpuMixedPrecision(init_scale=64)],
}


@pytest.mark.parametrize("company", COMPANY)
def test_a_batch_in_parts_makes_the_same_step(company):
    def trained(rows, guard):
        loss = CrossEntropyLossFlat(weight=torch.arange(1.0, 11) if company != "mixup" else None)
        learn = make(fits_in_memory(rows), guard=guard, opt_func=SGD, cbs=COMPANY[company](), loss_func=loss)
        learn.fit(2, 0.05)
        return learn

    learn, expected = trained(10, RECOVER), trained(32, False)
    assert repaired(learn) == {"out-of-memory"} and "forward" not in vars(learn.model)
    if company == "mixup":  # the batch that failed has drawn its own random numbers
        assert valid_loss(learn) == pytest.approx(valid_loss(expected), rel=0.02)
    else:
        torch.testing.assert_close(weights(learn), weights(expected), atol=2e-4, rtol=1e-3)


def test_a_batch_in_parts_on_an_accelerator():
    learn = make(fits_in_memory(10), guard=RECOVER, dl=dict(device="sim"))
    learn.fit(3, 3e-2)
    assert repaired(learn) == {"out-of-memory"} and valid_loss(learn) < 1.5


def test_out_of_memory_in_the_backward_pass():
    def limit(x):
        def check(grad):
            if len(grad) > 8:
                raise torch.OutOfMemoryError("CUDA out of memory.")

        if x.requires_grad:
            x.register_hook(check)
        return x

    learn = make(lambda: net(Apply(limit)), guard=RECOVER)
    learn.fit(3, 3e-2)
    assert valid_loss(learn) < 1.5 and int(learn.model[1].num_batches_tracked) == 3 * 8 * 4


def test_hidden_state_is_never_cut():
    class Remembers(nn.Module):
        def forward(self, x):
            self.h = x.detach()
            return x

    learn = make(lambda: nn.Sequential(Remembers(), fits_in_memory(16)()), guard=RECOVER)
    with pytest.raises(torch.OutOfMemoryError):
        learn.fit(1)
    assert codes(learn) == {"out-of-memory"} and not repaired(learn)


@pytest.mark.parametrize("row, is_told", [(5, False), (40, True)])
def test_accumulated_gradients_that_are_lost_are_reported(row, is_told):
    learn = make(xy=with_cell(math.nan, row), guard=RECOVER, cbs=[GradientAccumulation(64)])
    learn.dls.train.shuffle = False
    learn.fit(1)
    assert ("cost the gradients" in learn.guard.findings[-1].message) == is_told
