"Small models and losses, as users write them, for the recipes that none of fastai's learners covers."

from typing import Any

import torch
import torch.nn.functional as F
from fastai.callback.fp16 import MixedPrecision
from torch import Tensor, nn


def mlp(n_in: int, n_out: int, *last: nn.Module) -> nn.Sequential:
    return nn.Sequential(nn.Linear(n_in, 32), nn.ReLU(), nn.Linear(32, n_out), *last)


def small_cnn(**_: Any) -> nn.Sequential:
    "An architecture for `vision_learner` and `unet_learner`, which cut it at the pooling layer."
    blocks = [nn.Sequential(nn.Conv2d(a, b, 3, 2, 1), nn.BatchNorm2d(b), nn.ReLU()) for a, b in ((3, 8), (8, 16))]
    return nn.Sequential(*blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, 10))


def pixelwise(n_out: int) -> nn.Sequential:
    return nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), nn.ReLU(), nn.Conv2d(8, n_out, 1))


class Attention(nn.Module):
    "Its softmax is the last module to be defined, and not the last to run."

    def __init__(self) -> None:
        super().__init__()
        self.embed, self.score, self.head = nn.Linear(16, 32), nn.Linear(32, 1), nn.Linear(32, 10)
        self.softmax = nn.Softmax(1)

    def forward(self, x: Tensor) -> Tensor:
        parts = self.embed(x.view(-1, 4, 16)).tanh()
        return self.head((self.softmax(self.score(parts)) * parts).sum(1))


class Gated(nn.Module):
    "A sigmoid is its last nonlinear step, and its outputs are still raw scores."

    def __init__(self, n_in: int, n_out: int) -> None:
        super().__init__()
        self.scores, self.gate = mlp(n_in, n_out), nn.Sequential(nn.Linear(n_in, n_out), nn.Sigmoid())

    def forward(self, x: Tensor) -> Tensor:
        return self.scores(x) * self.gate(x)


class TwoViews(nn.Module):
    "Encodes two noisy views of each row, and predicts each code from itself."

    def __init__(self) -> None:
        super().__init__()
        self.encoder, self.predictor = mlp(64, 16, nn.BatchNorm1d(16)), mlp(16, 16)

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        codes = self.encoder(torch.cat([x + torch.randn_like(x) / 10, x + torch.randn_like(x) / 10]))
        return codes, self.predictor(codes)


class Variational(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.encoder, self.decoder = mlp(64, 8), mlp(4, 64)

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        mean, log_variance = self.encoder(x).chunk(2, 1)
        return self.decoder(mean + torch.randn_like(mean) * (log_variance / 2).exp()), mean, log_variance


def evidence_bound(outputs: tuple[Tensor, Tensor, Tensor], y: Tensor) -> Tensor:
    pixels, mean, log_variance = outputs
    divergence = (mean**2 + log_variance.exp() - 1 - log_variance).sum() / 2
    return (F.binary_cross_entropy_with_logits(pixels, y, reduction="sum") + divergence) / len(y)


def simclr(outputs: tuple[Tensor, Tensor], y: Tensor) -> Tensor:
    codes = F.normalize(outputs[1])
    similarity = (codes @ codes.T / 0.2).fill_diagonal_(-torch.inf)
    return F.cross_entropy(similarity, torch.arange(len(codes)).roll(len(y)))


def simsiam(outputs: tuple[Tensor, Tensor], y: Tensor) -> Tensor:
    "It starts near 0, and falls to -1."
    codes, predictions = outputs
    return -F.cosine_similarity(predictions, codes.detach().roll(len(y), 0)).mean()


def pinball(pred: Tensor, y: Tensor) -> Tensor:
    "Three quantiles: [n, 1] targets broadcast against [n, 3] predictions on purpose."
    levels, error = torch.tensor([0.1, 0.5, 0.9]), y - pred
    return torch.maximum(levels * error, (levels - 1) * error).mean()


def ranking(pred: Tensor, y: Tensor) -> Tensor:
    "[n, 1] scores and [n] targets make an [n, n] matrix on purpose."
    return F.softplus(-(pred - pred.T) * (y[:, None] - y).sign()).mean()


def gaussian(pred: Tensor, y: Tensor) -> Tensor:
    "The likelihood of a predicted mean and variance. It crosses zero."
    return F.gaussian_nll_loss(pred[:, 0], y, F.softplus(pred[:, 1]) + 0.01)


def dice_and_bce(pred: Tensor, mask: Tensor) -> Tensor:
    scores, mask = pred.as_subclass(Tensor)[:, 0], mask.as_subclass(Tensor).float()
    dice = 2 * (scores.sigmoid() * mask).sum() / (scores.sigmoid().sum() + mask.sum())
    return 1 - dice + F.binary_cross_entropy_with_logits(scores, mask)


class CpuMixedPrecision(MixedPrecision):
    "fastai's callback with the CPU's autocast and scaler. The original does nothing without CUDA."

    def before_fit(self) -> None:
        half = self.amp_mode.value == "fp16"
        self.autocast, self.scales = torch.autocast("cpu", torch.float16 if half else torch.bfloat16), []
        self.learn.scaler = torch.amp.GradScaler("cpu", enabled=half, **self.kwargs)
