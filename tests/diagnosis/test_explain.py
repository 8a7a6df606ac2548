"`explain`, the line below a notebook's traceback, and the crashes of a guarded prediction."

import errno
import io
import os
import sys
import traceback
import warnings
from functools import partial
from pathlib import Path
from urllib.error import URLError

import pytest
import torch
from fastai.learner import Learner, load_learner
from fastai.text.all import AWD_LSTM, awd_lstm_lm_config, language_model_learner
from fastcore.basics import defaults
from kit import codes, differing, make, net, weights
from PIL import Image
from scorecard import course
from scorecard.slips import STEPS
from torch import nn

import fastai_guard
from fastai_guard import GuardCB, GuardError, explain

MISSED = {
    "two label columns that are not one-hot",
    "the blocks in the wrong order",
    "two rates from lr_find",
    "a batch size as text",
    "a splitter's list beyond the files",
    "aug_transforms added to Normalize",
    "a module of networks as the architecture",
    "a text model for vision_learner",
    "fit_one_cycle on the model",
    "a pickled learner for torch.load",
    "a column for a table's predict",
}
ALL_SLIPS = {name: slip for group in STEPS.values() for name, slip in group.items() if name not in MISSED}
# Whether fastai raises for these depends on its version, and on that of pandas
NOT_ALWAYS_ERRORS = "columns in reverse order", "a missing text", "aug_transforms is not called"


@pytest.fixture(autouse=True)
def own_process(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(defaults, "cpus", 0)  # no workers: one that has failed takes seconds to stop
    yield
    sys.modules.pop("my_labels", None)


def raised(action):
    with pytest.raises(Exception) as caught:  # noqa: B017
        action()
    return caught.value


@pytest.mark.parametrize("name", ALL_SLIPS)
def test_the_cause_is_named_and_the_fix_works(name):
    try:
        named, works, said = course.judged(ALL_SLIPS[name])
    except course.NoError:
        if name in NOT_ALWAYS_ERRORS:
            pytest.skip("These versions raise no error for it.")
        raise
    assert named and works, said


def test_a_convolution_gets_no_advice_on_channels_for_an_input_that_has_none():
    learn = course.vis.vision_learner(course.texts(), course.vis.resnet18, pretrained=False)
    (finding,) = explain(raised(learn.get_preds))
    assert finding.code == "shape-mismatch" and "in_channels" not in finding.fix


def test_a_network_named_in_quotes_without_timm(monkeypatch):
    monkeypatch.delattr("fastai.vision.learner.timm", raising=False)  # as when fastai could not import it
    course.write_files()
    (finding,) = explain(raised(lambda: course.vis.vision_learner(course.images(), "resnet18", pretrained=False)))
    assert "comes from timm" in finding.message and "pip install timm" in finding.fix


def test_a_fastcore_that_is_too_new_for_fastais_tokenizer(monkeypatch):
    if "ProcessPoolExecutor" not in course.text.parallel_tokenize.__code__.co_names:
        pytest.skip("This fastai does not use that name.")
    monkeypatch.delattr("fastai.text.core.ProcessPoolExecutor")
    (finding,) = explain(raised(lambda: course.text.tokenize_df(course.reviews, "review", n_workers=1)))
    assert "fastcore<=2.3.24" in finding.fix


def test_pretrained_weights_without_the_internet(monkeypatch):
    def offline(*args, **kwargs):
        raise URLError(OSError("Temporary failure in name resolution"))

    monkeypatch.setenv("TORCH_HOME", "empty")
    monkeypatch.setattr(torch.hub, "download_url_to_file", offline)
    course.write_files()
    (finding,) = explain(raised(lambda: course.vis.vision_learner(course.images(), course.vis.resnet18)))
    assert "download" in finding.message and "Kaggle" in finding.fix


def test_a_function_of_the_users_own_gets_no_advice_on_its_arguments():
    def load_learner(fname): ...

    globals_ = {"load_learner": load_learner}
    for code in "load_learner(path='.')", "load_learner()":
        assert [f.code for f in explain(raised(partial(eval, code, globals_)))] == ["unexplained"]


def test_the_scorecard_notices_a_wrong_cause_and_a_fix_that_fails():
    slip = ALL_SLIPS["a misspelt label column"]
    assert course.judged(slip._replace(cause="no file"))[:2] == (False, False)
    assert course.judged(slip._replace(edit=("'labels'", "'Label'")))[:2] == (True, False)


@pytest.mark.parametrize(
    "build, code",
    [
        (lambda: make(lambda: net(nn.Linear(5, 16)), guard=False), "shape-mismatch"),
        (lambda: make(guard=False, opt_func=torch.optim.Adam), "argument-mismatch"),
        (lambda: make(guard=False, loss_func=nn.CrossEntropyLoss), "argument-mismatch"),
    ],
)
def test_an_unguarded_fit_gets_the_guards_explanation(build, code):
    learn = build()
    error = raised(lambda: learn.fit(1))
    before, state, shown = weights(learn), torch.get_rng_state(), traceback.format_exception(error)
    (finding,) = explain(error)
    assert (finding.code, bool(finding.fix)) == (code, True)
    assert not differing(before, weights(learn)) and torch.equal(state, torch.get_rng_state())
    assert traceback.format_exception(error) == shown


def test_a_guards_error_gives_its_own_findings():
    error = raised(lambda: make(lambda: net(nn.Linear(5, 16))).fit(1))
    assert list(explain(error)) == error.findings


@pytest.mark.parametrize("guard", [False, True])
def test_a_bug_of_the_users_own_gets_no_guess(guard):
    learn = make(guard=guard)
    learn.model.register_forward_hook(lambda *_: {}["key"])
    for action in (lambda: learn.fit(1), learn.get_preds, lambda: 1 / 0, lambda: course.wine["Ash"]):
        error = raised(action)
        assert not isinstance(error, GuardError)
        assert [(f.code, f.fix, "exception" in f.evidence) for f in explain(error)] == [("unexplained", "", True)]


def test_an_unguarded_fit_gets_the_root_cause_of_a_bad_item():
    course.write_files()
    learn = Learner(course.images(lambda file: int(file.stem.split("_")[1]) + 0.5), course.simple_cnn(34))
    assert [finding.code for finding in explain(raised(lambda: learn.fit(1)))] == ["target-mismatch"]


def test_a_lookup_of_the_users_own_is_no_misspelt_column():
    files = course.write_files()
    table = course.pd.Series("a", [file.name for file in files[1:]])
    (finding,) = explain(raised(lambda: course.images(lambda file: table.loc[file.name], valid_pct=0)))
    assert finding.evidence["names"] == [str(files[0])]
    learn = course.vision().add_cb(GuardCB())
    learn.model.register_forward_hook(lambda *_: course.wine["Ash"])
    assert type(raised(lambda: learn.predict(files[0]))) is KeyError


def test_an_error_in_a_worker_is_explained():
    course.write_files()
    learn = course.vision()
    error = raised(lambda: learn.get_preds(dl=learn.dls.test_dl([Path("no.png")] * 9, num_workers=1)))
    assert "worker process" in str(error) and "There is no file no.png" in str(explain(error))


@pytest.mark.parametrize("outputs", [3, 34])
def test_a_guarded_datablock_without_get_y(outputs):
    dls = course.vis.DataBlock((course.vis.ImageBlock, course.vis.CategoryBlock)).dataloaders(
        course.write_files(), bs=8
    )
    learn = Learner(dls, course.simple_cnn(outputs), cbs=GuardCB())
    for findings in raised(lambda: learn.fit(1)).findings, learn.check_data():
        assert [(f.code, "get_y=" in f.fix) for f in findings] == [("target-mismatch", True)]


def test_recovery_does_not_hide_a_missing_get_y():
    blocks = course.vis.ImageBlock, course.vis.CategoryBlock
    dls = course.vis.DataBlock(blocks).dataloaders(course.write_files(), bs=8)
    assert "get_y=" in str(raised(lambda: Learner(dls, course.simple_cnn(34), cbs=GuardCB(recover=True)).fit(1)))


def test_a_guarded_prediction_raises_the_cause_once():
    course.write_files()
    learn, item = course.vision().add_cb(GuardCB()), Image.new("RGBA", (16, 16))
    error = raised(lambda: learn.predict(item))
    assert isinstance(error, RuntimeError) and learn.guard.findings == error.findings
    assert [(f.code, f.evidence["tried"]) for f in error.findings] == [("argument-mismatch", True)]
    assert eval(error.findings[0].fix)[0] in learn.dls.vocab


def test_an_ignored_code_leaves_the_crash_as_it_is():
    learn = course.tabular().add_cb(GuardCB(ignore="argument-mismatch"))
    assert type(raised(lambda: learn.predict(course.wine))) is AttributeError


def test_the_default_is_the_last_exception(monkeypatch):
    monkeypatch.setattr(sys, "last_value", raised(lambda: load_learner("missing.pkl")), raising=False)
    assert "missing.pkl" in str(explain())
    monkeypatch.delattr(sys, "last_value")
    for given in (None, "KeyError", KeyError("never raised")):
        with pytest.raises(ValueError, match="needs an exception"):
            explain(given)


def test_a_read_only_folder(monkeypatch):
    def refuse(path, *args, **kwargs):
        raise OSError(errno.EROFS, "Read-only file system", str(path))

    Path("input").mkdir()
    learn = make(guard=False, path="input")
    with monkeypatch.context() as patch:
        patch.setattr(Path, "mkdir", refuse)
        patch.setattr(os, "access", lambda *_: False)
        for action in (lambda: learn.save("model"), learn.lr_find):
            (finding,) = explain(raised(action))
            assert "input is read-only" in finding.message
    exec(finding.fix, {"learn": learn, "Path": Path})
    assert learn.save("model") == Path("models/model.pth")


def test_an_export_from_another_operating_system():
    here, other = type(Path()).__name__, "PosixPath" if os.name == "nt" else "WindowsPath"
    Path("export.pkl").write_bytes(f"cpathlib\n{other}\n(V.\ntR.".encode())
    (finding,) = explain(raised(lambda: load_learner("export.pkl")))
    assert "another operating system" in finding.message and here in finding.fix


def test_a_missing_module_is_found_in_a_file_object_too():
    course.write_files()
    course.export_with_module()
    (finding,) = explain(raised(lambda: load_learner(io.BytesIO(Path("export.pkl").read_bytes()))))
    assert finding.evidence["modules"] == ["my_labels"]


@pytest.mark.parametrize("protocol", [2, 5])
@pytest.mark.parametrize(
    "label, modules",
    [
        ("my_labels.label", ["my_labels"]),
        ("lambda file: my_labels.label(file)", ["my_labels"]),
        ("lambda file: os.path.basename(file.parent)", []),
    ],
)
def test_an_export_warns_of_the_modules_that_it_needs(label, modules, protocol):
    course.write_files()
    Path("my_labels.py").write_text("def label(file): return file.parent.name")
    sys.path.append(os.getcwd())
    notebook = {"__name__": "__main__", "os": os, "my_labels": __import__("my_labels")}
    learn = course.vision(label=eval(label, notebook)).add_cb(GuardCB())
    with warnings.catch_warnings(record=True):
        learn.export(pickle_protocol=protocol)
    assert [f.evidence["modules"] for f in learn.guard.findings] == ([modules] if modules else [])
    assert load_learner("export.pkl").dls.c == 3


@pytest.mark.parametrize("is_reordered", [False, True])
def test_an_encoder_whose_words_are_in_another_order(is_reordered):
    dls = course.words()
    language_model_learner(
        dls, AWD_LSTM, awd_lstm_lm_config | course.SMALL, pretrained=False, cbs=GuardCB()
    ).save_encoder("words")
    vocab = dls.vocab[:9] + dls.vocab[9:][:: -1 if is_reordered else 1]
    learn = course.classifier(course.texts(text_vocab=vocab)).add_cb(GuardCB()).load_encoder("words")
    assert list(codes(learn)) == ["load-mismatch"] * is_reordered
    assert all("text_vocab=" in finding.fix for finding in learn.guard.findings)


def test_a_notebook_shows_a_known_cause_below_the_traceback():
    kernels = pytest.importorskip("jupyter_client.manager")
    pytest.importorskip("ipykernel")
    package = str(Path(fastai_guard.__file__).parents[1])
    manager, client = kernels.start_new_kernel(startup_timeout=120, env=os.environ | {"PYTHONPATH": package})

    def outputs(code):
        shown = []
        client.execute_interactive(code, timeout=300, output_hook=shown.append, stop_on_error=False)
        parts = [each["content"] for each in shown if each["content"].get("name") != "stderr"]
        return [part.get("ename") or part["text"] for part in parts if "ename" in part or "text" in part]

    try:
        assert outputs("from fastai.learner import load_learner; from fastai_guard import explain") == []
        error, cause = outputs("load_learner('pets.pkl')")
        assert error == "FileNotFoundError" and cause.startswith("fastai_guard: [load-mismatch] There is no file pets")
        assert "pets.pkl" in outputs("print(explain())")[0]
        assert outputs("1 / 0") == ["ZeroDivisionError"] and outputs("1 +") == ["SyntaxError"]
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)
