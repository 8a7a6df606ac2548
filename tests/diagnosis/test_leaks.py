"What only `check_data` finds: edited copies of pictures, one input under two labels, a column that tells the target."

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from datasets_kit import convnet, digits, drawn, mlp, on_folder, on_rows, on_table, patient_table, start, write
from fastai.data.core import DataLoaders
from fastai.learner import Learner
from fastai.losses import BCEWithLogitsLossFlat, CrossEntropyLossFlat, MSELossFlat
from fastai.tabular.all import Categorify, FillMissing, Normalize, TabularDataLoaders, tabular_learner
from fastai.vision.all import ImageDataLoaders, Resize
from PIL import Image, ImageDraw
from sklearn.datasets import load_breast_cancer, load_iris, load_sample_images, load_wine
from torch.utils.data import DataLoader
from torchvision import transforms
from torchvision.datasets import ImageFolder

from fastai_guard import GuardCB


def write_photos():
    "Tiles of two photographs, of which some are only sky or blur."
    for label, photo in enumerate(load_sample_images().images):
        for n, (row, column) in enumerate(np.ndindex(6, 10)):
            tile = photo[64 * row : 64 * row + 64, 64 * column : 64 * column + 64]
            write(f"digits/{'valid' if n % 5 == 0 else 'train'}/{label}/{n}.png", tile)


def resized(**options):
    dls = ImageDataLoaders.from_folder("digits", item_tfms=Resize(16), bs=8, num_workers=0)
    return Learner(dls, convnet(dls.c), **options)


def as_tensors():
    steps = transforms.Compose([transforms.Resize((48, 48)), transforms.ToTensor(), transforms.Normalize(0.5, 0.2)])
    loaders = (DataLoader(ImageFolder(f"digits/{split}", steps), 8, shuffle=True) for split in ("train", "valid"))
    return Learner(DataLoaders(*loaders), convnet(2), loss_func=CrossEntropyLossFlat())


def named(learn):
    return {(row.code, Path(row.item).name) for row in learn.check_data().bad_items.itertuples()}


@pytest.mark.parametrize("build", [resized, as_tensors])
def test_several_edited_copies_of_a_picture_are_all_a_leak(build):
    write_photos()
    edits = {"a.jpg": (64, 40), "b.jpg": (40, 80), "c.png": (128, 0), "d.webp": (64, 80), "e.jpg": (100, 60)}
    for name, (side, quality) in edits.items():
        Image.open("digits/train/0/22.png").resize((side, side)).save(f"digits/valid/0/{name}", quality=quality)
    assert named(start(build)) == {("split-leak", name) for name in edits}


def test_pictures_that_only_look_alike_are_no_copies():
    write_photos()
    rng = np.random.default_rng(0)
    for n, folder in enumerate(["train/0", "train/1", "valid/0", "valid/1"]):
        sky = np.linspace(0, 40, 64)[:, None, None] + [110, 160, 210]
        write(f"digits/{folder}/sky.png", sky + rng.normal(0, 1, (64, 64, 3)))
        write(f"digits/{folder}/blue.png", np.zeros((64, 64, 3)) + [110, 160, 210])
        write(f"digits/{folder}/dark.png", np.eye(64) * 2)
        disc = Image.new("RGB", (64, 64), "white")
        ImageDraw.Draw(disc).ellipse((9, 9, 30, 30), [(255, 0, 0), (0, 130, 0), (200, 0, 150), (0, 80, 255)][n])
        disc.save(f"digits/{folder}/disc.png")  # all four are equally bright
    assert named(start(resized)) == set()


def test_handwritten_digits_are_no_copies():
    for n in range(400):
        write(f"digits/{'valid' if n % 2 else 'train'}/{n // 2 % 2}/{n}.png", drawn(n))
    assert named(start(on_folder)) == set()


def test_a_recompressed_picture_under_two_labels_and_its_fix():
    write_photos()
    Image.open("digits/train/0/22.png").save("digits/train/1/other.jpg", quality=60)
    shutil.copy("digits/train/0/32.png", "digits/train/0/same_label.png")
    learn = start(on_folder)
    assert named(learn) == {("label-suspect", "22.png"), ("label-suspect", "other.jpg")}
    [finding] = learn.check_data()
    exec(finding.fix.rpartition(": ")[2], scope := {"files": sorted(Path("digits").glob("*/*/*"))})
    assert len(scope["files"]) == 120 and not start(on_folder, scope["files"]).check_data()
    assert not resized(cbs=GuardCB(ignore="label-suspect")).check_data()


def test_a_validation_picture_that_training_has_under_another_label():
    write_photos()
    shutil.copy("digits/train/0/22.png", "digits/valid/1/copy.png")
    assert named(start(on_folder)) == {("label-suspect", "copy.png"), ("split-leak", "copy.png")}


@pytest.mark.parametrize("kind", ["class", "several labels", "quantity"])
def test_one_tensor_under_two_targets(kind):
    x, y = digits(200)
    x = x + torch.rand(x.shape, generator=torch.Generator().manual_seed(0)) / 9
    x[57] = x[3]
    several = torch.stack([y > 1, y % 2 == 0, y == 3], 1).float()
    targets, loss = {
        "class": (y, CrossEntropyLossFlat()),
        "several labels": (several, BCEWithLogitsLossFlat()),
        "quantity": (y + 0.5, MSELossFlat()),
    }[kind]
    rows = list(zip(x, targets, strict=True))
    table = on_rows(rows[:160], rows[160:], mlp(64, 10), loss).check_data().bad_items
    assert table.query("code == 'label-suspect'")["item"].tolist() == ([] if kind == "quantity" else [3, 57])


def classes_of(load, shuffled=True):
    df = load(as_frame=True).frame.astype({"target": str})
    return df.sample(frac=1, random_state=0).reset_index(drop=True) if shuffled else df


def test_a_row_that_was_entered_again_with_another_label():
    df = classes_of(load_wine)
    df.loc[30] = [*df.iloc[12, :-1], str((int(df.target[12]) + 1) % 3)]
    [finding] = on_table(df, "target", splits=(list(range(140)), list(range(140, 178)))).check_data()
    assert (finding.code, finding.evidence["names"]) == ("label-suspect", [12, 30])


def test_patients_who_are_seen_several_times_may_change_their_label():
    rng = np.random.default_rng(0)
    df = patient_table().iloc[np.arange(400) // 4].assign(progression=rng.choice(["ill", "well"], 400))
    assert not on_table(df.reset_index(drop=True), splits=(list(range(320)), list(range(320, 400)))).check_data()


def giveaways(df, target="target", **options):
    report = on_table(df, target, **options).check_data()
    return [name for finding in report if finding.code == "target-leak" for name in finding.evidence["columns"]]


TELLING = {
    "a cost that only one class has": lambda df, y, noise: (y == 1) * (1 + noise),
    "the middle of a range": lambda df, y, noise: np.where(y == 1, noise, np.sign(noise - 0.5) * 3 + noise),
    "finer categories": lambda df, y, noise: y + 2 * (noise * 12).astype(int),
    "one exception": lambda df, y, noise: (y != (df.index == 5)) + noise / 2,
}


@pytest.mark.parametrize("column", TELLING)
def test_a_column_that_tells_the_class(column):
    df = classes_of(load_breast_cancer)
    df["extra"] = TELLING[column](df, df.target.astype(int), np.random.default_rng(0).random(len(df)))
    assert giveaways(df) == ["extra"]


@pytest.mark.parametrize("column", [np.exp, pd.Series.rank, lambda y: y + np.sin(np.arange(400)) / 200])
def test_a_column_that_tells_the_quantity_and_its_fix(column):
    df = patient_table().reset_index(drop=True)
    df["extra"] = column(df.progression)
    learn = start(on_table, df)
    [finding] = learn.check_data()
    exec(finding.fix.rpartition(": ")[2], scope := {"cont_names": list(df.columns.drop("progression"))})
    assert finding.evidence["columns"] == ["extra"] and not on_table(df, cont=scope["cont_names"]).check_data()
    assert not learn.diagnose()  # it is no copy


def test_a_row_number_tells_the_target_only_in_a_sorted_table():
    assert giveaways(classes_of(load_iris, shuffled=False).reset_index()) == ["index"]
    assert giveaways(classes_of(load_iris).reset_index()) == []
    by_score = patient_table().sort_values("progression", ignore_index=True)
    assert giveaways(by_score.reset_index(), "progression") == ["index"]


def test_a_column_that_tells_a_rare_class():
    rng = np.random.default_rng(0)
    fraud = rng.random(30_000) < 0.002
    df = pd.DataFrame({"amount": rng.exponential(size=30_000), "refund": fraud * rng.uniform(1, 9, 30_000)})
    df["seldom"] = (fraud | (rng.random(30_000) < 0.002)) * rng.random(30_000)
    assert giveaways(df.assign(target=fraud.astype(str))) == ["refund"]


@pytest.mark.parametrize("load", [load_iris, load_wine, load_breast_cancer])
def test_a_strong_predictor_is_no_leak_however_the_rows_are_split_or_repeated(load):
    df = classes_of(load, shuffled=False)
    for seed in range(4):
        order = np.random.default_rng(seed).permutation(len(df)).tolist()
        assert giveaways(df, splits=(order[len(df) // 5 :], order[: len(df) // 5])) == []
    assert giveaways(pd.concat([df] * 3, ignore_index=True)) == []


def test_yesterdays_price_and_a_patients_height_are_no_leak():
    rng = np.random.default_rng(0)
    price = rng.normal(0.1, 1, 5001).cumsum()
    assert giveaways(pd.DataFrame({"day": range(5000), "yesterday": price[:-1], "target": price[1:]})) == []
    visits = pd.DataFrame({"height": rng.normal(size=50), "target": rng.choice(["ill", "well"], 50)})
    visits = visits.iloc[np.arange(500) // 10].assign(pulse=rng.normal(size=500)).reset_index(drop=True)
    assert giveaways(visits, splits=(list(range(400)), list(range(400, 500)))) == []


@pytest.mark.parametrize("telling", ["its gaps", "its values"])
def test_the_fix_for_a_column_with_gaps_also_drops_what_fill_missing_made_of_it(telling):
    df = classes_of(load_breast_cancer).iloc[:, -3:]
    is_ill, numbers = df.target == "0", df.index % 3 + 1.0
    df["ward"] = np.where(is_ill, numbers, np.nan) if telling == "its gaps" else (is_ill * 9 + numbers).drop(5)
    names = {"cat_names": [], "cont_names": list(df.columns.drop("target"))}

    def checked():
        options = dict(procs=[Categorify, FillMissing, Normalize], y_names="target", valid_idx=range(450, 569))
        lists = {kind: names[kind] for kind in ("cat_names", "cont_names")}
        return tabular_learner(TabularDataLoaders.from_df(df, **lists, **options)).check_data()

    [finding] = checked()
    exec(finding.fix.rpartition(": ")[2], names)
    assert not checked()
