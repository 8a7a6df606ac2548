"Faults in the data are named as the user knows them: by file, by index label, by column."

import math
import re
import shutil
from pathlib import Path

import pytest
import torch
from checks.test_look_alikes import LOOK_ALIKES
from datasets_kit import (
    Fault,
    digits,
    drawn,
    fitted,
    mlp,
    on_folder,
    on_rows,
    on_table,
    paths,
    patient_table,
    standardised,
    start,
    stops_for,
    tumours,
    warns_of,
    write,
    write_folder,
)
from fastai.data.transforms import RandomSplitter
from fastai.losses import BCEWithLogitsLossFlat, CrossEntropyLossFlat
from fastai.vision.augment import aug_transforms
from fastcore.basics import noop
from kit import differing, weights

TRUNCATED, LARGER, UNSEEN = "digits/train/one/011.png", "digits/train/two/022.png", "digits/valid/seven/007.png"
ORIGINAL, COPY = "digits/train/zero/030.png", "digits/valid/zero/copy.png"
DAMAGE = {
    TRUNCATED: lambda: Path(TRUNCATED).write_bytes(Path(TRUNCATED).read_bytes()[:80]),
    LARGER: lambda: write(LARGER, drawn(22, zoom=3)),
    UNSEEN: lambda: write(UNSEEN, drawn(7)),
    COPY: lambda: shutil.copy(ORIGINAL, COPY),
}


def folder_with(*damaged, **kwargs):
    shutil.rmtree("digits", ignore_errors=True)
    write_folder()
    for file in damaged:
        DAMAGE[file]()
    return on_folder(**kwargs)


BAD_ITEMS = {
    "truncated": (TRUNCATED, "training", "", 0),
    "truncated, in a worker": (TRUNCATED, "training", "", 2),
    "another size": (LARGER, "training", "Resize", 0),
    "label only in validation": (UNSEEN, "validation", "", 0),
}


@pytest.mark.parametrize("case", BAD_ITEMS)
def test_the_file_that_stops_the_loader_is_named(case):
    file, split, fix, num_workers = BAD_ITEMS[case]

    def build(sound):
        return folder_with(*[] if sound else [file], num_workers=num_workers)

    evidence = stops_for(Fault(build, "bad-item", Path(file).name, fix, epochs=2)).evidence
    assert paths(evidence["names"]) == paths([file]) and evidence["split"] == split


def with_nan(column, split):
    "A table with a NaN in two rows of `split`, those rows' labels, and what a fit finds."
    df = patient_table()
    positions = RandomSplitter(seed=0)(df)[split == "validation"]
    bad = list(df.index[[positions[5], positions[20]]])
    df.loc[bad, column] = math.nan
    learn = start(on_table, df)
    learn.fit(1)
    return df, bad, [f for f in learn.guard.findings if f.code == "nonfinite-input"]


@pytest.mark.parametrize("split", ["training", "validation"])
def test_rows_with_a_nan_are_named_by_their_index_labels(split):
    df, bad, findings = with_nan("bmi", split)
    names = [name for f in findings for name in f.evidence["names"]]
    assert set(names) == set(bad) and df.drop(names).equals(df.dropna())
    assert {f.evidence["split"] for f in findings} == {split}
    assert all(re.search(rf"\b{name}\b", f.message) for f in findings for name in f.evidence["names"])


def test_a_missing_target_is_dropped_and_not_made_up():
    _, bad, findings = with_nan("progression", "training")
    assert findings and not any(re.search("FillMissing|nan_to_num|fillna", f.fix) for f in findings)
    assert all(re.search("drop|remove|notna", f.fix, re.I) for f in findings)
    assert {name for f in findings for name in f.evidence["names"]} == set(bad)


def files_in_both_splits(sound):
    files = write_folder(100, classes=10)
    return on_folder(files, lambda _: (list(range(80 if sound else 96)), list(range(80, 100))))


def rows_in_both_splits(sound):
    splits = list(range(320 if sound else 384)), list(range(320, 400))
    return on_table(patient_table(), splits=splits, layers=[200, 100])


def target_among_the_inputs(sound):
    df = patient_table()
    return on_table(df, cont=df.columns[:-1] if sound else df.columns)


def only_training_is_normalised(sound):
    x, y = tumours(noop)
    scaled = list(zip(standardised(x), y, strict=True))
    valid = scaled if sound else list(zip(x, y, strict=True))
    return on_rows(scaled[:448], valid[448:], mlp(30, 1), BCEWithLogitsLossFlat())


def sorted_by_class(sound):
    rows = list(zip(*digits(), strict=True))
    train = sorted(rows[:512], key=lambda row: row[1])
    return on_rows(train, rows[512:], mlp(64, 10), CrossEntropyLossFlat(), shuffle=sound)


SILENT = [
    Fault(files_in_both_splits, "split-leak", r"0[89]\d\.png", epochs=5),
    Fault(rows_in_both_splits, "split-leak", epochs=8),
    Fault(target_among_the_inputs, "target-leak", "progression", "cont_names|progression"),
    Fault(only_training_is_normalised, "split-shift", "valid"),
    Fault(sorted_by_class, "unshuffled", fix="shuffle"),
]


@pytest.mark.parametrize("fault", SILENT, ids=lambda fault: fault.build.__name__)
def test_a_silent_fault_is_a_warning(fault):
    warns_of(fault)


def test_only_the_rows_in_both_splits_are_named():
    fault = Fault(rows_in_both_splits, "split-leak", epochs=1)
    names = fault.among(fitted(fault).guard.findings).evidence["names"]
    assert len(names) > 0 and set(names) <= set(patient_table().index[320:384])


@pytest.mark.parametrize("fault", SILENT[:3], ids=lambda fault: fault.build.__name__)
def test_diagnose_finds_a_leak_without_a_fit(fault):
    fault.among(list(start(fault.build, False, guard=False).diagnose()))


def test_check_data_lists_every_bad_file_in_one_pass():
    learn = start(folder_with, *DAMAGE, guard=False)
    report = learn.check_data()
    table = report.bad_items
    assert {finding.code for finding in report} == {"bad-item", "split-leak"}
    assert list(table.columns) == ["split", "position", "item", "code", "problem"]
    assert sorted(Path(item).name for item in table.item[table.code == "bad-item"]) == ["007.png", "011.png", "022.png"]
    assert paths([COPY]) <= paths(table.item[table.code == "split-leak"]) <= paths([COPY, ORIGINAL])
    for row in table.itertuples():
        loader = dict(training=learn.dls.train, validation=learn.dls.valid)[row.split]
        assert paths([loader.items[row.position]]) == paths([row.item]) and row.problem
    report.show_items()


@pytest.mark.parametrize("damaged", [[], [TRUNCATED, LARGER]], ids=["clean", "bad files"])
def test_check_data_leaves_no_trace(damaged):
    results = []
    for check in (False, True):
        learn = start(lambda: folder_with(*damaged, batch_tfms=aug_transforms()), guard=False)
        if check:
            learn.check_data()
        write_folder()  # mends the files
        learn.fit(2)
        results.append((weights(learn), torch.get_rng_state()))
    assert not differing(results[0][0], results[1][0]) and torch.equal(results[0][1], results[1][1])


CLEAN = {"folder": folder_with, "table": lambda: on_table(patient_table())} | {
    name: LOOK_ALIKES[name][0] for name in ("chance duplicates", "one set for both", "void label", "2% positives")
}


@pytest.mark.parametrize("data", CLEAN)
def test_check_data_finds_nothing_in_clean_data(data):
    report = start(CLEAN[data], guard=False).check_data()
    assert [str(finding) for finding in report] == [] and report.bad_items.empty


def with_a_bad_test_row(guard):
    df = patient_table()
    learn = start(on_table, df, guard=guard)
    learn.fit(1)
    test = df.iloc[:50].drop(columns="progression")
    test.loc[test.index[9], "bmi"] = math.inf
    return learn, learn.dls.test_dl(test), test.index[9]


def test_a_prediction_that_is_not_finite_names_its_row():
    learn, loader, label = with_a_bad_test_row(guard=True)
    assert learn.get_preds(dl=loader)[0].isfinite().sum() == 49
    assert [(f.code, f.severity, f.evidence["names"]) for f in learn.guard.findings] == [
        ("nonfinite-input", "warning", [label])
    ]


def test_check_data_takes_a_test_loader():
    learn, loader, label = with_a_bad_test_row(guard=False)
    assert learn.check_data(loader).bad_items[["split", "position", "item"]].values.tolist() == [["test", 9, label]]
