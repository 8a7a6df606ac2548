"On an accelerator and at scale, a sound run pays little. Costs are counted in bytes, copies and calls, not in time."

import collections
import gc
import math
import tracemalloc
import weakref

import numpy as np
import pytest
import simdevice
import torch
from apps import APPS, build
from fastai.callback.core import Callback
from fastai.callback.hook import hook_output
from fastai.data.core import DataLoaders
from fastai.data.load import DataLoader
from fastai.distributed import ParallelTrainer
from kit import calls_between, codes, data, differing, make, net, weights
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from fastai_guard import CheckpointCB, GuardError
from fastai_guard._core.state import memory
from fastai_guard._core.state.snapshot import Rollback

ON_SIM = dict(device="sim")


@pytest.mark.skipif(not simdevice.AVAILABLE, reason="this PyTorch cannot simulate a device")
def test_a_sound_fit_never_sets_the_accelerators_generator(monkeypatch):
    "On CUDA, setting it makes cuDNN seed its RNN dropout again, even if the state is the same."
    calls = []
    monkeypatch.setattr(torch.sim, "get_rng_state", lambda *_, **__: torch.zeros(16, dtype=torch.uint8), raising=False)
    monkeypatch.setattr(torch.sim, "set_rng_state", lambda *_, **__: calls.append(None), raising=False)
    learn = make(dl=ON_SIM)
    learn.fit(1)
    learn.fit(1)
    assert len(calls) == 0


def most_alive(learn, shape):
    "Fit, and return the most tensors of `shape` that held memory on `sim` at the start of any batch."

    def count(_):
        gc.collect()
        tensors = [t for t in gc.get_objects() if issubclass(type(t), torch.Tensor)]
        counts.append(len({t.data_ptr() for t in tensors if t.device.type == "sim" and t.shape == shape}))

    counts = []
    gc.collect()
    gc.freeze()  # older objects are left out of the search
    try:
        learn.fit(2, cbs=Callback(before_batch=count))
    finally:
        gc.unfreeze()
    return max(counts)


def test_checkpoints_keep_no_old_predictions_alive():
    stock = most_alive(make(dl=ON_SIM, guard=False), (32, 10))
    assert most_alive(make(dl=ON_SIM, cbs=[CheckpointCB("run", every_steps=3)]), (32, 10)) <= stock + 1


class Skip(nn.Module):
    "Holds an activation of shape (32, 23) in a hook, as a U-Net's blocks do."

    def __init__(self):
        super().__init__()
        self.down, self.up = nn.Linear(16, 23), nn.Linear(23, 16)
        self.hook = hook_output(self.down, detach=False)

    def forward(self, x):
        self.down(x)
        return x + self.up(self.hook.stored)


def test_the_guard_keeps_no_old_activations_alive():
    stock, guarded = (most_alive(make(lambda: net(Skip()), dl=ON_SIM, guard=on), (32, 23)) for on in (False, True))
    assert guarded <= stock + 1


FROZEN_BYTES = 40_000_000


class Backbone(nn.Module):
    "Ten million frozen values that cost next to nothing to use."

    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(FROZEN_BYTES // 64, 16).requires_grad_(False)

    def forward(self, x):
        return x + self.table.weight[: len(x)]


def test_frozen_weights_leave_the_accelerator_at_most_once():
    learn = make(lambda: net(Backbone()).to("sim"), dl=ON_SIM)
    simdevice.counts.clear()
    learn.fit(4)
    assert simdevice.counts["bytes_to_host"] < 1.5 * FROZEN_BYTES


class Passes(TorchDispatchMode):
    "Counts, by name, the operations that read or write most of `tensor`."

    def __init__(self, tensor):
        super().__init__()
        self.memory, self.size, self.counts = tensor.untyped_storage().data_ptr(), tensor.numel(), collections.Counter()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        for t in () if op.is_view else tree_leaves((args, kwargs)):
            if isinstance(t, torch.Tensor) and t.numel() > self.size / 2:
                self.counts[str(op)] += t.untyped_storage().data_ptr() == self.memory
        return op(*args, **(kwargs or {}))


def test_a_large_constant_buffer_is_not_copied_for_each_batch():
    "The table marks a missing entry with NaN, so it never compares equal to its own copy."

    class Lookup(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("table", torch.randn(100_000, 16))
            self.table[-1] = math.nan

        def forward(self, x):
            return x + self.table[: len(x)]

    def passes(bs):
        learn = make(lambda: net(Lookup()), dl=dict(bs=bs))
        with Passes(learn.model[4].table) as mode:
            learn.fit(1)
        return mode.counts.total()

    assert passes(bs=8) <= passes(bs=32)


class Rows:
    def __init__(self, x, y):
        self.x, self.y = x, y

    def __len__(self):
        return len(self.y)

    def __getitem__(self, n):
        return torch.as_tensor(self.x[n, :64].tolist()), self.y[n]


class Keeper(Callback):
    "Holds all the data, as a callback that plots a few rows would."

    def __init__(self, everything):
        self.everything = everything


def learner_on(x, *cbs):
    "A learner whose two datasets are slices of `x`, and which has a callback that holds `x` itself."
    digits, y = data()
    x[:, :64] = digits
    learn = make(cbs=[Keeper(x), *cbs])
    learn.dls = DataLoaders(DataLoader(Rows(x[:256], y[:256]), bs=32), DataLoader(Rows(x[256:], y[256:]), bs=32))
    return learn


def sweep(learn):
    learn.safe_lr_find(num_it=10, suggest_funcs=None, show_plot=False)


def test_a_dataset_that_a_callback_holds_too_is_not_copied():
    x = torch.zeros(320, 30_000)
    learn = learner_on(x)
    with Passes(x) as mode:
        sweep(learn)
        learn.fit(2)
    assert not +mode.counts


def test_a_memory_mapped_dataset_is_not_read_into_memory():
    x = np.memmap("rows.bin", "float32", "w+", shape=(320, 100_000))
    learn = learner_on(x)
    tracemalloc.start()
    try:
        learn.snapshot()
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < x.nbytes / 4


def test_a_sweep_does_not_write_to_a_memory_mapped_dataset():
    def another_program_writes(_):
        np.memmap("rows.bin", "float32", "r+")[-1] = 7

    x = np.memmap("rows.bin", "float32", "w+", shape=(320, 1000))
    sweep(learner_on(x, Callback(after_step=another_program_writes)))
    assert np.fromfile("rows.bin", "float32")[-1] == 7


def test_a_constant_lookup_table_is_not_copied_for_each_batch():
    def calls_in_a_batch(entries):
        counter, calls = calls_between("before_batch")
        learn = make(cbs=[counter])
        learn.model.pieces = {f"w{n}": [n, n + 1] for n in range(entries)}
        learn.fit(1)
        return calls[5]

    small, large = calls_in_a_batch(100), calls_in_a_batch(20_000)
    assert large < 2 * small, (small, large)


class Held(nn.Module):
    "Holds a large constant of its own, in one of the ways that a module can."

    def __init__(self, how):
        super().__init__()
        values = torch.randn(FROZEN_BYTES // 640, 16, device="sim")
        if how == "buffer":
            self.register_buffer("table", values)
        else:
            self.table = nn.Parameter(values, requires_grad=False) if how == "parameter" else values

    def forward(self, x):
        return x + self.table[: len(x)]


@pytest.mark.parametrize("how", ["parameter", "buffer", "attribute"])
def test_the_rollback_the_marks_and_snapshots_share_one_copy_of_a_constant(how):
    keep = Callback(after_epoch=lambda cb: setattr(cb, "best", cb.learn.snapshot()))
    learn = make(lambda: net(Held(how)).to("sim"), dl=ON_SIM, cbs=[keep])
    simdevice.counts.clear()
    learn.fit(3)
    assert simdevice.counts["bytes_to_host"] < 1.5 * learn.model[4].table.nbytes


EDITS = {
    "one bit": lambda t: t.view(torch.int32)[7, 7:8].bitwise_xor_(torch.ones(1, dtype=torch.int32, device=t.device)),
    "negated": lambda t: t.neg_(),
    "doubled": lambda t: t.mul_(2),
    "rolled": lambda t: t.copy_(t.roll(1, 0)),
    "transposed": lambda t: t.copy_(t.T.clone()),
}


@pytest.mark.parametrize("device", ["cpu", "sim"])
@pytest.mark.parametrize("edit", EDITS)
def test_a_frozen_weight_that_is_edited_through_data_is_copied_again(edit, device):
    learn = make(lambda: net(nn.Linear(16, 64), nn.Linear(64, 64).requires_grad_(False), nn.Linear(64, 16)).to(device))
    weight = learn.model[5].weight
    first, before, rollback = learn.snapshot(), weights(learn), Rollback(learn)
    EDITS[edit](weight.data)
    edited = weights(learn)
    rollback.renew()
    weight.data.zero_()
    rollback.restore()
    assert not differing(edited, weights(learn))
    first.restore()
    assert not differing(before, weights(learn))


def test_a_renewed_rollback_follows_parts_that_come_and_go():
    learn = make()
    learn.model.scale, learn.model.stats = (dropped := torch.zeros(1)), {"sums": [torch.zeros(1)]}
    rollback = Rollback(learn)
    learn.model.scale, learn.model.extra = torch.ones(1), nn.Linear(1, 1)
    rollback.renew()
    learn.model.stats, before = {"sums": [torch.ones(1)]}, weights(learn)
    rollback.renew()
    for tensor in (dropped, learn.model.scale, learn.model.stats["sums"][0], learn.model.extra.bias):
        tensor.data.fill_(7)
    rollback.restore()
    assert [t.item() for t in (dropped, learn.model.scale, *learn.model.stats["sums"])] == [7, 1, 1]
    assert not differing(before, weights(learn))


@pytest.mark.parametrize("app", APPS)
def test_a_renewed_rollback_holds_what_a_new_one_would(app):
    def compare(cb):
        if not held:
            held.append(Rollback(learn))
        held[0].renew()
        renewed, new = held[0]._capture, Rollback(learn)._capture
        same.append((renewed.records.keys(), renewed.tensors.keys()) == (new.records.keys(), new.tensors.keys()))

    held, same = [], []
    learn = build(app, cbs=[Callback(after_epoch=compare)])
    learn.fit(3)
    assert same == [True, True, True]


def test_a_rollback_follows_edits_to_tables_and_arrays():
    learn = make()
    learn.model.pieces = pieces = {n: [n, {"seen": 0}] for n in range(3000)}
    learn.model.odds = odds = np.zeros(10_000)
    pieces[2500].append(scale := torch.ones(1))
    rollback = Rollback(learn)
    pieces[2000][1]["seen"], odds[9] = 1, 1
    rollback.renew()
    pieces[2000][1]["seen"], pieces["new"], odds[9], scale[0] = 2, [], 2, 2
    del pieces[5]
    rollback.restore()
    assert (pieces[2000], list(pieces), odds[9], scale.item()) == ([2000, {"seen": 1}], list(range(3000)), 1, 1)


class Remembers(nn.Module):
    "Keeps an activation of shape (32, 23) for the user to look at."

    def __init__(self, keep):
        super().__init__()
        self.down, self.up, self.keep = nn.Linear(16, 23), nn.Linear(23, 16), keep

    def forward(self, x):
        hidden = self.down(x)
        self.last = self.keep(hidden)
        return x + self.up(hidden)


@pytest.mark.parametrize("keep", [torch.clone, torch.detach, lambda t: [t]], ids=["result", "detached", "list"])
def test_activations_that_a_module_keeps_do_not_pile_up(keep):
    stock, guarded = (most_alive(make(lambda: net(Remembers(keep)), dl=ON_SIM, guard=on), (32, 23)) for on in (0, True))
    assert guarded <= stock + 1


def test_a_replaced_tensor_is_freed_and_still_comes_back():
    learn = make(lambda: net(Remembers(torch.detach)), dl=ON_SIM)
    learn.fit(1)
    old, values = weakref.ref(learn.model[4].last), learn.model[4].last.cpu()
    with learn.snapshot():
        learn.fit(1)
        assert old() is None
    assert learn.model[4].last.device.type == "sim" and learn.model[4].last.cpu().equal(values)


@pytest.mark.parametrize("epoch", [0, 1, 2])
def test_too_little_memory_is_a_warning_at_any_epoch(epoch, monkeypatch):
    def grow(cb):
        cb.learn.model.notes = torch.zeros(2000)
        if cb.epoch == epoch:
            monkeypatch.setattr(memory, "free_memory", lambda: 100)

    expected = make(guard=False)
    expected.fit(4)
    learn = make(cbs=[Callback(before_epoch=grow)])
    learn.fit(4)
    assert codes(learn) == {"cannot-restore"} and not differing(weights(expected), weights(learn))


def test_a_rollback_outlives_a_renewal_that_finds_no_memory(monkeypatch):
    learn = make()
    before, rollback = weights(learn), Rollback(learn)
    learn.fit(1)
    monkeypatch.setattr(memory, "free_memory", lambda: 100)
    with pytest.raises(GuardError, match="cannot-restore"):
        rollback.renew()
    rollback.restore()
    assert not differing(before, weights(learn))


V1 = {"limit_in_bytes": "5000", "usage_in_bytes": "4500", "stat": "cache 1\ntotal_cache 200"}
V2 = {"max": "5000", "current": "4500", "stat": "anon 1\nfile 200"}


@pytest.mark.parametrize(
    "membership, group, files",
    [
        ("0::/", "", V2),
        ("0::/user/job/step", "user/job", V2),
        ("5:cpu,cpuacct:/other\n4:memory:/slurm/job\n0::/", "memory/slurm/job", V1),
        ("4:memory:/docker/abc", "memory", V1),  # the container sees its own group as the root
    ],
    ids=["v2", "nested v2", "nested v1", "docker v1"],
)
def test_a_containers_limit(membership, group, files, tmp_path):
    texts = {"proc/meminfo": "MemAvailable: 900 kB\nSwapFree: 0 kB", "proc/self/cgroup": membership}
    for name, text in (texts | {f"sys/fs/cgroup/{group}/memory.{key}": text for key, text in files.items()}).items():
        (tmp_path / name).mk_write(text)
    assert memory.free_memory(tmp_path) == 700


def test_every_gpu_of_to_parallel_has_its_generator_kept(monkeypatch):
    states = {n: torch.tensor([n]) for n in range(3)}
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 3)
    monkeypatch.setattr(torch.cuda, "get_rng_state", lambda device: states[device.index])
    monkeypatch.setattr(torch.cuda, "set_rng_state", lambda state, device: states.update({device.index: state}))
    with make().add_cb(ParallelTrainer(None)).snapshot():
        states.update({n: torch.tensor([9]) for n in states})
    assert [state.item() for state in states.values()] == [0, 1, 2]
