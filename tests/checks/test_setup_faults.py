"Other inputs of each kind of set-up fault, and that each fix works when pasted."

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from apps import build, state
from fastai.callback.mixup import MixUp
from fastai.callback.tracker import SaveModelCallback
from fastai.data.core import DataLoaders
from fastai.losses import CrossEntropyLossFlat, LabelSmoothingCrossEntropy
from fastai.optimizer import SGD, Adam, OptimWrapper, ranger
from kit import (
    AdamW,
    Apply,
    CpuMixedPrecision,
    body_and_head,
    codes,
    data,
    differing,
    every_optimizer,
    fails_with,
    finding,
    make,
    net,
    nonfinite,
    paste,
    weights,
    with_label,
)
from torch import nn

from fastai_guard import GuardError
from fastai_guard._core.checks.crashes import explanations as crashes
from fastai_guard._core.state.optimizers import history


def trains(learn, name="0.weight"):
    before = weights(learn)
    learn.fit(1)
    return name in differing(before, weights(learn))


def frozen(has_optimizer, **options):
    learn = make(**options)
    if has_optimizer:
        learn.create_opt()
    learn.model.requires_grad_(False)
    return learn


def replaced_model():
    learn = make()
    learn.fit(1)
    learn.model = net()
    return learn


def someone_elses_optimizer():
    learn = make()
    learn.opt = Adam(list(net().parameters()), lr=1e-3)
    return learn


ERRORS = {
    "frozen, no optimizer": ("all-frozen", lambda: frozen(False)),
    "frozen, AdamW": ("all-frozen", lambda: frozen(False, opt_func=AdamW)),
    "frozen, optimizer": ("all-frozen", lambda: frozen(True)),
    "frozen, groups": ("all-frozen", lambda: frozen(False, splitter=body_and_head)),
    "replaced model": ("optimizer-disconnected", replaced_model),
    "another model's optimizer": ("optimizer-disconnected", someone_elses_optimizer),
    "detached": ("optimizer-disconnected", lambda: make(splitter=lambda m: [p.data for p in m.parameters()])),
    "modules": ("optimizer-disconnected", lambda: make(splitter=lambda m: [m[0], m[-1]], cbs=[CpuMixedPrecision()])),
    "modules, AdamW": ("optimizer-disconnected", lambda: make(splitter=lambda m: [m[0], m[-1]], opt_func=AdamW)),
    "generators": ("optimizer-disconnected", lambda: make(splitter=lambda m: [m[0].parameters(), m[-1].parameters()])),
    "few rows": ("empty-loader", lambda: make(dl=dict(n_train=21, bs=64))),
    "last row": ("batch-of-one", lambda: make(dl=dict(n_train=257, drop_last=False))),
    "head on the CPU": (
        "device-mismatch",
        lambda: make(lambda: nn.Sequential(*net()[:-1].to("sim"), nn.Linear(16, 10))),
    ),
}


@pytest.mark.parametrize("case", ERRORS)
def test_the_fix_of_an_error_works(case):
    code, build_learner = ERRORS[case]
    assert [f.code for f in build_learner().diagnose()] == [code]
    learn = build_learner()
    with fails_with(code) as caught:
        learn.fit(1)
    paste(caught.value.findings[0].fix, learn)
    learn.guard.findings.clear()
    assert trains(learn) and not codes(learn)


def new_head(learn):
    learn.model[-1] = nn.Linear(16, 10)


def stray_buffer(learn):
    learn.model.to("sim").register_buffer("late", torch.zeros(1))
    learn.create_opt()


def poisoned_state(learn):
    learn.opt.state[learn.model[0].weight]["sqr_avg"].fill_(torch.inf)


REPAIRS = {
    "optimizer-stale": new_head,
    "frozen-has-grad": lambda learn: learn.freeze(),
    "optimizer-state-device": lambda learn: learn.dls.to("sim"),
    "optimizer-state-mismatch": lambda learn: learn.opt.state[learn.model[0].weight].update(grad_avg=torch.zeros(3)),
    "device-mismatch": stray_buffer,
    "nonfinite-state": poisoned_state,
}


@pytest.mark.parametrize("code", REPAIRS)
def test_a_repair_is_reported_refused_or_diagnosed(code):
    def broken(**guard):
        learn = make(splitter=body_and_head, guard=guard or True)
        learn.fit(1)
        REPAIRS[code](learn)
        return learn

    learn = broken()
    for _ in range(2):  # a diagnosis repairs nothing
        assert [(f.code, f.severity) for f in learn.diagnose()] == [(code, "warning")]
    assert trains(learn, "4.weight") and trains(learn, "4.weight")
    assert [(f.code, f.severity) for f in learn.guard.findings] == [(code, "repaired")]
    learn = broken(repair=False)
    with fails_with(code) as caught:
        learn.fit(1)
    paste(caught.value.findings[0].fix, learn)
    assert trains(learn, "4.weight")


@every_optimizer
def test_a_head_replaced_under_a_frozen_body_after_a_sweep(opt_func):
    learn = make(splitter=body_and_head, opt_func=opt_func)
    learn.freeze()
    learn.lr_find(show_plot=False)
    learn.fit(1)
    new_head(learn)
    assert trains(learn, "4.weight") and codes(learn) == {"optimizer-stale"}
    assert learn.opt.state[learn.model[-1].bias]["do_wd"] is False
    learn.save("stage1")
    fresh = make(splitter=body_and_head, opt_func=opt_func).load("stage1")
    assert trains(fresh) and not codes(fresh)


def test_a_splitter_that_leaves_parameters_out():
    learn = make(splitter=lambda m: list(m[-1].parameters()))
    assert not trains(learn) and finding(learn, "optimizer-incomplete").evidence["parameters"][0] == "0.weight"
    paste(learn.guard.findings[0].fix, learn)
    assert trains(learn)


def test_nothing_frozen_is_for_the_users_own_freeze():
    learn = make()
    learn.fine_tune(1)
    assert not codes(learn)
    learn.freeze()
    paste(finding(learn, "nothing-frozen").fix, learn)
    assert not trains(learn) and trains(learn, "4.weight")


@pytest.mark.parametrize(
    "options, module",
    [
        (dict(model=lambda: nn.Sequential(net(), nn.Sequential(Apply(lambda x: x.data)), nn.Identity())), "1.0"),
        (dict(loss_func=lambda p, y: (p.argmax(1) != y).float().mean()), "loss_func"),
    ],
)
def test_where_the_gradient_is_cut(options, module):
    with fails_with("no-gradient") as caught:
        make(**options).fit(1)
    assert caught.value.findings[0].evidence["module"] == module


KINDS = {
    "Adam": Adam,
    "SGD": partial(SGD, mom=0.9),
    "ranger": ranger,
    "AdamW": AdamW,
    "torch SGD": partial(OptimWrapper, opt=torch.optim.SGD, momentum=0.9),
}


@pytest.mark.parametrize(
    "saved, loaded", [(a, b) for a in KINDS for b in KINDS if a != b and (a, b) != ("ranger", "Adam")]
)
def test_another_optimizers_state(saved, loaded):
    first = make(opt_func=KINDS[saved], seed=1)
    first.fit(1)
    first.save("stage1")
    learn = make(opt_func=KINDS[loaded]).load("stage1")
    assert (
        not differing(weights(first), weights(learn)) and "reset" in finding(learn, "optimizer-state-mismatch").message
    )
    learn.fit_one_cycle(1)
    assert len(learn.guard.findings) == 1 and not nonfinite(learn)


@pytest.mark.parametrize("opt_func", [Adam, AdamW])
def test_state_loaded_by_hand_keeps_what_fits(opt_func):
    wider = make(lambda: nn.Sequential(*net()[:-1], nn.Linear(16, 12)), opt_func=opt_func)
    wider.fit(1)
    learn = make(opt_func=opt_func)
    learn.create_opt()
    learn.opt.load_state_dict(wider.opt.state_dict())
    learn.fit(1)
    assert finding(learn, "optimizer-state-mismatch").evidence["reset"] == ["4.weight", "4.bias"]
    assert [history(learn.opt, learn.model[n].weight)["step"] for n in (0, 4)] == [16, 8]


def test_an_older_pytorchs_state_is_converted_exactly():
    def run(age):
        learn = make(opt_func=AdamW)
        learn.fit(1)
        if age:
            del learn.opt.opt.param_groups[0]["capturable"]
            for entry in learn.opt.opt.state.values():
                entry["step"] = int(entry["step"])
        learn.fit(1)
        assert codes(learn) == ({"optimizer-state-mismatch"} if age else set())
        return weights(learn)

    assert not differing(run(False), run(True))


def test_state_of_another_type_is_converted():
    learn = make(opt_func=AdamW)
    learn.fit(1)
    entry = learn.opt.opt.state[learn.model[0].weight]
    entry["exp_avg"] = entry["exp_avg"].half()
    learn.fit(1)
    assert codes(learn) == {"optimizer-state-mismatch"} and (entry["step"], entry["exp_avg"].dtype) == (
        16,
        torch.float32,
    )


def test_a_text_learners_load_is_covered():
    first = build("language_model", opt_func=AdamW)
    first.fit(1)
    first.save("stage1")
    learn = build("language_model", True).load("stage1")
    assert codes(learn) == {"optimizer-state-mismatch"}


def test_a_load_before_the_guard_is_reported_by_it():
    first = make(opt_func=AdamW)
    first.fit(1)
    first.save("stage1")
    with pytest.warns(UserWarning, match="Could not load"):
        learn = make(guard=False).load("stage1")
    assert [f.code for f in learn.diagnose()] == ["optimizer-state-mismatch"]


@every_optimizer
def test_the_best_model_is_reloaded_on_an_accelerator(opt_func):
    def run(model, guard):
        learn = make(model, opt_func=opt_func, guard=guard, cbs=[SaveModelCallback(with_opt=True)])
        learn.fit(2)
        learn.fit(1)
        return state(learn)

    assert run(net, False) == run(lambda: net().to("sim"), True)


def test_a_load_onto_the_loaders_accelerator_is_no_fault():
    learn = make(opt_func=AdamW, dl=dict(device="sim"))
    learn.fit(1)
    learn.load(learn.save("stage1").stem).fit(1)
    assert not codes(learn)


def test_class_weights_join_the_model():
    learn = make(lambda: net().to("sim"), loss_func=CrossEntropyLossFlat(weight=torch.ones(10)))
    assert trains(learn) and finding(learn, "device-mismatch").evidence["tensors"] == ["loss_func.weight"]


@pytest.mark.parametrize("device", ["cpu", "sim"])
@pytest.mark.parametrize(
    "value, row, options",
    [
        (10, 173, dict),
        (-1, 173, lambda: dict(loss_func=LabelSmoothingCrossEntropy())),
        (11, 173, lambda: dict(loss_func=CrossEntropyLossFlat(), cbs=[MixUp()])),
        (12, 300, dict),
    ],
)
def test_labels_without_a_class(value, row, options, device):
    learn = make(xy=with_label(value, row), dl=dict(device=device), **options())
    with fails_with("target-out-of-range", str(value)) as caught:
        learn.fit(1)
    assert caught.value.findings[0].evidence["items"] == [row % 256] and caught.value.__cause__ is None


def test_a_label_is_explained_where_the_loss_is_unknown():
    with fails_with("target-out-of-range", "255", "10") as caught:
        make(xy=with_label(255), loss_func=lambda p, y: F.cross_entropy(p, y)).fit(1)
    assert caught.value.findings[0].evidence["items"] == [173] and isinstance(caught.value.__cause__, IndexError)


def test_a_pixel_without_a_class():
    x, _ = data()
    masks = (x > 0.5).long().view(-1, 8, 8)
    masks[9, 0, 0], masks[173, 2, 2] = 255, 7

    def model():
        return nn.Sequential(nn.Unflatten(1, (1, 8, 8)), nn.Conv2d(1, 2, 1))

    with fails_with("target-out-of-range") as caught:
        make(model, (x, masks), loss_func=CrossEntropyLossFlat(axis=1, ignore_index=255)).fit(1)
    assert {"items": [173], "values": [7], "classes": 2}.items() <= caught.value.findings[0].evidence.items()


def test_an_embedding_index_without_a_row():
    x, y = data()
    x = (x * 16).long()
    x[173, 3] = 40
    with fails_with("target-out-of-range", "40", "17") as caught:
        make(lambda: nn.Sequential(nn.Embedding(17, 1), nn.Flatten(), net()), (x, y)).fit(1)
    assert {"items": [173], "module": "0"}.items() <= caught.value.findings[0].evidence.items()


def test_a_used_up_loader():
    class Once(torch.utils.data.IterableDataset):
        rows = zip(*data(), strict=True)

        def __iter__(self):
            return self.rows

        def __len__(self):
            return 320

    learn = make()
    learn.dls = DataLoaders(torch.utils.data.DataLoader(Once(), 32), learn.dls.valid)
    with fails_with("empty-loader", "gave none"):
        learn.fit(2)


def convolution(channels):
    return nn.Sequential(nn.Unflatten(1, (1, 8, 8)), nn.Conv2d(channels, 10, 8), nn.Flatten())


X, Y = data()
CRASHES = {
    "linear": ("shape-mismatch", "4", lambda: dict(model=lambda: net(nn.Linear(8, 16)))),
    "channels": ("shape-mismatch", "1", lambda: dict(model=lambda: convolution(3))),
    "norm": ("shape-mismatch", "4", lambda: dict(model=lambda: net(nn.BatchNorm1d(8)))),
    "view": ("shape-mismatch", "4", lambda: dict(model=lambda: net(Apply(lambda x: x.view(-1, 7))))),
    "targets": ("shape-mismatch", "loss_func", lambda: dict(xy=(X, Y[:, None]))),
    "one-hot": ("shape-mismatch", "loss_func", lambda: dict(xy=(X, Y.float()), loss_func=nn.BCEWithLogitsLoss())),
    "float labels": ("dtype-mismatch", "loss_func", lambda: dict(xy=(X, Y.float()))),
    "bytes": ("dtype-mismatch", "1", lambda: dict(model=lambda: convolution(1), xy=(X.byte(), Y))),
    "float indices": ("dtype-mismatch", "", lambda: dict(model=lambda: nn.Embedding(9, 9))),
    "new tensor": (
        "device-mismatch",
        "4",
        lambda: dict(model=lambda: net(Apply(lambda x: x + torch.ones(16))), dl=dict(device="sim")),
    ),
    "probabilities": (
        "invalid-distribution",
        "loss_func",
        lambda: dict(loss_func=lambda p, y: torch.distributions.Bernoulli(p).mean.sum()),
    ),
}


@pytest.mark.parametrize("case", CRASHES)
def test_a_crash_is_explained(case):
    code, module, options = CRASHES[case]
    learn = make(**options())
    before = weights(learn)
    with fails_with(code) as caught:
        learn.fit(1)
    assert caught.value.findings[0].evidence["module"] == module and not differing(before, weights(learn))
    assert isinstance(caught.value.__cause__, RuntimeError | ValueError)


def test_a_crash_that_data_parallel_has_wrapped():
    class Replicated(nn.DataParallel):
        def forward(self, x):
            try:
                return self.module(x)
            except RuntimeError:
                wrapper = torch._utils.ExceptionWrapper(where="in replica 0 on device 0")
            wrapper.reraise()

    with fails_with("shape-mismatch", "Linear") as caught:
        make(lambda: Replicated(net(nn.Linear(8, 16)))).fit(1)
    assert "replica 0" in str(caught.value.__cause__)


@pytest.mark.parametrize("error", [torch.OutOfMemoryError("CUDA out of memory"), KeyError(), RuntimeError("mine")])
def test_other_exceptions_pass_through_unchanged(error):
    def fail(x):
        raise error

    arguments = error.args
    with pytest.raises(type(error)) as caught:
        make(lambda: net(Apply(fail))).fit(1)
    assert caught.value is error and error.args == arguments
    [reported] = make(lambda: net(Apply(fail))).diagnose()
    assert type(error).__name__ in reported.message


def test_a_failing_explainer_hides_nothing(monkeypatch):
    monkeypatch.setattr(crashes, "scene_of", lambda *args: 1 / 0)
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied") as caught:
        make(lambda: net(nn.Linear(8, 16))).fit(1)
    assert not isinstance(caught.value, GuardError)


def test_a_report_has_the_groups_and_escapes_names():
    model = net()
    model.add_module("<script>", Apply(torch.detach))
    learn = make(lambda: model, splitter=lambda m: body_and_head(m[:-1]))
    report = learn.diagnose()
    assert (
        "<script>" in str(report)
        and "<script>" not in report._repr_html_()
        and "&lt;script&gt;" in report._repr_html_()
    )
    assert str(report).splitlines()[-1].split() == ["1", "2", "170", "2", "of", "2", "cpu", "0.001"]
    assert not codes(learn)
