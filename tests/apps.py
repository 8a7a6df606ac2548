"A tiny learner for each of fastai's applications, and a way to compare all of two learners' state."

import random
from functools import partial

import numpy as np
import pandas as pd
import torch
from fastai.callback.progress import ProgressCallback
from fastai.collab import CollabDataLoaders, collab_learner
from fastai.data.block import CategoryBlock, DataBlock, TransformBlock
from fastai.data.core import DataLoaders, Datasets
from fastai.data.transforms import Categorize, IndexSplitter, Normalize
from fastai.learner import Learner
from fastai.losses import CrossEntropyLossFlat
from fastai.tabular.core import Categorify, FillMissing
from fastai.tabular.data import TabularDataLoaders
from fastai.tabular.learner import tabular_learner
from fastai.text.data import LMDataLoader, Numericalize, SortedDL, pad_input_chunk
from fastai.text.learner import language_model_learner, text_classifier_learner
from fastai.text.models.awdlstm import AWD_LSTM, awd_lstm_clas_config, awd_lstm_lm_config
from fastai.torch_core import set_seed
from fastai.vision.augment import Brightness, FlipItem, Rotate
from fastai.vision.data import ImageBlock, MaskBlock
from fastai.vision.gan import GANLearner, basic_critic, basic_generator, generate_noise
from fastai.vision.learner import unet_learner, vision_learner
from fastcore.basics import noop
from kit import body_and_head, data, net, weights
from torch import nn

from fastai_guard import GuardCB
from fastai_guard._core.state.optimizers import copy_hypers, held, history, slow_weights

X, Y = data()
SPLIT = IndexSplitter(range(40, 48))


def picture(n):
    return (X[n].view(8, 8, 1).expand(8, 8, 3) * 255).byte().numpy()


def mask(n):
    return (X[n].view(8, 8) > 0.5).byte().numpy()


def digit(n):
    return int(Y[n]) % 3


def body(**_):
    def block(a, b):
        return nn.Sequential(nn.Conv2d(a, b, 3, 2, 1), nn.BatchNorm2d(b), nn.ReLU())

    return nn.Sequential(block(3, 8), block(8, 16), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, 3))


def images(second, get_y, workers=0, **options):
    block = DataBlock((ImageBlock, second), get_x=picture, get_y=get_y, splitter=SPLIT, **options)
    return block.dataloaders(list(range(48)), bs=8, num_workers=workers)


def vision(workers=0, **kwargs):
    tfms = dict(item_tfms=FlipItem(), batch_tfms=[Rotate(), Brightness(), Normalize()])
    return vision_learner(images(CategoryBlock, digit, workers, **tfms), body, pretrained=False, **kwargs)


def unet(**kwargs):
    return unet_learner(
        images(MaskBlock(["ink", "paper"]), mask, item_tfms=FlipItem()), body, pretrained=False, **kwargs
    )


def gan(**kwargs):
    noise = partial(generate_noise, size=8)
    block = DataBlock((TransformBlock, ImageBlock), get_x=noise, get_y=picture, splitter=IndexSplitter([]))
    generator, critic = basic_generator(8, 3, in_sz=8, n_features=8), basic_critic(8, 3, n_features=8)
    dls = block.dataloaders(list(range(40)), bs=8, num_workers=0)
    return GANLearner.wgan(dls, generator, critic, switcher=None, show_img=False, **kwargs)


def table():
    columns = dict(
        a=X[:48, 20].numpy(), b=X[:48, 30].numpy(), ink=(X[:48, 36] > 0.5).numpy(), y=[str(digit(n)) for n in range(48)]
    )
    return pd.DataFrame(columns)


def tabular(frame=None, procs=(Categorify, FillMissing, Normalize), **kwargs):
    names = dict(cat_names=["ink"], cont_names=["a", "b"], y_names="y", valid_idx=range(40, 48))
    dls = TabularDataLoaders.from_df(table() if frame is None else frame, procs=list(procs), bs=8, **names)
    return tabular_learner(dls, layers=[8], config=dict(ps=0.1), **kwargs)


def collab(**kwargs):
    ratings = pd.DataFrame(dict(user=np.arange(50) % 5, item=np.arange(50) % 7, rating=Y[:50].numpy() / 2))
    return collab_learner(CollabDataLoaders.from_df(ratings, bs=8, seed=0), n_factors=4, y_range=(0, 5), **kwargs)


def words(n):
    return [f"w{int(value * 8)}" for value in X[n, : 6 + n % 5]]


def small(config):
    return config | dict(emb_sz=8, n_hid=8, n_layers=2)


def language_model(**kwargs):
    dsets = Datasets(range(48), [[words, Numericalize(min_freq=1)]], splits=SPLIT(range(48)), dl_type=LMDataLoader)
    dls = dsets.dataloaders(bs=8, seq_len=8, num_workers=0)
    return language_model_learner(dls, AWD_LSTM, config=small(awd_lstm_lm_config), pretrained=False, **kwargs)


def text_classifier(**kwargs):
    tfms = [[words, Numericalize(min_freq=1)], [digit, Categorize()]]
    dsets = Datasets(range(48), tfms, splits=SPLIT(range(48)), dl_type=SortedDL)
    dls = dsets.dataloaders(bs=8, before_batch=pad_input_chunk, num_workers=0)
    return text_classifier_learner(dls, AWD_LSTM, config=small(awd_lstm_clas_config), pretrained=False, **kwargs)


class Jittered(torch.utils.data.Dataset):
    "Augments from a generator of its own."

    def __init__(self, rows):
        self.rows, self.rng = list(rows), np.random.default_rng(0)

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, n):
        return X[self.rows[n]] + self.rng.normal(0, 0.05) + random.random() / 20, Y[self.rows[n]]


def pytorch(workers=0, own_generator=False, **kwargs):
    generator = torch.Generator().manual_seed(1) if own_generator else None
    train = torch.utils.data.DataLoader(Jittered(range(40)), 8, shuffle=True, num_workers=workers, generator=generator)
    dls = DataLoaders(train, torch.utils.data.DataLoader(Jittered(range(40, 48)), 8))
    return Learner(dls, net(), loss_func=CrossEntropyLossFlat(), splitter=body_and_head, **kwargs)


APPS = {f.__name__: f for f in (vision, unet, gan, tabular, collab, language_model, text_classifier, pytorch)}


def build(app, guard=False, cbs=(), **kwargs):
    "A quiet, seeded learner with about five training batches an epoch."
    set_seed(0)
    learn = APPS[app](**kwargs)
    learn.add_cbs([GuardCB()] * guard + list(cbs)).remove_cb(ProgressCallback)
    learn.logger = noop
    return learn


def recipe(app, learn):
    "The application's usual way to train."
    if app == "gan":
        learn.fit(1, 2e-4, wd=0.0)
        learn.fit(2, 2e-4, wd=0.0)
    elif app in ("tabular", "collab"):
        learn.fit_one_cycle(3, 1e-2)
    else:
        learn.fine_tune(2, 1e-2)


def state(learn):
    "The weights, the optimizer's state and the Recorder's history, in a form that `==` compares bit for bit."

    def plain(value):
        if isinstance(value, torch.Tensor):
            return value.detach().cpu().as_subclass(torch.Tensor).reshape(-1).view(torch.uint8).tolist()
        if isinstance(value, dict):
            return {key: plain(item) for key, item in value.items()}
        return [plain(item) for item in value] if hasattr(value, "__len__") and not isinstance(value, str) else value

    recorded = {name: vars(learn.recorder).get(name) for name in ("losses", "lrs", "values")}
    optimizer = learn.opt and [[history(learn.opt, p) for p in held(learn.opt)], slow_weights(learn.opt)]
    return plain({"weights": weights(learn), "optimizer": optimizer, "hypers": copy_hypers(learn.opt), **recorded})
