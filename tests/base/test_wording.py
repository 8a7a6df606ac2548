"Upstream really says each thing in the table of wordings. A failure here names the message that a release has changed."

import io
import os
import subprocess
import sys
import zipfile

import pytest
import torch
import torch.nn.functional as F
from fastai.callback.core import Callback
from fastai.data.transforms import Categorize
from fastai.losses import NoneReduce
from fastai.test_utils import synth_learner
from torch import nn, ones
from torch.distributions import Bernoulli, Normal

from fastai_guard._core.base.errors import Wording, error_text, is_out_of_memory, says

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="only a CUDA device can raise this")
needs_mps = pytest.mark.skipif(not torch.backends.mps.is_available(), reason="only MPS can raise this")
NAN = torch.full((2,), torch.nan)


def labels(*values):
    return torch.tensor(values)


def fit_with(loss_func):
    learn = synth_learner()
    learn.loss_func = loss_func
    with learn.no_logging():
        learn.fit(1)


def step_without_gradients():
    scaler = torch.amp.GradScaler("cpu")
    scaler.scale(ones(()))
    scaler.step(torch.optim.SGD([nn.Parameter(ones(1))]))


def loss_for_each_row():
    with NoneReduce(lambda pred, y: pred) as loss:
        loss(ones(1), ones(1))


class Fatal(torch.utils.data.Dataset):
    "Ends the worker process that reads it."

    def __len__(self):
        return 1

    def __getitem__(self, n):
        os._exit(1)


def load_without(part):
    "Load a saved file from which `part` has been removed."
    saved, damaged = io.BytesIO(), io.BytesIO()
    torch.save(ones(4), saved)
    with zipfile.ZipFile(saved) as source, zipfile.ZipFile(damaged, "w") as target:
        for name in source.namelist():
            if not name.endswith(part):
                target.writestr(name, source.read(name))
    torch.load(io.BytesIO(damaged.getvalue()))


class FailingDisk(io.BytesIO):
    "Gives no bytes once it has been told to fail."

    fails = False

    def readinto(self, buffer):
        return 0 if self.fails else super().readinto(buffer)

    def read(self, size=-1):
        return b"" if self.fails else super().read(size)


def load_from_failing_disk():
    torch.save(ones(4), disk := FailingDisk())
    disk.seek(0)
    reader, disk.fails = torch._C.PyTorchFileReader(disk), True
    reader.get_record("data.pkl")


def under_autocast(function, *tensors):
    with torch.autocast("cuda"):
        function(*(t.cuda() for t in tensors))


ON_THE_CPU = {
    Wording.DEVICES: [lambda: ones(2) + ones(2, device="meta")],
    Wording.TYPES: [
        lambda: nn.Linear(2, 2)(ones(1, 2).double()),
        lambda: nn.Conv1d(1, 1, 1)(ones(1, 1, 2).double()),
        lambda: nn.LayerNorm(2)(ones(1, 2).double()),
        lambda: nn.LSTM(2, 2)(ones(1, 1, 2).double()),
        lambda: nn.Embedding(2, 2)(ones(1)),
        lambda: F.cross_entropy(ones(1, 2), ones(1)),
        lambda: F.cross_entropy(ones(1, 2), ones(1, 2).long()),
        lambda: F.cross_entropy(ones(1, 2).long(), labels(0)),
        lambda: F.binary_cross_entropy(ones(1), labels(1)),
        lambda: F.binary_cross_entropy_with_logits(ones(1), labels(1)),
        lambda: ones(1) - ones(1).bool(),
    ],
    Wording.SHAPES: [
        lambda: nn.Linear(2, 2)(ones(1, 3)),
        lambda: nn.Conv2d(3, 1, 1)(ones(1, 2, 4, 4)),
        lambda: nn.Conv2d(3, 1, 1)(ones(4, 4)),
        lambda: nn.BatchNorm1d(2)(ones(4, 3)),
        lambda: nn.InstanceNorm2d(1)(ones(2, 1, 1, 1)),
        lambda: nn.LayerNorm(2)(ones(1, 3)),
        lambda: nn.LSTM(2, 2)(ones(1, 1, 3)),
        lambda: nn.MultiheadAttention(2, 1)(*[ones(1, 1, 3)] * 3),
        lambda: F.cross_entropy(ones(2, 2), labels(0, 0, 0)),
        lambda: F.cross_entropy(ones(2, 2), ones(2, 1).long()),
        lambda: F.cross_entropy(ones(2, 2, 4, 4), labels(0, 0)),
        lambda: F.binary_cross_entropy_with_logits(ones(2, 1), ones(2)),
        lambda: ones(2) + ones(3),
        lambda: ones(2, 1).add_(ones(2, 2)),
        lambda: ones(4).view(-1, 3),
        lambda: ones(4).sum(1),
        lambda: torch.cat([ones(1, 2), ones(1, 3)]),
        lambda: torch.cat([ones(1, 2), ones(2)]),
        lambda: torch.stack([ones(2), ones(3)]),
    ],
    Wording.INDEX: [
        lambda: F.cross_entropy(ones(1, 2), labels(5)),
        lambda: nn.Embedding(2, 2)(labels(5)),
        lambda: nn.EmbeddingBag(2, 2)(labels([5])),
        lambda: F.one_hot(labels(5), 2),
        lambda: ones(2)[labels(5)],
    ],
    Wording.BATCH_OF_ONE: [lambda: nn.BatchNorm1d(2)(ones(1, 2))],
    Wording.DISTRIBUTION: [lambda: Normal(0, -1), lambda: Bernoulli(0.5).log_prob(ones(1) * 2)],
    Wording.CONVOLUTION_TYPES: [lambda: nn.Conv2d(1, 1, 1)(ones(1, 1, 2, 2).double())],
    Wording.INPUT_TOO_SMALL: [lambda: nn.Conv2d(1, 1, 3)(ones(1, 1, 2, 2)), lambda: nn.MaxPool2d(2)(ones(1, 1, 1, 1))],
    Wording.CLASS_WEIGHTS: [lambda: F.cross_entropy(ones(1, 2), labels(0), ones(3))],
    Wording.NAMED_INDEX: [lambda: F.nll_loss(ones(1, 2), labels(-5)), lambda: ones(2).gather(0, labels(5))],
    Wording.MET_NAN: [lambda: Normal(NAN, 1), lambda: torch.multinomial(NAN, 1)],
    Wording.NOT_A_PROBABILITY: [
        lambda: F.binary_cross_entropy(NAN, ones(2)),
        lambda: F.binary_cross_entropy(ones(2), ones(2) * 2),
    ],
    Wording.CALLBACK_PREAMBLE: [lambda: Callback(before_fit=lambda cb: 1 / 0)("before_fit")],
    Wording.NO_INF_CHECKS: [step_without_gradients],
    Wording.LOSS_NOT_A_TENSOR: [lambda: fit_with(lambda pred, y: 1.0)],
    Wording.LOSS_NOT_REDUCED: [lambda: fit_with(nn.MSELoss(reduction="none"))],
    Wording.NO_REDUCTION_ARGUMENT: [loss_for_each_row],
    Wording.POSITIONAL_ARGUMENTS: [lambda: nn.ReLU()(ones(1), ones(1)), lambda: nn.ReLU()()],
    Wording.UNKNOWN_LABEL: [lambda: Categorize(vocab=["cat"])("dog")],
    Wording.WORKER_DIED: [lambda: list(torch.utils.data.DataLoader(Fatal(), num_workers=1))],
    Wording.HOST_MEMORY: [lambda: torch.empty(2**60, dtype=torch.uint8)],
    Wording.ZIP_READER: [lambda: load_without("data.pkl"), lambda: torch.load(io.BytesIO(b"PK\x03\x04" + bytes(99)))],
    Wording.READ_FAILED: [load_from_failing_disk],
}
ON_A_GPU = {
    Wording.DEVICES: [lambda: ones(2) + ones(2).cuda(), lambda: nn.Linear(2, 2).cuda()(ones(1, 2))],
    Wording.CONVOLUTION_TYPES: [lambda: nn.Conv2d(1, 1, 1, bias=False)(ones(1, 1, 2, 2).cuda())],
    Wording.UNSAFE_TO_AUTOCAST: [lambda: under_autocast(F.binary_cross_entropy, ones(1), ones(1))],
    Wording.DEVICE_MEMORY: [lambda: torch.empty(2**45, dtype=torch.uint8, device="cuda")],
}
ON_MPS = {
    Wording.DEVICES: [lambda: nn.Linear(2, 2)(ones(1, 2, device="mps"))],
    Wording.TYPES: [lambda: nn.Linear(2, 2).to("mps")(ones(1, 2, device="mps").long())],
    Wording.NO_FLOAT64: [lambda: ones(1).double().to("mps")],
    Wording.DEVICE_MEMORY: [lambda: torch.empty(2**45, dtype=torch.uint8, device="mps")],
}


def cases(table, marks=()):
    return [
        pytest.param(wording, call, id=f"{wording.name}-{n}", marks=marks)
        for wording, calls in table.items()
        for n, call in enumerate(calls)
    ]


@pytest.mark.parametrize("wording, call", cases(ON_THE_CPU) + cases(ON_A_GPU, needs_cuda) + cases(ON_MPS, needs_mps))
def test_upstream_says_it(wording, call):
    with pytest.raises(Exception) as caught:
        call()
    assert says(caught.value, wording), str(caught.value)
    assert is_out_of_memory(caught.value) == (wording is Wording.DEVICE_MEMORY)


@needs_cuda
def test_a_kernel_asserts():
    "Nothing in a process can use the GPU after this, so it has a process of its own."
    code = "import torch; torch.nn.Embedding(2, 2).cuda()(torch.tensor([5]).cuda()); torch.cuda.synchronize()"
    stderr = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=300).stderr
    assert says(RuntimeError(stderr.partition("Traceback")[2]), Wording.DEVICE_ASSERT), stderr


def test_every_wording_is_raised_here():
    assert {*ON_THE_CPU, *ON_A_GPU, *ON_MPS, Wording.DEVICE_ASSERT} == set(Wording)
    assert len(Wording) == len(Wording.__members__)


def test_an_error_is_quoted_on_one_short_line():
    assert error_text(ValueError("two\n\tlines")) == "ValueError: two lines"
    assert len(error_text(ValueError("x" * 10_000))) < 400
