"The device and AMP behaviour on each accelerator that this machine has. Real kernels are not compared bit for bit."

import math

import pytest
import torch
from fastai.callback.training import GradientClip
from kit import (
    codes,
    differing,
    every_optimizer,
    fails_with,
    make,
    net,
    nonfinite,
    raise_once,
    weights,
    with_cell,
    with_label,
)

from fastai_guard import CheckpointCB

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device")
needs_mps = pytest.mark.skipif(not torch.backends.mps.is_available(), reason="no MPS device")
every_device = pytest.mark.parametrize(
    "device", ["sim", pytest.param("cuda", marks=needs_cuda), pytest.param("mps", marks=needs_mps)]
)


@every_device
@every_optimizer
def test_sweep_load_and_restore_with_loaders_that_name_no_device(device, opt_func):
    learn = make(lambda: net().to(device), opt_func=opt_func)
    for _ in range(2):
        before = weights(learn)
        learn.lr_find(num_it=24, show_plot=False)
        assert not differing(before, weights(learn))
        learn.fit_one_cycle(1)
        with learn.snapshot():
            learn.load(learn.save("stage1").stem).fit(1)
    assert {p.device.type for p in learn.model.parameters()} == {device}


@every_device
def test_a_snapshot_holds_the_devices_generator(device):
    learn = make(dl=dict(device=device))
    with learn.snapshot():
        first = torch.rand(4, device=device)
    assert torch.rand(4, device=device).equal(first)


@every_device
def test_a_bad_label_leaves_the_process_usable(device):
    with fails_with("target-out-of-range", "255"):
        make(xy=with_label(255), dl=dict(device=device)).fit(1)
    assert torch.ones(2, device=device).sum().item() == 2


@every_device
def test_a_bad_batch_and_a_resume(device):
    def script(*cbs):
        learn = make(xy=with_cell(math.nan), dl=dict(device=device), cbs=cbs)
        learn.fit(2)
        return weights(learn)

    with pytest.raises(SystemExit):
        script(CheckpointCB("run", every_steps=3), raise_once("before_batch", 11, SystemExit()))
    torch.testing.assert_close(script(CheckpointCB("run")), script())


@needs_cuda
@pytest.mark.parametrize("precision", ["to_fp16", "to_bf16"])
def test_mixed_precision(precision):
    learn = getattr(make(xy=with_cell(math.nan), dl=dict(device="cuda"), cbs=[GradientClip()]), precision)()
    with pytest.raises(KeyboardInterrupt):
        learn.fit(1, cbs=raise_once("after_pred", 2, KeyboardInterrupt()))
    assert not torch.is_autocast_enabled("cuda")
    learn.fit(6, 3e-2)
    assert codes(learn) == {"nonfinite-input"} and not nonfinite(learn) and learn.recorder.values[-1][1] < 1
