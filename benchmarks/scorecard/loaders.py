"The ways in which users build `DataLoaders`, each from a `Data`."

from functools import partial
from typing import Any

import numpy as np
import torch
from fastai.collab import TabularCollab
from fastai.data.block import CategoryBlock, DataBlock, MultiCategoryBlock, RegressionBlock, TransformBlock
from fastai.data.core import DataLoaders
from fastai.data.load import DataLoader
from fastai.data.transforms import ColReader, Normalize
from fastai.tabular.core import Categorify, FillMissing, TabularPandas
from fastai.text.core import BaseTokenizer, Tokenizer
from fastai.text.data import TextBlock
from fastai.vision.data import ImageBlock, MaskBlock
from fastai.vision.gan import generate_noise

from .data import Data


def tensors(data: Data, bs: int = 32, column: bool = False, pytorch: bool = False) -> DataLoaders:
    "Pairs of tensors, in a plain loader. A single target has the shape [n], unless it is a `column`."
    x = torch.tensor(data.frame[data.inputs].to_numpy("float32"))
    if data.target == "class":
        y = torch.tensor(np.unique(data.frame[data.targets[0]], return_inverse=True)[1])
    else:
        y = torch.tensor(data.frame[data.targets or data.inputs].to_numpy("float32"))
        y = y if column else y.squeeze(1)
    train, valid = ([(x[i], y[i]) for i in part] for part in (data.train, data.valid))
    loader = torch.utils.data.DataLoader if pytorch else DataLoader
    return DataLoaders(loader(train, batch_size=bs, shuffle=data.shuffle, drop_last=True), loader(valid, batch_size=bs))


def target_block(data: Data) -> TransformBlock:
    if data.target == "labels":
        return MultiCategoryBlock(encoded=True, vocab=data.targets)
    return {"class": CategoryBlock, "numbers": RegressionBlock, "mask": MaskBlock, "input": ImageBlock}[data.target]()


def table(data: Data, bs: int = 32) -> DataLoaders:
    continuous = [name for name in data.inputs if name not in data.categories]
    if data.target == "input":  # an autoencoder
        targets = dict(y_names=continuous, y_block=RegressionBlock())
    else:
        targets = dict(y_names=data.targets, y_block=target_block(data))
    procs, splits = [Categorify, FillMissing, Normalize], (data.train, data.valid)
    rows = TabularPandas(data.frame, procs, list(data.categories), continuous, splits=splits, **targets)
    return rows.dataloaders(bs=bs, shuffle=data.shuffle)


def ratings(data: Data, bs: int = 64) -> DataLoaders:
    "What `CollabDataLoaders.from_df` builds, with a given split."
    targets = dict(y_names=data.targets, y_block=TransformBlock(), splits=(data.train, data.valid))
    return TabularCollab(data.frame, [Categorify], data.inputs, **targets).dataloaders(bs=bs, shuffle=data.shuffle)


def from_blocks(data: Data, items: Any, blocks: tuple, bs: int, workers: int = 0, **options: Any) -> DataLoaders:
    block = DataBlock(blocks, splitter=lambda _: (data.train, data.valid), **options)
    return block.dataloaders(items, bs=bs, num_workers=workers, shuffle=data.shuffle)


def image_files(data: Data, bs: int = 16, **options: Any) -> DataLoaders:
    "The items are paths, as from `get_image_files`."
    files = list(data.frame.file)
    labels = dict(zip(files, data.frame[data.targets[0]] if data.targets else files, strict=True))
    return from_blocks(data, files, (ImageBlock, target_block(data)), bs, get_y=labels.get, **options)


def image_table(data: Data, bs: int = 16, **options: Any) -> DataLoaders:
    "The items are a DataFrame's rows, as in `ImageDataLoaders.from_df`."
    getters = dict(get_x=ColReader("file"), get_y=ColReader(data.targets))
    return from_blocks(data, data.frame, (ImageBlock, target_block(data)), bs, **getters, **options)


def noise_and_images(data: Data) -> DataLoaders:
    scale = Normalize.from_stats([0.5] * 3, [0.5] * 3, cuda=False)
    options = dict(get_x=partial(generate_noise, size=8), batch_tfms=scale)
    return from_blocks(data, list(data.frame.file), (TransformBlock, ImageBlock), 8, **options)


def texts(data: Data) -> DataLoaders:
    words = TextBlock(Tokenizer(BaseTokenizer()), is_lm=not data.targets, seq_len=16, min_freq=2)
    if not data.targets:
        return from_blocks(data, data.frame, (words,), 8, get_x=ColReader("text"))
    return from_blocks(data, data.frame, (words, CategoryBlock), 8, get_x=ColReader("text"), get_y=ColReader("topic"))
