"Predictions that stock fastai gets wrong in silence, in the notebook and on a server."

import random
import re
import warnings
from concurrent.futures import ThreadPoolExecutor
from pydoc_data.topics import topics

import numpy as np
import pandas as pd
import pytest
import torch
from datasets_kit import (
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
from fastai.collab import CollabDataLoaders, collab_learner
from fastai.data.core import Datasets
from fastai.data.load import DataLoader
from fastai.data.transforms import Categorize, Normalize, RandomSplitter, get_image_files
from fastai.learner import load_learner
from fastai.losses import CrossEntropyLossFlat
from fastai.tabular.all import Categorify, FillMissing, TabularPandas, tabular_learner
from fastai.text.all import (
    AWD_LSTM,
    BaseTokenizer,
    LMDataLoader,
    Numericalize,
    SortedDL,
    TextDataLoaders,
    Tokenizer,
    awd_lstm_clas_config,
    awd_lstm_lm_config,
    language_model_learner,
    pad_input_chunk,
    text_classifier_learner,
)
from fastai.vision.all import PILImage, TensorImage, imagenet_stats
from fastcore.basics import defaults
from sklearn.datasets import load_sample_images

from fastai_guard import GuardCB, GuardWarning

SHIFT, MISMATCH = ["input-shift"], ["preprocessing-mismatch"]


def said(call, *args, **kwargs):
    "The codes of the guard's warnings during a call."
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        call(*args, **kwargs)
    return [w.message.code for w in caught if w.category is GuardWarning]


def found(learn, dl):
    "The codes that `get_preds` and `check_data` both give for `dl`."
    codes = said(learn.get_preds, dl=dl)
    assert codes == [finding.code for finding in learn.check_data(dl)]
    return codes


@pytest.fixture(params=["in the notebook", "on a server"])
def placed(request):
    def place(build):
        learn = start(build)
        if request.param == "in the notebook":
            return learn
        learn.export()
        assert "usual_unknowns" not in vars(learn)
        return load_learner("export.pkl").add_cb(GuardCB())

    return place


def clinic():
    df, n = patient_table()[["bmi", "bp", "progression"]], np.arange(400)
    return df.assign(
        bp=df.bp * 300 + 95,
        weight=np.where(n % 10, 70 + df.bmi * 200, np.nan),
        year=2024.0,
        ward=np.where(df.bmi > 0, "north", "south"),
        doctor=n % 7 + 100,
        cabin=np.where(n % 10, None, "A"),
        name=[f"patient {i}" for i in n],
    )


def on_clinic(procs=(Categorify, FillMissing, Normalize), rows=None):
    rows = clinic()[:300] if rows is None else rows
    names = ["ward", "doctor", "cabin", "name"], ["bmi", "bp", "weight", "year"], "progression"
    table = TabularPandas(rows, list(procs), *names, splits=RandomSplitter(seed=0)(rows))
    return tabular_learner(table.dataloaders(bs=32), [8])


NEW = clinic()[300:].drop(columns="progression")
CHANGES = {
    "bp": [NEW.bp * 100, NEW.bp * 10, NEW.bp / 100],
    "bmi": [NEW.bmi * 100],
    "year": [2025.0],
    "weight": [np.nan],
    "ward": [NEW.ward.str.upper(), None],
    "doctor": [NEW.doctor.astype(str), NEW.doctor + 6],
}


def test_a_changed_column_is_named(placed):
    learn = placed(on_clinic)
    for name, changes in CHANGES.items():
        for values in changes:
            assert found(learn, learn.dls.test_dl(NEW.assign(**{name: values}))) == SHIFT
            assert learn.guard.findings[-1].evidence["columns"] == [name]


def test_a_category_dtype_with_codes_of_its_own(placed):
    learn, south = placed(on_clinic), NEW[NEW.ward == "south"]
    for sound in NEW, NEW[NEW.ward == "north"]:
        assert found(learn, learn.dls.test_dl(sound.astype({"ward": "category", "cabin": "category"}))) == []
    scope = {"learn": learn, "df": south.astype({"ward": "category"})}
    assert found(learn, learn.dls.test_dl(scope["df"])) == MISMATCH
    exec(learn.guard.findings[-1].fix, scope)
    assert found(learn, scope["dl"]) == []
    assert torch.equal(learn.get_preds(dl=scope["dl"])[0], learn.get_preds(dl=learn.dls.test_dl(south))[0])


def test_a_target_of_category_dtype_with_codes_of_its_own(placed):
    df = clinic()[["bp", "ward"]]
    learn = placed(lambda: tabular_learner(TabularPandas(df, cont_names="bp", y_names="ward").dataloaders(), [8]))
    assert found(learn, learn.dls.test_dl(df.astype({"ward": "category"}))) == []
    scope = {"learn": learn, "df": df[df.ward == "south"].astype({"ward": "category"})}
    assert said(learn.validate, dl=learn.dls.test_dl(scope["df"])) == MISMATCH
    exec(learn.guard.findings[-1].fix, scope)
    assert found(learn, scope["dl"]) == [] and learn.get_preds(dl=scope["dl"])[1].eq(1).all()


def test_a_category_dtype_with_more_codes_than_the_model_has(placed):
    learn, df = placed(on_clinic), NEW.assign(ward=pd.Categorical(NEW.ward, ["east", "north", "south"]))
    with pytest.raises(IndexError), pytest.warns(GuardWarning, match="category dtype"):
        learn.get_preds(dl=learn.dls.test_dl(df))
    assert learn.guard.findings[-1].code == "preprocessing-mismatch"


def test_subsets_and_drift_are_no_shift(placed):
    "Each name is new, and nine cabins in ten were missing in training too."
    learn = placed(on_clinic)
    subsets = NEW, NEW[NEW.ward == "north"], NEW.nlargest(3, "bp"), NEW.nsmallest(20, "bp"), NEW[NEW.cabin.isna()]
    for rows in *subsets, NEW.assign(bp=NEW.bp * 1.3), NEW.assign(doctor=NEW.doctor + 2):
        assert found(learn, learn.dls.test_dl(rows)) == []
    assert str(learn.check_data(learn.dls.test_dl(NEW))).startswith("No faults found")


def test_one_row(placed):
    learn = placed(on_clinic)
    for change in {}, dict(doctor=999), dict(ward=None), dict(doctor=101.0), dict(bp=0.0):
        assert said(learn.predict, NEW.assign(**change).iloc[1]) == []
    for change in dict(bp=9500), dict(bp=0.95), dict(doctor="101"), dict(ward="North "):
        assert said(learn.predict, row=NEW.assign(**change).iloc[1]) == SHIFT
        assert learn.guard.findings[-1].evidence["columns"] == list(change)


def test_a_few_rows_with_a_misspelt_category(placed):
    learn = placed(on_clinic)
    for n in 1, 3:
        assert found(learn, learn.dls.test_dl(NEW[:n].assign(ward="North"))) == SHIFT
        assert found(learn, learn.dls.test_dl(NEW[:n].assign(ward="east"))) == []


def test_one_row_far_out_in_a_long_tail_is_no_shift(placed):
    "As a city is among counties: it lies 160 standard deviations out."
    df = pd.DataFrame({"people": np.random.default_rng(0).lognormal(5, 1.6, 400), "y": 0.0})
    learn = placed(lambda: tabular_learner(TabularPandas(df, Normalize, None, "people", "y").dataloaders(), [8]))
    city = pd.Series({"people": df.people.mean() + 160 * df.people.std()})
    assert said(learn.predict, city) == []
    assert found(learn, learn.dls.test_dl(df * 1000)) == SHIFT


def test_a_prediction_that_is_nan_is_named(placed):
    learn = placed(on_clinic)
    rows = NEW.assign(bp=NEW.bp.where(NEW.index != NEW.index[7], np.inf))
    for call in learn.get_preds, learn.validate:
        assert said(call, dl=learn.dls.test_dl(rows.assign(progression=0.0))) == ["nonfinite-input"]
        assert learn.guard.findings[-1].evidence["names"] == [NEW.index[7]]
    assert said(learn.predict, rows.iloc[7]) == ["nonfinite-input"]


def test_a_loader_of_its_own(placed):
    learn = placed(on_clinic)
    assert found(learn, on_clinic(rows=clinic()[300:]).dls.valid) == MISMATCH
    assert found(learn, on_clinic([Categorify, FillMissing]).dls.valid) == MISMATCH
    assert found(learn, on_clinic().dls.valid) == []


def test_validating_without_labels(placed):
    learn = placed(on_clinic)
    assert said(learn.validate, 1, learn.dls.test_dl(NEW)) == ["no-labels"]
    assert said(learn.validate, dl=learn.dls.test_dl(clinic()[300:])) == []
    assert said(learn.validate, dl=learn.dls.test_dl(clinic()[300:].assign(bp=NEW.bp * 100))) == SHIFT


def test_a_file_that_was_exported_without_the_guard():
    start(lambda: on_clinic(rows=clinic()[:300].assign(cabin="A", name="B")), guard=False).export()
    learn, rows = load_learner("export.pkl").add_cb(GuardCB()), NEW.assign(name="B")
    assert found(learn, learn.dls.test_dl(rows)) == []
    assert found(learn, learn.dls.test_dl(rows.assign(ward="NORTH", bp=rows.bp * 100))) == SHIFT * 2


def test_a_report_says_what_it_could_not_compare():
    learn = start(lambda: on_clinic([Categorify, FillMissing]))
    rows = NEW.assign(bp=NEW.bp * 100)
    assert found(learn, learn.dls.test_dl(rows)) == SHIFT and learn.guard.findings[-1].evidence["columns"] == ["bp"]
    assert "No faults" not in str(learn.check_data(learn.dls.test_dl(rows[:0])))
    learn.export()
    learn = load_learner("export.pkl").add_cb(GuardCB())
    report = learn.check_data(learn.dls.test_dl(rows))
    assert not report and "Not checked: whether the test items" in str(report)
    assert "No faults" not in f"{report} {report._repr_html_()} {learn.guard.report}"


@pytest.mark.parametrize("kind", [int, str])
def test_a_validation_set_whose_categories_are_all_unseen(kind):
    df = patient_table().assign(store=(np.arange(400) // 20).astype(kind))
    learn = start(lambda: on_table(df, cat=["store"], splits=(list(range(320)), list(range(320, 400)))))
    assert said(learn.fit, 1) == said(learn.validate) == said(learn.get_preds) == SHIFT
    assert [f.code for f in learn.check_data()] == [f.code for f in learn.diagnose()] == SHIFT
    learn = start(lambda: on_table(df, cat=["store"]))
    assert said(learn.fit, 1) == said(learn.validate) == []


def test_ids_that_arrive_as_text(placed):
    ratings = pd.DataFrame([(user, film, 3.0) for user in range(20) for film in range(10)])
    ratings.columns = ["user", "film", "stars"]
    learn = placed(lambda: collab_learner(CollabDataLoaders.from_df(ratings, bs=16, seed=0)))
    assert found(learn, learn.dls.test_dl(ratings)) == []
    assert found(learn, learn.dls.test_dl(ratings[:5].astype({"film": str}))) == SHIFT


def on_images():
    write_folder(100)
    return on_folder(batch_tfms=Normalize.from_stats(*imagenet_stats))


def test_images_on_another_scale(placed):
    learn, pixels = placed(on_images), torch.tensor(drawn(0)).float().expand(8, 3, 16, 16)
    for images in pixels, pixels / 255:
        assert found(learn, DataLoader([(image,) for image in images], bs=4)) == SHIFT
    twice = [(TensorImage(image / 255),) for image in pixels]
    assert found(learn, learn.dls.valid.new(twice)) == SHIFT
    assert said(learn.predict, (drawn(0) / 200).astype("uint8")) == SHIFT
    assert found(learn, on_folder().dls.valid) == MISMATCH
    assert said(learn.tta, dl=on_folder().dls.valid, n=2) == MISMATCH


def test_dark_bright_and_blank_photos_are_no_shift(placed):
    learn = placed(on_images)
    crops = [photo[y : y + 16, 300:316] for photo in load_sample_images().images for y in range(0, 400, 80)]
    for crop in *crops, crops[0] // 40, crops[0] * 0, crops[0] * 0 + 255:
        assert said(learn.predict, PILImage.create(crop)) == []
    assert said(learn.tta, dl=learn.dls.test_dl(get_image_files("digits")), n=2) == []


def test_masks_as_inputs_are_no_shift(placed):
    files = [write(f"digits/{split}/{n % 2}/{n}.png", drawn(n) > 99) for split in ("train", "valid") for n in range(9)]
    learn = placed(on_folder)
    assert said(learn.predict, files[0]) == said(learn.predict, str(files[0])) == []


def test_a_grey_picture_has_not_missed_normalize(placed):
    "Once normalised, its values happen to lie between 0 and 1."
    grey = np.random.default_rng(0).integers(135, 160, (16, 16, 3), "uint8")
    assert said(placed(on_images).predict, PILImage.create(grey)) == []


def test_plain_tensors_are_compared_with_the_training_items():
    x, y = digits()
    rows = list(zip(x, y, strict=True))
    learn = start(lambda: on_rows(rows[:400], rows[400:500], mlp(64, 10), CrossEntropyLossFlat()))
    for new, codes in (x[500:], []), (x[y == 1], []), (x[500:501], []), (x[500:] * 255, SHIFT), (x[500:] / 255, SHIFT):
        assert found(learn, DataLoader([(row,) for row in new], bs=32)) == codes


SENTENCES = [s for s in re.findall(r"[A-Z][a-z ,]{30,120}\.", " ".join(" ".join(topics.values()).split()))]
SMALL_LSTM = awd_lstm_clas_config | dict(emb_sz=8, n_hid=8, n_layers=1)


def tokens(text):
    return ["xxbos", *re.findall(r"\w+|[.,]", text.lower())]


def is_long(text):
    return len(text) > 70


def on_text():
    texts = SENTENCES[:300]
    tfms = [[tokens, Numericalize()], [is_long, Categorize()]]
    dsets = Datasets(texts, tfms, splits=RandomSplitter(seed=0)(texts), dl_type=SortedDL)
    dls = dsets.dataloaders(bs=16, before_batch=pad_input_chunk, num_workers=0)
    return text_classifier_learner(dls, AWD_LSTM, config=SMALL_LSTM, pretrained=False)


def test_text_that_is_mostly_unknown_words(placed):
    learn, german = placed(on_text), "Der Film war sehr gut, und die Musik hat mir auch gefallen."
    assert said(learn.predict, german) == found(learn, learn.dls.test_dl([german] * 3)) == SHIFT
    assert found(learn, learn.dls.test_dl(SENTENCES[300:400])) == []
    assert not any(said(learn.predict, text) for text in ["Wonderful film", *SENTENCES[300:320]])


def test_a_small_vocabulary_knows_few_words_of_any_text(placed, monkeypatch):
    monkeypatch.setattr(defaults, "cpus", 0)
    df = pd.DataFrame({"text": SENTENCES[:20], "is_long": map(is_long, SENTENCES[:20])})
    dls = TextDataLoaders.from_df(df, tok_tfm=BaseTokenizer(), bs=4)
    learn = placed(lambda: text_classifier_learner(dls, AWD_LSTM, config=SMALL_LSTM, pretrained=False))
    assert not any(said(learn.predict, text) for text in SENTENCES[300:400:3])
    assert said(learn.predict, "Der Film war sehr gut und die Musik hat mir auch gefallen " * 3) == SHIFT


def test_a_language_model_shows_the_words_that_it_does_not_know():
    "So its prompt needs no warning."
    dls = Datasets(SENTENCES[:50], [[Tokenizer(BaseTokenizer()), Numericalize()]], dl_type=LMDataLoader).dataloaders(4)
    config = awd_lstm_lm_config | dict(emb_sz=8, n_hid=8, n_layers=1)
    learn = start(lambda: language_model_learner(dls, AWD_LSTM, config, pretrained=False))
    assert learn.predict("der film war sehr gut", no_bar=True).startswith("xxunk " * 5)


def generators():
    return (
        random.getstate(),
        np.random.get_state()[1].tolist(),
        np.random.get_state()[2],
        torch.get_rng_state().tolist(),
    )


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", ["table", "images", "text"])
def test_results_and_random_numbers_are_those_of_stock_fastai(kind):
    build, items = {
        "table": (on_clinic, NEW.assign(bp=NEW.bp * 100, ward="?")),
        "images": (on_images, [(drawn(n) / 200).astype("uint8") for n in range(4)]),
        "text": (on_text, ["Der Film war sehr gut und hat mir gefallen"] * 2),
    }[kind]
    results = []
    for guard in False, True:
        learn = start(build, guard=guard)
        dl, first = learn.dls.test_dl(items), getattr(items, "iloc", items)[0]
        outputs = [learn.get_preds(dl=dl)[0], learn.predict(first)[2], learn.get_preds(0)[0]]
        outputs += [learn.tta(dl=dl, n=2)[0]] if kind == "images" else []
        results.append(([each.tolist() for each in outputs], list(learn.validate()), generators()))
    assert results[0] == results[1] and {f.code for f in learn.guard.findings} == {"input-shift"}


def test_ignored_codes_say_nothing():
    learn = start(on_clinic, guard=False).add_cb(GuardCB(ignore=["input-shift", "no-labels"]))
    dl = learn.dls.test_dl(NEW.assign(bp=NEW.bp * 100))
    assert said(learn.validate, dl=dl) == [] and "No faults" not in str(learn.check_data(dl))


@pytest.mark.filterwarnings("ignore")
def test_threads_that_share_a_learner():
    learn = start(on_clinic)
    loaders = [learn.dls.test_dl(NEW.assign(bp=NEW.bp * factor)) for factor in (1, 100) * 4]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda dl: learn.get_preds(dl=dl), loaders))
    assert [finding.code for finding in learn.guard.findings] == SHIFT * 4
