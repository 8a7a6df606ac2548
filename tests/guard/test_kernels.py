"What only an accelerator would show, acted out on the simulated one."

import math
from functools import partial

import pytest
import simdevice
import torch
import torch.nn.functional as F
from fastai.callback.mixup import MixUp
from fastai.losses import BCELossFlat, CrossEntropyLossFlat
from fastai.optimizer import Adam, Optimizer, OptimWrapper, sgd_step
from kit import (
    AdamW,
    Apply,
    codes,
    data,
    differing,
    fails_with,
    make,
    net,
    nonfinite,
    once,
    weights,
    with_cell,
    with_label,
)
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

ON_SIM = dict(device="sim")
aten = torch.ops.aten


class Asserts(TorchDispatchMode):
    "Notes each call on `sim` that would be a device-side assertion on CUDA."

    def __init__(self):
        super().__init__()
        self.tripped = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        name = op.overloadpacket
        try:
            return op(*args, **(kwargs or {}))
        except (IndexError, RuntimeError):
            kernels = aten.binary_cross_entropy, aten.nll_loss_forward, aten.gather, aten.index, aten.scatter_
            if name in (*kernels, aten.multi_margin_loss) and not args[0].is_cpu:
                self.tripped.append(str(name))
            raise


def rows(out):
    return torch.arange(len(out), device=out.device)


class Wrapped(nn.Module):
    ignore_index = -100

    def forward(self, out, y):
        return F.nll_loss(out.log_softmax(1), y, ignore_index=self.ignore_index)


OWN_LOSSES = {
    "cross_entropy": lambda out, y: F.cross_entropy(out, y) + 1e-4 * out.pow(2).mean(),
    "module": Wrapped(),
    "flattened": lambda out, y: CrossEntropyLossFlat()(out, y),
    "gather": lambda out, y: -out.log_softmax(1).gather(dim=1, index=y[:, None]).mean(),
    "indexing": lambda out, y: -out.log_softmax(1)[rows(out), y].mean(),
    "one_hot": lambda out, y: -(F.one_hot(y, 10) * out.log_softmax(1)).mean(),
    "margin": nn.MultiMarginLoss(),
}


def run(learn, how):
    return {"fit": partial(learn.fit, 1), "sweep": partial(learn.safe_lr_find, num_it=24, show_plot=False)}[how]()


@pytest.mark.parametrize(
    "loss, how, row",
    [(loss, "fit", 173) for loss in OWN_LOSSES] + [("cross_entropy", "sweep", 173), ("cross_entropy", "fit", 300)],
)
def test_a_bad_label_never_reaches_a_kernel_in_the_users_loss(loss, how, row):
    learn = make(xy=with_label(12, row), dl=ON_SIM, loss_func=OWN_LOSSES[loss])
    with Asserts() as cuda, fails_with("target-out-of-range", "12") as caught:
        run(learn, how)
    assert not cuda.tripped and caught.value.findings[0].evidence["items"] == [row % 256]
    assert not torch.overrides.has_torch_function((torch.ones(1),))


def on_probabilities(xy, last=nn.Sigmoid, loss_func=None, dl=ON_SIM, **kwargs):
    x, y = xy
    y = y if y.is_floating_point() else (y > 4).float()
    model = lambda: nn.Sequential(nn.Linear(64, 1), last())  # noqa: E731
    return make(model, xy=(x, y[:, None]), dl=dl, loss_func=loss_func or nn.BCELoss(), **kwargs)


@pytest.mark.parametrize("device", ["cpu", "sim"])
@pytest.mark.parametrize("how", ["fit", "sweep"])
@pytest.mark.parametrize("loss", [BCELossFlat(), lambda p, y: 2 * F.binary_cross_entropy(p, y)], ids=["flat", "own"])
def test_a_nan_is_kept_from_bceloss_and_its_batch_is_skipped(loss, how, device):
    learn = on_probabilities(with_cell(math.nan), loss_func=loss, dl=dict(device=device))
    with Asserts() as cuda:
        run(learn, how)
    assert not cuda.tripped and "nonfinite-input" in codes(learn) and not nonfinite(learn)


@pytest.mark.skipif(not simdevice.AVAILABLE, reason="this PyTorch cannot simulate a device")
def test_a_late_target_that_is_no_probability_raises_as_on_the_cpu():
    x, y = data()
    y = (y > 4).float()
    y[300] = 255
    with Asserts() as cuda, pytest.raises(RuntimeError, match="between 0 and 1|255"):
        on_probabilities((x, y)).fit(1)
    assert not cuda.tripped


def test_raw_scores_never_reach_bceloss():
    with Asserts() as cuda, pytest.raises(RuntimeError):
        on_probabilities(data(), last=nn.Identity).fit(1)
    assert not cuda.tripped


class Remaps(nn.Module):
    "Its labels count from 1."

    ignore_index = -100

    def forward(self, out, y):
        return F.cross_entropy(out, y - 1)


SOUND = {
    **{name: partial(make, dl=ON_SIM, loss_func=loss) for name, loss in OWN_LOSSES.items() if name != "one_hot"},
    "bce": lambda guard: on_probabilities(data(), guard=guard),
    "mapped labels": lambda guard: make(xy=(data()[0], data()[1] + 1), dl=ON_SIM, loss_func=Remaps(), guard=guard),
    "mixup": lambda guard: make(dl=ON_SIM, loss_func=CrossEntropyLossFlat(), cbs=[MixUp()], guard=guard),
}


@pytest.mark.parametrize("setup", SOUND)
def test_the_shield_changes_no_result(setup):
    results = []
    for guard in (False, True):
        learn = SOUND[setup](guard=guard)
        learn.fit(1)
        results.append(weights(learn))
    assert not codes(learn) and not differing(*results)


def test_the_shield_adds_no_sync():
    def syncs(guard, n_train):
        learn = make(dl=ON_SIM | dict(n_train=n_train, bs=8), loss_func=OWN_LOSSES["cross_entropy"], guard=guard)
        learn.dls.valid.n = 8
        simdevice.counts.clear()
        learn.fit(1)
        return simdevice.counts["syncs"]

    stock, guarded = (syncs(guard, 256) - syncs(guard, 176) for guard in (False, True))
    assert guarded <= stock + 10


def test_a_device_side_assert_is_explained():
    def fail(x):
        raise RuntimeError("CUDA error: device-side assert triggered\nCUDA kernel errors might be reported later")

    with fails_with("target-out-of-range", "restart the kernel", "learn.dls.cpu()"):
        make(lambda: net(Apply(fail)), dl=ON_SIM).fit(1)


def test_a_device_that_is_dead_after_its_assert_does_not_hide_the_explanation():
    class Dead(TorchDispatchMode):
        is_dead = False

        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            if self.is_dead and not op.is_view and any(torch.is_tensor(t) and not t.is_cpu for t in tree_leaves(args)):
                raise RuntimeError("CUDA error: device-side assert triggered")
            return op(*args, **(kwargs or {}))

    with Dead() as device, fails_with("target-out-of-range", "restart the kernel"):
        make(dl=ON_SIM, cbs=[once("after_pred", 5, lambda: setattr(device, "is_dead", True))]).fit(1)


class Offloaded(torch.optim.Optimizer):
    "Momentum SGD that keeps its state in host memory on purpose."

    def __init__(self, params, lr):
        super().__init__(params, dict(lr=lr))

    def new_state(self, p):
        return torch.zeros(p.shape)

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for p in group["params"]:
                momentum = self.state[p].setdefault("momentum_buffer", self.new_state(p))
                grad = p.grad if self.new_state(p).device == p.device else p.grad.cpu()
                p.sub_(momentum.mul_(0.9).add_(grad).to(p.device), alpha=group["lr"])


class Beside(Offloaded):
    def new_state(self, p):
        return torch.zeros_like(p)


@pytest.mark.parametrize("first_device", ["cpu", "sim"])
def test_state_that_an_optimizer_keeps_on_the_host_stays_there(first_device):
    learn = make(dl=dict(device=first_device), opt_func=partial(OptimWrapper, opt=Offloaded))
    learn.fit(1)
    learn.dls.to("sim")
    learn.fit(1)
    learn.safe_lr_find(num_it=10, suggest_funcs=None, show_plot=False)
    learn.fit(1)
    assert "optimizer-state-device" not in codes(learn)
    assert all(state["momentum_buffer"].is_cpu for state in learn.opt.opt.state.values())


def test_state_that_only_large_parameters_keep_on_the_host_stays_there():
    def average(p, average=None, **_):
        average = torch.zeros(p.shape, device="cpu" if p.numel() > 100 else p.device) if average is None else average
        return {"average": average.add_(p.grad.cpu() if p.numel() > 100 else p.grad)}

    learn = make(dl=ON_SIM, opt_func=lambda params, lr: Optimizer(params, [average, sgd_step], lr=lr))
    learn.fit(1)
    learn.fit(1)
    assert not codes(learn)


def test_the_state_of_a_users_ordinary_optimizer_still_follows_the_model():
    learn = make(opt_func=partial(OptimWrapper, opt=Beside))
    learn.fit(1)
    learn.dls.to("sim")
    learn.fit(1)
    assert codes(learn) == {"optimizer-state-device"}


def loaded_on_sim(guard):
    "A new learner, its model still on the CPU, that has loaded a file with an optimizer in it."
    saved = make(dl=ON_SIM, guard=False, opt_func=Adam)
    saved.fit(1)
    saved.save("stage1")
    return make(dl=ON_SIM, guard=guard).load("stage1")


def test_load_then_diagnose_then_fit_on_an_accelerator_is_no_fault():
    stock = loaded_on_sim(guard=False)
    stock.fit(1)
    learn = loaded_on_sim(guard=True)
    learn.snapshot().restore()
    assert not list(learn.diagnose())
    learn.fit(1)
    assert not codes(learn) and not differing(weights(stock), weights(learn))


FUSED = partial(AdamW, fused=True)


@pytest.mark.parametrize("device", ["cpu", "sim"])
def test_a_fused_optimizer_is_no_fault(device):
    results = []
    for guard in (False, True):
        learn = make(lambda: net().to(device), dl=dict(device=device), opt_func=FUSED, guard=guard)
        learn.fit(1)
        learn.safe_lr_find(num_it=10, suggest_funcs=None, show_plot=False)
        learn.load(learn.save("stage1").stem).fit(1)
        results.append(weights(learn))
    assert codes(learn) <= {"flat-curve"} and not differing(*results)


def test_a_fused_optimizers_counters_follow_the_model():
    learn = make(opt_func=FUSED)
    learn.fit(1)
    learn.dls.to("sim")
    learn.fit(1)
    assert {(s["step"].device.type, s["step"].item()) for s in learn.opt.opt.state.values()} == {("sim", 16)}
