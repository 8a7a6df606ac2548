"What a snapshot holds, what it leaves alone, and what it says it cannot do."

import itertools
import signal
import tracemalloc
from dataclasses import dataclass

import numpy as np
import pytest
import simdevice
import torch
from apps import build, state
from fastai.callback.core import Callback
from fastai.data.load import DataLoader
from fastai.optimizer import SGD
from kit import codes, data, differing, every_optimizer, fails_with, make, net, nonfinite, weights
from torch import nn

from fastai_guard import GuardCB, GuardWarning
from fastai_guard._core.state import capture, memory


@dataclass(slots=True)
class Tally:
    n: int = 0


class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        self.tally, self.log, self.array, self.plain = Tally(), {"sizes": []}, np.zeros(1), torch.zeros(())
        self.torch_rng, self.numpy_rng = torch.Generator().manual_seed(0), np.random.RandomState(0)

    def forward(self, x):
        self.tally.n += 1
        self.log["sizes"].append(len(x))
        self.array += 1
        self.plain += 1
        seen = self.tally.n + len(self.log["sizes"]) + self.array.item() + self.plain
        return x + (seen + torch.rand((), generator=self.torch_rng) + self.numpy_rng.rand()) / 100


class Average(Callback):
    def __init__(self):
        self.total = torch.zeros(10)

    def after_step(self):
        self.total += self.model[-1].bias.detach()
        self.model[-1].bias.data += self.total / 100


def test_state_of_every_kind_comes_back():
    learn = make(lambda: net(Stateful()), cbs=[Average()])
    learn.fit(1)
    with learn.snapshot():
        learn.fit(1)
        expected = state(learn)
    learn.fit(1)
    assert state(learn) == expected


@every_optimizer
def test_objects_keep_their_identity_and_their_flags(opt_func):
    learn = make(opt_func=opt_func)
    learn.fit(1)
    learn.model[0].bias.grad = None

    def objects():
        tensors = [*learn.model.parameters(), *learn.model.buffers()]
        return [learn.model, learn.model[-1], learn.opt, learn.loss_func, *tensors, *(t.grad for t in tensors)]

    before = objects()
    with learn.snapshot():
        learn.model[-1], learn.loss_func = nn.Linear(16, 10), nn.CrossEntropyLoss()
        learn.fit(1, reset_opt=True)
        learn.model.train().requires_grad_(False).double()
    assert all(a is b for a, b in zip(before, objects(), strict=True))
    assert not learn.model.training and all(
        p.requires_grad and p.dtype == torch.float32 for p in learn.model.parameters()
    )


@every_optimizer
def test_values_follow_the_model_to_another_device(opt_func):
    expected = make(opt_func=opt_func)
    expected.fit(1)
    expected.fit(1)
    learn = make(opt_func=opt_func)
    learn.fit(1)
    with learn.snapshot():
        learn.dls.to("sim")
        learn.fit(1)
    learn.remove_cb(GuardCB)
    assert {t.device.type for t in [*learn.model.parameters(), *learn.model.buffers()]} == {"sim"}
    learn.fit(1)
    assert not differing(weights(expected), weights(learn)) and learn.dls.device == "sim"


def test_the_copy_is_on_the_host_and_no_larger_than_the_state():
    learn = make(lambda: nn.Sequential(nn.Linear(64, 2000), nn.Linear(2000, 10)), dl=dict(device="sim"))
    learn.fit(1)
    simdevice.counts.clear()
    copies = [saved.copy.values for saved in learn.snapshot()._capture.tensors.values()]
    size = 4 * sum(p.nbytes for p in learn.model.parameters())  # values, gradients and Adam's two averages
    assert (
        all(t.is_cpu for t in copies)
        and size == simdevice.counts["bytes_to_host"] <= sum(t.nbytes for t in copies) <= 1.1 * size
    )


@pytest.mark.parametrize("kind", ["rows", "tensors", "arrays"])
def test_the_dataset_is_neither_copied_nor_restored(kind):
    class Arrays:
        def __init__(self, x):
            self.x = x

        def __len__(self):
            return len(self.x)

    def learner_on(x):
        dataset = {
            "rows": list,
            "tensors": lambda x: torch.utils.data.TensorDataset(torch.from_numpy(x)),
            "arrays": Arrays,
        }[kind](x)
        learn = make()
        learn.dls.train = DataLoader(dataset, bs=32)
        return learn

    x = np.zeros((50_000, 64), "float32")
    learn = learner_on(x)
    # Python fills the caches of its abstract classes when it first meets a class: some 200 KB that are not ours.
    learner_on(x[:100].copy()).snapshot()
    tracemalloc.start()
    with learn.snapshot():
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        x[0] = 1
    assert peak < 300_000 and x[0, 0] == 1


@pytest.mark.parametrize("how", ["signal", "exception"])
def test_a_second_ctrl_c_cannot_cut_a_restore_short(how, monkeypatch):
    learn = make()
    before, snapshot, calls = weights(learn), learn.snapshot(), itertools.count()
    learn.fit(1)
    restore = capture.put_back

    def interrupted(*args):
        if next(calls) == 2:
            signal.raise_signal(signal.SIGINT) if how == "signal" else signal.default_int_handler(2, None)
        return restore(*args)

    monkeypatch.setattr(capture, "put_back", interrupted)
    with pytest.raises(KeyboardInterrupt):
        snapshot.restore()
    assert not differing(before, weights(learn))


def test_a_restore_keeps_a_guard_that_was_added_since():
    learn = make(guard=False)
    with learn.snapshot():
        guard = learn.add_cb(GuardCB()).guard
    assert learn.guard is guard and guard in learn.cbs and guard.learn is learn


def test_no_room(monkeypatch):
    monkeypatch.setattr(memory, "free_memory", lambda: 100)
    learn = make()
    for call in (learn.snapshot, learn.safe_lr_find, learn.lr_find):
        with fails_with("cannot-restore", "host memory"):
            call()
    learn.guard.findings.clear()
    learn.fit(1)
    assert [(f.code, f.severity) for f in learn.guard.findings] == [
        ("cannot-restore", "warning")
    ] and learn.train_iter == 8


def test_a_lazy_layer_gets_a_warning_and_sound_weights():
    learn = make(lambda: nn.Sequential(nn.LazyLinear(10)), opt_func=SGD)
    with pytest.warns(GuardWarning, match="cannot-restore.*LazyLinear"):
        learn.safe_lr_find(end_lr=1e4, show_plot=False)
    assert learn.model[0].weight.abs().max() <= 1 / 8
    learn.fit(1)
    assert not nonfinite(learn)


def test_persistent_workers_get_a_warning():
    learn = build("pytorch")
    learn.dls.train = torch.utils.data.DataLoader(learn.dls.train_ds, 8, num_workers=1, persistent_workers=True)
    with pytest.warns(GuardWarning, match="cannot-restore.*persistent"):
        learn.snapshot()


def test_a_one_shot_iterator_gets_a_warning():
    learn = make()
    learn.dls.train = DataLoader(zip(*data(), strict=True), bs=32, n=256)
    learn.snapshot()
    assert codes(learn) == {"cannot-restore"}
