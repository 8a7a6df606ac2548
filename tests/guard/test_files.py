"`save`, `load` and `export` on a guarded learner."

import io
import os
import threading
from pathlib import Path

import apps
import fastai
import pytest
import torch
from apps import APPS, build
from fastai.callback.progress import CSVLogger
from fastai.data.block import CategoryBlock
from fastai.data.transforms import Normalize
from fastai.learner import Learner, load_learner, load_model
from fastai.tabular.core import Categorify
from fastai.text.learner import TextLearner
from fastai.torch_core import set_seed
from fastai.vision.core import imagenet_stats
from kit import codes, differing, fails_with, make, net, weights
from torch import nn

from fastai_guard import GuardCB


def run_fix(learn, **names):
    exec(learn.guard.findings[-1].fix, {"learn": learn, "torch": torch, **names})


def with_head(n):
    return lambda: net()[:-1].append(nn.Linear(16, n))


@pytest.mark.parametrize("device", ["cpu", "sim"])
def test_a_saved_model_with_another_head_changes_nothing_and_the_fix_loads_the_body(device):
    saved = make(with_head(37), seed=1)
    saved.save("pets")
    learn = make(lambda: net().to(device))
    before = weights(learn)
    with fails_with("load-mismatch", "(37, 16)", "(10, 16)"):
        learn.load("pets")
    assert not differing(before, weights(learn)) and learn.opt is None
    run_fix(learn)
    assert sorted(differing(weights(saved), weights(learn))) == ["4.bias", "4.weight"]
    learn.fit(1)


def test_names_with_a_wrappers_prefix():
    saved, learn = make(seed=1), make()
    Path("models").mkdir()
    torch.save(nn.DataParallel(saved.model).state_dict(), "models/wrapped.pth")
    with fails_with("load-mismatch", "module.0.weight"):
        learn.load("wrapped")
    run_fix(learn)
    assert not differing(weights(saved), weights(learn))


def test_another_model_gets_no_code_that_would_load_nothing():
    make(lambda: nn.Sequential(nn.Linear(64, 10))).save("other")
    with fails_with("load-mismatch", "Build the model as it was"):
        make().load("other")


def test_a_load_that_is_not_strict_and_an_ignored_code_are_fastais():
    make(lambda: net()[:-1], seed=1).save("body")
    assert not codes(make().load("body", strict=False, with_opt=False))
    with pytest.raises(RuntimeError, match="^Error.s. in loading"):
        make(guard=dict(ignore="load-mismatch")).load("body")


@pytest.mark.parametrize("method", ["load", "load_encoder"])
def test_a_text_learner_is_left_as_it_was(method, monkeypatch):
    learn = build("language_model", guard=True)
    before = weights(learn)
    monkeypatch.setattr(apps, "words", lambda n: ["a", "b"] * 9)
    other = build("language_model")
    other.fit(1)
    other.save("load", with_opt=False), other.save_encoder("load_encoder")
    with fails_with("load-mismatch", "encoder.weight"):
        getattr(learn, method)(method)
    assert not differing(before, weights(learn))


@pytest.mark.parametrize("app", [app for app in APPS if app != "gan"])
def test_a_guarded_file_loads_in_stock_fastai_and_without_a_finding(app):
    learn = build(app, guard=True)
    if not (isinstance(learn, TextLearner) and fastai.__version__ == "2.8.1"):  # whose `load` refuses any optimizer
        learn.create_opt()
    file = learn.save("stage1")
    assert file == Path("models/stage1.pth") and os.listdir("models") == ["stage1.pth"]
    load_model(file, learn.model, learn.opt)
    set_seed(1)
    assert not codes(APPS[app]().add_cb(GuardCB()).load("stage1"))


def classifier(labels=CategoryBlock, **options):
    return Learner(apps.images(labels, apps.digit, **options), apps.body(), cbs=GuardCB())


@pytest.mark.parametrize("with_opt", [False, True])
def test_another_order_of_classes(with_opt):
    first = classifier()
    first.create_opt()
    first.save("model", with_opt=with_opt)
    [finding] = classifier(CategoryBlock([2, 1, 0], sort=False)).load("model", with_opt=with_opt).guard.findings
    assert (finding.code, finding.severity, finding.evidence["now"]) == ("load-mismatch", "warning", [2, 1, 0])
    assert not codes(classifier(eval(finding.fix.partition(": ")[2])).load("model"))


def test_other_words_of_the_same_number(monkeypatch):
    build("language_model", guard=True).save("model")
    words = apps.words
    monkeypatch.setattr(apps, "words", lambda n: [word.upper() for word in words(n)])
    [finding] = build("language_model", guard=True).load("model").guard.findings
    assert finding.evidence["differs"] == "words"


def test_a_missing_normalisation():
    classifier(batch_tfms=Normalize.from_stats(*imagenet_stats)).save("model")
    learn = classifier().load("model")
    assert codes(learn) == {"load-mismatch"} and "0.485" in learn.guard.findings[0].message
    run_fix(learn, Normalize=Normalize)
    learn.guard.findings.clear()
    assert not codes(learn.load("model")) and learn.dls.valid.one_batch()[0].min() < -1


def test_a_table_that_is_prepared_differently():
    build("tabular", guard=True).save("model")
    [finding] = build("tabular", guard=True, procs=[Categorify]).load("model").guard.findings
    assert finding.evidence["differs"] == "column 'a'"


def test_a_file_object_and_a_scripted_model():
    saved, file = make(lambda: torch.jit.script(net()), seed=1), io.BytesIO()
    saved.save(file)
    file.seek(0)
    assert not differing(weights(saved), weights(make(lambda: torch.jit.script(net())).load(file)))


@pytest.mark.parametrize("error", [OSError("No space left on device"), KeyboardInterrupt()], ids=["disk", "ctrl-c"])
@pytest.mark.parametrize("method", ["save", "export"])
def test_a_write_that_fails_keeps_the_earlier_file(method, error, monkeypatch):
    def fail(thing, file, **_):
        Path(file).write_bytes(b"half")
        raise error

    learn = build("tabular", guard=True)
    learn.fit(1)
    getattr(learn, method)("model")
    files, opt, dls = {p: p.is_file() and p.read_bytes() for p in Path().rglob("*")}, learn.opt, learn.dls
    monkeypatch.setattr(torch, "save", fail)
    with pytest.raises(type(error)):
        getattr(learn, method)("model")
    assert files == {p: p.is_file() and p.read_bytes() for p in Path().rglob("*")}
    assert learn.opt is opt and learn.dls is dls and "state_dict" not in vars(learn.model)


def test_a_link_and_its_files_permissions_are_kept():
    learn = make()
    real = learn.save("real")
    real.chmod(0o600)
    Path("models/link.pth").symlink_to("real.pth")
    learn.fit(1)
    assert learn.save("link").is_symlink() and real.stat().st_mode & 0o777 == 0o600
    assert not differing(weights(learn), weights(make(seed=1).load("real")))


HOLDERS = {
    "learn.model.lock": lambda learn: setattr(learn.model, "lock", threading.Lock()),
    "learn.model.layers.get_submodule('0').notes['rows']": lambda learn: setattr(
        learn.model.layers[0], "notes", {"size": 1, "rows": (n for n in range(3))}
    ),
    "learn.csv_logger.file": lambda learn: learn.add_cb(CSVLogger()).fit(1),
    "learn.log": lambda learn: setattr(learn, "log", open("log.txt", "w")),  # noqa: SIM115
}


@pytest.mark.parametrize("holder", HOLDERS)
def test_a_failed_export_names_the_holder_and_its_fix_works(holder):
    learn = build("tabular", guard=True)
    HOLDERS[holder](learn)
    with fails_with("export-failed", f"{holder} ("):
        learn.export()
    assert not Path("export.pkl").exists()
    run_fix(learn)
    learn.export()
    assert not differing(weights(learn), weights(load_learner("export.pkl")))


@pytest.mark.parametrize("guard", [False, True])
def test_an_export_leaves_snapshots_out(guard):
    learn = build("tabular", guard=guard)
    learn.best = best = learn.snapshot()
    learn.export()
    assert b"fastai_guard._core" not in Path("export.pkl").read_bytes() and learn.best is best
