"Faults of the set-up and of the numbers. Once the fix is followed, the learner learns."

import re

import pytest
import torch
import torch.nn.functional as F
from datasets_kit import on_folder, write_folder
from fastai.learner import load_learner
from fastai.metrics import accuracy
from fastai.optimizer import SGD, OptimWrapper
from fastai.torch_core import params
from fixes_kit import follow, learns
from kit import Apply, CpuMixedPrecision, body_and_head, codes, data, fails_with, finding, make, net, with_cell
from torch import nn

from fastai_guard import GuardCB, GuardError

X, Y = data()


def changed(change, **options):
    "A learner that has an optimizer and gradients, and has learnt nothing yet, after `change`."
    learn = make(**options)
    learn.fit(1, 1e-9)
    change(learn)
    return learn


def scaled_up(factor):
    "Its first layer multiplies by `factor`, which the BatchNorm after it undoes."
    model = net()
    model[0].weight.data *= factor
    return model


def damaged(tensor):
    return changed(lambda learn: tensor(learn).fill_(torch.nan))


def with_another_models_optimizer():
    return make(opt_func=OptimWrapper(opt=torch.optim.SGD(net().parameters(), 0.1, momentum=0.9)))


PASTED = {
    "all-frozen": lambda: make(lambda: net().requires_grad_(False)),
    "all-frozen, groups": lambda: changed(lambda learn: learn.model.requires_grad_(False), splitter=body_and_head),
    "frozen-has-grad": lambda: changed(lambda learn: learn.freeze(), splitter=body_and_head, guard=dict(repair=False)),
    "optimizer-stale": lambda: changed(lambda learn: learn.model.append(nn.Linear(10, 10)), guard=dict(repair=False)),
    "optimizer-incomplete": lambda: make(splitter=lambda m: params(m[1])),
    "optimizer-disconnected": lambda: changed(lambda learn: setattr(learn, "model", net())),
    "optimizer-disconnected, ready-made": with_another_models_optimizer,
    "optimizer-state-device": lambda: changed(lambda learn: learn.dls.to("sim"), guard=dict(repair=False)),
    "optimizer-state-mismatch": lambda: changed(
        lambda learn: learn.opt.state[learn.model[0].weight].update(grad_avg=torch.zeros(3)), guard=dict(repair=False)
    ),
    "device-mismatch": lambda: make(lambda: nn.Sequential(*net()[:-1].to("sim"), nn.Linear(16, 10))),
    "batch-of-one": lambda: make(dl=dict(n_train=257, drop_last=False)),
    "empty-loader": lambda: make(dl=dict(n_train=100, bs=128)),
    "nonfinite-state": lambda: damaged(lambda learn: learn.model[1].running_var),
    "nonfinite-activation, float16": lambda: make(lambda: scaled_up(1e6), cbs=[CpuMixedPrecision()]),
}


@pytest.mark.parametrize("case", PASTED)
def test_a_fix_that_is_pasted(case):
    learn = PASTED[case]()
    [found] = [f for f in learn.diagnose() if f.code == case.partition(",")[0]]
    follow(found.fix, learn)
    learn.guard.findings.clear()
    assert learns(learn, 15, 3e-2) and not codes(learn)


def test_a_ready_made_optimizer_keeps_its_kind():
    learn = with_another_models_optimizer()
    follow(next(iter(learn.diagnose())).fix, learn)
    assert type(learn.opt.opt) is torch.optim.SGD and learn.opt.hypers[0]["mom"] == 0.9


def test_nothing_frozen():
    learn = make()
    learn.freeze()
    follow(finding(learn, "nothing-frozen").fix, learn)
    assert learns(learn, 10, 3e-2) and not learn.model[0].weight.requires_grad


def through(f):
    return make(lambda: net(Apply(f)))


def sampling(scale):
    return through(lambda x: torch.distributions.Normal(x, scale(x - 3)).rsample())


def with_penalty(penalty):
    return make(loss_func=lambda p, y: F.cross_entropy(p, y) + 1e-3 * penalty(p.relu()).mean())


FOLLOWED = {
    "no-gradient": (lambda: make(lambda: net().append(Apply(torch.detach))), "detach", make),
    "no-gradient, metric": (lambda: make(loss_func=accuracy), "metrics=", lambda: make(metrics=accuracy)),
    "invalid-distribution": (
        lambda: sampling(nn.Identity()),
        "softplus",
        lambda: sampling(lambda x: F.softplus(x) + 1e-6),
    ),
    "nonfinite-activation": (lambda: through(torch.log), "clamp", lambda: through(lambda x: x.clamp(min=1e-6).log())),
    "nonfinite-activation, large inputs": (lambda: make(xy=(X * 1e6, Y), cbs=[CpuMixedPrecision()]), "^Scale", make),
    "nonfinite-loss": (
        lambda: with_penalty(torch.log),
        "clamp",
        lambda: with_penalty(lambda x: x.clamp(min=1e-6).log()),
    ),
    "nonfinite-gradient": (
        lambda: with_penalty(lambda x: (x * 0).sqrt()),
        r"1e-8\).sqrt",
        lambda: with_penalty(lambda x: (x * 0 + 1e-8).sqrt()),
    ),
}


@pytest.mark.parametrize("case", FOLLOWED)
def test_a_fix_that_is_followed_by_hand(case):
    faulty, fix, corrected = FOLLOWED[case]
    with fails_with(case.partition(",")[0]) as caught:
        faulty().fit(1)
    advice = caught.value.findings[0].fix
    assert re.search(fix, advice) and "learning rate" not in advice  # no step has been taken
    learn = corrected()
    assert learns(learn, 10, 2e-2) and not codes(learn)


def test_diverged():
    learn = make(lambda: nn.Linear(64, 1), (X, (Y[:, None] - 4.5) / 3), loss_func=F.mse_loss, opt_func=SGD)
    with fails_with("diverged") as caught:
        learn.fit(10, 100)
    rate = eval(caught.value.findings[0].fix).valley
    assert learns(learn, 20, rate)


def test_loss_scale_collapse():
    learn = make(loss_func=lambda p, y: 1e15 * F.cross_entropy(p, y), cbs=[CpuMixedPrecision()])
    with fails_with("loss-scale-collapse") as caught:
        learn.fit(6)
    follow(caught.value.findings[0].fix, learn)
    assert learns(learn, 5, 2e-2)


def test_a_fault_that_float32_has_too_is_not_called_an_overflow():
    with pytest.raises(GuardError) as caught:
        make(lambda: net(Apply(torch.log)), cbs=[CpuMixedPrecision()]).fit(1)
    assert "float16" not in str(caught.value)


def test_one_large_value_under_float16_is_named():
    learn = make(xy=with_cell(1e7), cbs=[CpuMixedPrecision()])
    learn.fit(1)
    found = finding(learn, "nonfinite-activation")
    assert "float16" in found.message and found.evidence["items"] == [173]


def test_a_probe_that_fails_says_so():
    calls = []

    def once(x):
        calls.append(x)
        if len(calls) > 1:
            raise OSError("only once")
        return x * torch.nan

    with fails_with("nonfinite-activation", "could not be run again", "only once") as caught:
        make(lambda: net(Apply(once)), guard=dict(on_nonfinite="raise")).fit(1)
    assert caught.value.findings[0].fix == ""


def test_raw_scores_that_leave_0_to_1_late_are_no_divergence():
    model = nn.Linear(64, 1)
    nn.init.zeros_(model.weight)
    nn.init.constant_(model.bias, 0.5)
    with fails_with("output-mismatch"):
        make(lambda: model, (X, (Y > 1).float()[:, None]), loss_func=nn.BCELoss()).fit(3, 2e-2)


def test_an_exported_learner_is_told_to_attach_data():
    write_folder(100)
    on_folder().export("model.pkl")
    learn = load_learner("model.pkl").add_cb(GuardCB())
    with fails_with("empty-loader") as caught:
        learn.fit(1)
    exec(caught.value.findings[0].fix, {"learn": learn, "dls": on_folder().dls})
    assert learns(learn, 20)
