"The learners that are timed, on random data held in memory."

from collections.abc import Callable
from typing import Any

import fastai.callback.all  # noqa: F401
import numpy as np
import pandas as pd
import torch
from fastai.data.core import DataLoaders
from fastai.data.load import DataLoader
from fastai.learner import Learner
from fastai.losses import CrossEntropyLossFlat
from fastai.tabular.all import Categorify, FillMissing, Normalize, TabularDataLoaders, TabularModel, tabular_learner
from fastai.torch_core import set_seed
from fastai.vision.all import CategoryBlock, DataBlock, ImageBlock, imagenet_stats
from torchvision.models import resnet18

Build = Callable[..., Learner]


def _learner(model: torch.nn.Module, columns: list[torch.Tensor], bs: int, batches: int, **options: Any) -> Learner:
    "Rows are fetched one by one and collated, as fastai's loaders do. A fifth as many are kept for validation."
    rows = list(zip(*columns, strict=True))
    train = DataLoader(rows[: bs * batches], bs=bs, shuffle=True, drop_last=True)
    dls = DataLoaders(train, DataLoader(rows[bs * batches :], bs=bs))
    learn = Learner(dls, model, loss_func=CrossEntropyLossFlat(), **options)
    return learn


def small(batches: int = 100, width: int = 1, **options: Any) -> Learner:
    "fastai's tabular network: one category, 20 numbers, one hidden layer of 100."
    set_seed(0)
    n = 32 * (batches + batches // 5)
    numbers = torch.randn(n, 20)
    model = TabularModel([(10, 6)], 20, 2, [100 * width])
    return _learner(model, [torch.randint(10, (n, 1)), numbers, (numbers[:, 0] > 0).long()], 32, batches, **options)


def resnet(batches: int = 25, **options: Any) -> Learner:
    "ResNet-18 on 32 by 32 images."
    set_seed(0)
    n = 32 * (batches + batches // 5)
    labels = torch.randint(10, (n,))
    images = torch.randn(n, 3, 32, 32) + labels.view(n, 1, 1, 1) / 10
    return _learner(resnet18(num_classes=10), [images, labels], 32, batches, **options)


def random_table(n: int) -> pd.DataFrame:
    "Five categories, ten numbers and a label."
    rng = np.random.default_rng(0)
    columns = {f"kind {i}": rng.choice(list("abcdefgh"), n) for i in range(5)}
    columns |= {f"size {i}": rng.normal(100, 20, n) for i in range(10)}
    return pd.DataFrame(columns | {"label": rng.choice(["no", "yes"], n)})


def on_table(rows: pd.DataFrame, **options: Any) -> Learner:
    "`tabular_learner` with its defaults."
    dls = TabularDataLoaders.from_df(
        rows, procs=[Categorify, FillMissing, Normalize], cat_names=list(rows.filter(like="kind")), y_names="label"
    )
    return tabular_learner(dls, **options)


def random_images(n: int) -> list[np.ndarray]:
    return list(np.random.default_rng(0).integers(256, size=(n, 32, 32, 3), dtype=np.uint8))


def on_images(images: list[np.ndarray], **options: Any) -> Learner:
    "ResNet-18 behind fastai's transforms for images."
    normalize = Normalize.from_stats(*imagenet_stats)
    block = DataBlock(
        (ImageBlock, CategoryBlock([0, 1])), get_y=lambda image: int(image[0, 0, 0] % 2), batch_tfms=normalize
    )
    dls = block.dataloaders(images, bs=min(32, len(images) // 2), num_workers=0)
    return Learner(dls, resnet18(num_classes=2), **options)
