"Faults in the data on other loaders than the usual ones, their look-alikes, and their fixes as they are printed."

import math
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from datasets_kit import (
    convnet,
    digits,
    drawn,
    mlp,
    on_folder,
    on_rows,
    on_table,
    patient_table,
    start,
    write,
    write_folder,
)
from fastai.callback.mixup import MixUp
from fastai.collab import CollabDataLoaders, collab_learner
from fastai.data.core import DataLoaders, TfmdDL
from fastai.data.transforms import Normalize
from fastai.learner import Learner
from fastai.losses import CrossEntropyLossFlat, MSELossFlat
from fastai.metrics import R2Score
from fastai.tabular.all import Categorify, FillMissing, TabularPandas, tabular_learner
from fastai.torch_core import TensorImage
from fastai.vision.data import ImageDataLoaders
from kit import codes
from torch import nn
from torch.utils import data
from torchvision import transforms
from torchvision.datasets import ImageFolder

from fastai_guard import GuardError

FIRST_320 = list(range(320)), list(range(320, 400))


def pasted(finding, **scope):
    "The variables after the code in the fix has been run."
    scope |= {"np": np}
    exec(finding.fix.rpartition(": ")[2], scope)
    return scope


def stopped(call, *args, **kwargs):
    with pytest.raises(GuardError) as caught:
        call(*args, **kwargs)
    return caught.value


def found(learn, code):
    return [finding for finding in learn.guard.findings if finding.code == code]


def on_pytorch(train, valid, model=lambda: convnet(3), shuffle=True, **options):
    def build():
        dls = DataLoaders(data.DataLoader(train, 8, shuffle, **options), data.DataLoader(valid, 8, **options))
        return Learner(dls, model(), loss_func=CrossEntropyLossFlat())

    return start(build)


def image_folder(split, *steps):
    return ImageFolder(f"digits/{split}", transforms.Compose([transforms.ToTensor(), *steps]))


@pytest.mark.parametrize("num_workers", [0, 1])
def test_a_broken_file_in_a_shuffled_pytorch_loader(num_workers):
    broken = write_folder()[20]
    broken.write_bytes(b"")
    learn = on_pytorch(image_folder("train"), image_folder("valid"), num_workers=num_workers)
    error = stopped(learn.fit, 1)
    assert isinstance(error, OSError) and error.findings[0].evidence["names"] == [str(broken)]


def test_a_missing_file_of_a_dataframe_is_named_both_ways():
    files = write_folder()
    df = pd.DataFrame(
        {"file": map(str, files), "label": [f.parent.name for f in files]}, index=range(900, 900 + len(files))
    )

    def build(df):
        return Learner(ImageDataLoaders.from_df(df, seed=0, bs=8, num_workers=0), convnet(3))

    learn = start(build, df)
    label = learn.dls.valid.items.index[3]
    Path(df.file[label]).unlink()
    [finding] = stopped(learn.fit, 1).findings
    assert finding.evidence["names"] == [label] and Path(df.file[label]).name in finding.message
    start(build, pasted(finding, df=df)["df"]).fit(1)


def test_a_bug_that_fails_for_every_item_blames_none():
    write_folder()
    learn = on_pytorch(image_folder("train", lambda x: x.nope), image_folder("valid"))
    with pytest.raises(AttributeError) as caught:
        learn.fit(1)
    assert not isinstance(caught.value, GuardError) and not learn.guard.findings


def test_get_preds_names_a_broken_test_file():
    files = write_folder()
    learn = start(on_folder)
    files[5].write_bytes(files[5].read_bytes()[:80])
    [finding] = stopped(learn.get_preds, dl=learn.dls.test_dl(files[:20])).findings
    assert (finding.evidence["split"], finding.evidence["names"]) == ("test", [str(files[5])])
    assert learn.get_preds()[0].isfinite().all()


def test_predict_warns_of_its_row_and_returns_what_stock_returns():
    df = patient_table()
    learn, row = start(on_table, df), df.iloc[3].copy()
    row["bp"] = math.nan
    assert learn.predict(row)[2].isnan().all()
    [finding] = learn.guard.findings
    assert (finding.evidence["names"], finding.evidence["columns"]) == ([row.name], ["bp"])


def test_an_input_that_the_model_fills_in_gives_no_warning_in_get_preds():
    class Filling(nn.Linear):
        def forward(self, x):
            return super().forward(x.nan_to_num())

    x, y = digits(64)
    x[40, 3] = math.nan
    rows = list(zip(x, y, strict=True))
    learn = start(lambda: on_rows(rows[:32], rows[32:], Filling(64, 10), CrossEntropyLossFlat()))
    learn.get_preds()
    assert not learn.guard.findings


def test_under_mixup_only_the_bad_item_is_named():
    x, y = digits(128)
    x[17, 3] = math.nan
    rows = list(zip(x, y, strict=True))
    learn = start(lambda: on_rows(rows[:96], rows[96:], mlp(64, 10), CrossEntropyLossFlat(), cbs=MixUp()))
    learn.fit(2)
    assert learn.guard.report.bad_items["position"].tolist() == [17]


def with_batch_transform(x, transform):
    rows = [(TensorImage(image), n % 3) for n, image in enumerate(x)]
    train = TfmdDL(rows[:48], bs=48 if isinstance(transform, Normalize) else 8, num_workers=0, after_batch=[transform])
    dls = DataLoaders(train, train.new(rows[48:]))
    return start(lambda: Learner(dls, convnet(3), loss_func=CrossEntropyLossFlat()))


def standardise(x: TensorImage):
    return (x - x.mean()) / x.std()


def logarithm(x: TensorImage):
    return x.log()


@pytest.mark.parametrize(
    "transform, value", [(Normalize, math.inf), (lambda: standardise, math.nan), (lambda: logarithm, -1)]
)
def test_a_transform_is_named_with_the_one_item_behind_it(transform, value):
    x = torch.rand(64, 3, 8, 8) + 0.1
    x[21, 0, 0, 0] = value
    learn = with_batch_transform(x, transform := transform())
    name = getattr(transform, "__name__", "Normalize")
    assert learn.check_data().bad_items["position"].unique().tolist() == [21]
    try:
        learn.fit(1)
    except GuardError as error:
        assert error.code == "nonfinite-input" and name == "Normalize"
    finding = found(learn, "nonfinite-input")[0]
    assert (finding.evidence["items"], finding.evidence["transform"]) == ([21], name) and name in finding.message


def test_the_fix_for_an_inf_under_normalize_drops_only_that_row():
    def build(df):
        table = TabularPandas(
            df, [Categorify, FillMissing, Normalize], [], ["age", "bmi"], "progression", splits=FIRST_320
        )
        return tabular_learner(table.dataloaders(bs=32), layers=[8])

    df = patient_table()
    df.loc[df.index[5], "bmi"], df.loc[df.index[6], "bmi"] = np.inf, np.nan
    [finding] = stopped(start(build, df).fit, 1).findings
    assert "Normalize" in finding.message and "items" not in finding.evidence
    assert pasted(finding, df=df)["df"].index.equals(df.index.delete(5))


def test_a_missing_rating_is_named():
    ratings = pd.DataFrame({"user": np.arange(200) % 11, "film": np.arange(200) % 13, "stars": np.arange(200.0) % 5})
    ratings.index += 1000
    ratings.loc[1077, "stars"] = math.nan
    learn = start(lambda: collab_learner(CollabDataLoaders.from_df(ratings, seed=0, bs=8), n_factors=2))
    learn.fit(4)
    assert learn.guard.report.bad_items["item"].tolist() == [1077]
    assert len(pasted(found(learn, "nonfinite-input")[0], df=ratings)["df"]) == 199


def test_a_copied_file_of_the_same_name_is_a_leak_and_another_file_of_that_name_is_not():
    write_folder()
    shutil.copy("digits/train/zero/030.png", "digits/valid/zero/030.png")
    write("digits/valid/one/011.png", drawn(171))
    learn = start(on_folder)
    learn.fit(1)
    [finding] = learn.guard.findings
    assert (finding.code, finding.evidence["names"]) == ("split-leak", [str(Path("digits/valid/zero/030.png"))])


@pytest.mark.parametrize("end", [40, 44])
def test_subsets_of_an_augmented_dataset(end):
    write_folder()
    whole = image_folder("train", lambda x: x + torch.rand(1) / 9)
    learn = on_pytorch(data.Subset(whole, range(end)), data.Subset(whole, range(40, len(whole))))
    learn.fit(1)
    assert learn.guard.report.bad_items["item"].tolist() == [path for path, _ in whole.samples[40:end]]


def test_index_labels_that_repeat_after_concat_are_no_leak_and_are_not_dropped_by_label():
    df = patient_table()
    df = pd.concat([df.iloc[:320].reset_index(drop=True), df.iloc[320:].reset_index(drop=True)])
    learn = start(lambda: on_table(df, splits=FIRST_320))
    learn.fit(1)
    assert not codes(learn)
    df.iloc[325] = df.iloc[100]
    [finding] = start(lambda: on_table(df, splits=FIRST_320)).check_data()
    assert finding.code == "split-leak" and len(pasted(finding, valid_df=df.iloc[320:])["valid_df"]) == 79
    [finding] = start(lambda: on_table(df.iloc[::-1], splits=(list(range(80, 400)), list(range(80))))).check_data()
    assert "reset_index" in finding.fix


def test_the_fix_for_a_validation_set_inside_the_training_set_does_not_empty_it():
    train_idx, valid_idx = list(range(400)), list(range(320, 400))
    [finding] = start(lambda: on_table(patient_table(), splits=(train_idx, valid_idx))).diagnose()
    scope = pasted(finding, train_idx=train_idx, valid_idx=valid_idx)
    assert (scope["train_idx"], scope["valid_idx"]) == FIRST_320


def test_the_fix_for_a_validation_folder_of_copies_does_not_empty_it():
    files = [file for file in write_folder() if "train" in file.parts]
    copies = [write(str(file).replace("train", "valid"), drawn(int(file.stem))) for file in files[:15]]
    learn = start(on_folder, files + copies)
    [finding] = learn.diagnose()
    assert pasted(finding, files=files + copies, learn=learn)["files"] == files[15:] + copies


def test_a_stretch_of_missing_values_is_dropped_and_a_column_of_them_is_not():
    def fix(rows):
        df = patient_table()
        df.iloc[rows, -1] = math.nan
        learn = start(lambda: on_table(df, splits=FIRST_320))
        learn.fit(1)
        return found(learn, "nonfinite-input")[0].fix

    assert "dropna" in fix(slice(320, 352)) and "dropna" not in fix(slice(320, 400))


@pytest.mark.parametrize("shape", [(64,), (1, 8, 8)])
@pytest.mark.parametrize("undivided", ["training", "validation"])
def test_pixels_that_are_divided_in_one_split_alone(shape, undivided):
    x, y = digits(320)
    divided, whole = (list(zip(x.view(-1, *shape) * factor, y, strict=True)) for factor in (1, 16))
    train, valid = (whole, divided) if undivided == "training" else (divided, whole)
    model = nn.Sequential(nn.Flatten(), mlp(64, 10))
    learn = start(lambda: on_rows(train[:256], valid[256:], model, CrossEntropyLossFlat()))
    learn.fit(1)
    assert "split-shift" in codes(learn)


def test_windows_of_a_series_that_grows_fast_are_no_shift():
    series = 1.02 ** torch.arange(1016.0) * (1 + torch.randn(1016, generator=torch.Generator().manual_seed(0)) / 50)
    rows = list(zip(series.unfold(0, 16, 1)[:-1], series[16:], strict=True))
    assert list(start(lambda: on_rows(rows[:800], rows[800:], mlp(16, 1), MSELossFlat())).check_data()) == []


def test_a_loader_that_fetches_its_items_only_when_it_collates():
    class Lazy(TfmdDL):
        def create_item(self, n):
            return n or 0

        def create_batch(self, numbers):
            return self.dataset[numbers]

    x, y = digits(160)
    x[17, 3] = math.nan
    loaders = (Lazy(data.TensorDataset(x[part], y[part]), 16, num_workers=0) for part in (slice(64), slice(64, 160)))
    learn = start(lambda: Learner(DataLoaders(*loaders), mlp(64, 10), loss_func=CrossEntropyLossFlat()))
    learn.fit(1)
    for [finding] in found(learn, "nonfinite-input"), learn.check_data():
        assert finding.evidence["items"] == [17] and "transform" not in finding.evidence


@pytest.mark.parametrize("copy", ["cents", "code"])
def test_a_copy_of_the_target_under_another_name(copy):
    df = patient_table()
    if copy == "code":
        df = df.assign(code=np.where(df.progression > 0, "P", "N"), progression=np.where(df.progression > 0, "a", "b"))
    else:
        df = df.assign(cents=df.progression * 100 + 3)
    learn = start(lambda: on_table(df, cat=["code"] if copy == "code" else []))
    [finding] = learn.diagnose()
    scope = pasted(finding, cat_names=["code"], cont_names=["age", "cents"])
    assert finding.evidence["columns"] == [copy] and copy not in scope["cat_names"] + scope["cont_names"]


def weather(n=1100):
    "Three years and a few days of January."
    day, rng = np.arange(n), np.random.default_rng(0)
    season = np.sin(2 * np.pi * day / 365)
    columns = dict(day=day, day_of_year=day % 365 + 1, days_ago=n - day, season=season, price=1.01**day)
    columns |= dict(rain=rng.exponential(5, n) * (season > rng.normal(0, 0.3, n)), height=rng.normal(1.7, 0.1, n))
    return pd.DataFrame(columns | dict(progression=rng.normal(size=n))).astype(float)


@pytest.mark.parametrize("n_valid", [20, 100, 220])
def test_a_split_by_time_is_no_shift(n_valid):
    df = weather(1095 + 20)
    splits = list(range(len(df) - n_valid)), list(range(len(df) - n_valid, len(df)))
    assert list(start(lambda: on_table(df, splits=splits)).check_data()) == []


@pytest.mark.parametrize("factor", [100, 0.01])
def test_one_column_in_other_units(factor):
    df = weather(400)
    df.loc[320:, "height"] *= factor
    learn = start(lambda: on_table(df, cont=["season", "rain", "height"], splits=FIRST_320))
    learn.fit(1)
    assert [(f.code, f.evidence["columns"]) for f in learn.guard.findings] == [("split-shift", ["height"])]


@pytest.mark.parametrize("both", [True, False])
def test_images_that_are_normalised_in_training_alone(both):
    write_folder()
    normalise = [transforms.Normalize([0.45] * 3, [0.225] * 3)]
    learn = on_pytorch(image_folder("train", *normalise), image_folder("valid", *(normalise if both else [])))
    expected = [] if both else ["split-shift"]
    assert [f.code for f in learn.diagnose()] == [f.code for f in learn.check_data()] == expected
    learn.fit(1)
    assert [f.code for f in learn.guard.findings] == expected


def test_an_image_folder_that_is_not_shuffled():
    write_folder()
    learn = on_pytorch(image_folder("train"), image_folder("valid"), shuffle=False)
    assert [f.code for f in learn.diagnose()] == [f.code for f in learn.check_data()] == ["unshuffled"]
    learn.fit(2)
    assert [f.code for f in learn.guard.findings] == ["unshuffled"]


def test_a_count_that_rises_with_time_is_not_sorted_by_class():
    rows = [(torch.rand(4), torch.tensor(n // 40)) for n in range(200)]
    learn = start(lambda: on_rows(rows[:160], rows[160:], mlp(4, 1), MSELossFlat(), shuffle=False))
    learn.fit(1)
    assert "unshuffled" not in codes(learn)


def test_a_fit_on_good_data_reads_no_item_twice_but_for_one_validation_batch():
    reads = []

    class Counted(data.TensorDataset):
        def __getitem__(self, n):
            reads.append(n)
            return super().__getitem__(n)

    x, y = digits(160)
    on_pytorch(Counted(x[:128], y[:128]), Counted(x[128:], y[128:]), lambda: mlp(64, 10), shuffle=False).fit(1)
    assert 160 <= len(reads) <= 168


def test_a_sample_that_cannot_be_copied_does_not_end_the_fit(monkeypatch):
    def no_room(xb):
        raise RuntimeError("DefaultCPUAllocator: can't allocate memory")

    monkeypatch.setattr("fastai_guard._core.guard.moments.items.input_sample", no_room)
    learn = start(on_table, patient_table())
    learn.fit(1)
    [finding] = learn.guard.findings
    assert finding.severity == "warning" and "could not look for split-shift" in finding.message


def test_a_metric_that_crashes_on_a_bad_validation_row_does_not_hide_the_row():
    df = patient_table()
    df.loc[df.index[390], "bmi"] = math.inf
    learn = start(lambda: on_table(df, splits=FIRST_320, metrics=R2Score()))
    with pytest.raises(ValueError):
        learn.fit(1)
    assert learn.guard.report.bad_items["item"].tolist() == [df.index[390]]
