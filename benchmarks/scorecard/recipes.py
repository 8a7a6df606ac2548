"Training runs with nothing wrong in them. Many resemble a fault on purpose."

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import fastai.callback.all  # noqa: F401  (adds fit_one_cycle and the other schedules to Learner)
import numpy as np
import torch
import torch.nn.functional as F
from fastai import losses, metrics
from fastai.callback.mixup import CutMix, MixUp
from fastai.callback.tracker import EarlyStoppingCallback, ReduceLROnPlateau, SaveModelCallback
from fastai.callback.training import GradientAccumulation, GradientClip
from fastai.collab import collab_learner
from fastai.data.core import DataLoaders
from fastai.data.transforms import Normalize
from fastai.learner import Learner
from fastai.optimizer import SGD, OptimWrapper, RMSProp, ranger
from fastai.tabular.learner import tabular_learner
from fastai.text.learner import language_model_learner, text_classifier_learner
from fastai.text.models.awdlstm import AWD_LSTM, awd_lstm_clas_config, awd_lstm_lm_config
from fastai.vision.augment import RandomResizedCrop, Resize, aug_transforms
from fastai.vision.gan import GANLearner, basic_critic, basic_generator, gan_loss_from_func
from fastai.vision.learner import unet_learner, vision_learner
from torch import nn

from . import data, models
from .data import Data
from .loaders import image_files, image_table, noise_and_images, ratings, table, tensors, texts
from .models import CpuMixedPrecision, mlp, pixelwise, small_cnn

Loaders = Callable[..., DataLoaders]
Build = Callable[[DataLoaders], Learner]
Schedule = Callable[[Learner, int, Any], None]


def one_cycle(learn: Learner, epochs: int, lr: Any) -> None:
    learn.fit_one_cycle(epochs, lr)


def constant(learn: Learner, epochs: int, lr: Any) -> None:
    learn.fit(epochs, lr)


def flat_cos(learn: Learner, epochs: int, lr: Any) -> None:
    learn.fit_flat_cos(epochs, lr)


def fine_tune(learn: Learner, epochs: int, lr: Any) -> None:
    learn.fine_tune(epochs, lr)


def sgdr(learn: Learner, epochs: int, lr: Any) -> None:
    "Three cycles, each twice as long as the last, if there are epochs enough."
    cycles = 3 if epochs >= 7 else 1
    learn.fit_sgdr(cycles, epochs // (2**cycles - 1), lr)


def then_again(factor: float) -> Schedule:
    "Train until the model has converged, and then again at `factor` times the rate."

    def schedule(learn: Learner, epochs: int, lr: Any) -> None:
        learn.fit_one_cycle(epochs, lr)
        learn.fit_one_cycle(epochs, lr * factor)

    return schedule


@dataclass(frozen=True)
class Recipe:
    name: str
    kind: str
    data: Callable[[], Data]
    loaders: Loaders
    learner: Build
    epochs: int
    lr: float
    schedule: Schedule


RECIPES: dict[str, Recipe] = {}


def recipe(
    kind: str,
    name: str,
    data: Callable[[], Data],
    loaders: Loaders,
    epochs: int,
    lr: float = 1e-2,
    schedule: Schedule = one_cycle,
) -> Callable[[Build], Build]:
    "Declare a recipe. The function below it builds its learner."

    def declare(learner: Build) -> Build:
        RECIPES[learner.__name__] = Recipe(name, kind, data, loaders, learner, epochs, lr, schedule)
        return learner

    return declare


# Vision


def cnn(dls: DataLoaders, **options: Any) -> Learner:
    return vision_learner(dls, small_cnn, pretrained=False, lin_ftrs=[32], ps=0.1, **options)


def augmented(data: Data) -> DataLoaders:
    return image_files(data, batch_tfms=[*aug_transforms(do_flip=False), Normalize()])


@recipe("vision", "`vision_learner` with augmentation", data.digit_images, augmented, 4)
def vision(dls: DataLoaders) -> Learner:
    return cnn(dls, metrics=[metrics.accuracy, metrics.error_rate])


@recipe(
    "vision",
    "Pretrained timm ResNet-18",
    data.photo_patches,
    partial(image_files, item_tfms=Resize(32)),
    1,
    2e-3,
    fine_tune,
)
def pretrained(dls: DataLoaders) -> Learner:
    return vision_learner(dls, "resnet18.a1_in1k", metrics=metrics.error_rate)


@recipe(
    "vision",
    "Random crops, with a worker",
    data.photo_patches,
    partial(image_files, item_tfms=RandomResizedCrop(16), workers=1),
    2,
)
def crops(dls: DataLoaders) -> Learner:
    return cnn(dls, metrics=metrics.RocAucBinary())


@recipe("vision", "MixUp and label smoothing", data.digit_images, partial(image_files, bs=4), 11)
def mixup(dls: DataLoaders) -> Learner:
    return cnn(dls, loss_func=losses.LabelSmoothingCrossEntropy(), cbs=MixUp(), metrics=metrics.accuracy)


@recipe("vision", "CutMix and `ranger`, from a DataFrame", data.digit_images, image_table, 4, 3e-2, flat_cos)
def cutmix(dls: DataLoaders) -> Learner:
    return cnn(dls, opt_func=ranger, cbs=CutMix(), metrics=metrics.F1Score(average="macro"))


@recipe("vision", "Image regression with `y_range`", data.ink_amounts, image_files, 4)
def image_regression(dls: DataLoaders) -> Learner:
    return cnn(dls, y_range=(2, 6), metrics=metrics.rmse)


# Segmentation


def masks(data: Data) -> DataLoaders:
    return image_files(data, bs=8)


@recipe("segmentation", "`unet_learner`, three classes", partial(data.ink_masks, (60, 180)), masks, 2, 1e-2, fine_tune)
def unet(dls: DataLoaders) -> Learner:
    return unet_learner(dls, small_cnn, n_out=3, pretrained=False, metrics=metrics.DiceMulti())


@recipe("segmentation", "A void label of 255", partial(data.ink_masks, void=True), masks, 4, 3e-2)
def void_label(dls: DataLoaders) -> Learner:
    loss = losses.CrossEntropyLossFlat(axis=1, ignore_index=255)
    return Learner(dls, pixelwise(2), loss_func=loss, metrics=metrics.foreground_acc)


@recipe(
    "segmentation",
    "One channel under BCE, little foreground",
    partial(data.ink_masks, (250,)),
    partial(image_files, bs=2),
    13,
    5e-2,
)
def binary_masks(dls: DataLoaders) -> Learner:
    return Learner(dls, pixelwise(1), loss_func=losses.BCEWithLogitsLossFlat())


@recipe("segmentation", "The user's Dice and BCE loss", data.ink_masks, masks, 4, 3e-2)
def own_dice(dls: DataLoaders) -> Learner:
    return Learner(dls, pixelwise(1), loss_func=models.dice_and_bce)


@recipe("segmentation", "`DiceLoss`", data.ink_masks, masks, 4, 3e-2)
def dice(dls: DataLoaders) -> Learner:
    return Learner(dls, pixelwise(2), loss_func=losses.DiceLoss(), metrics=[metrics.Dice(), metrics.JaccardCoeff()])


# Multi-label and binary


@recipe("multi-label", "`vision_learner` on tagged images", data.tagged_images, image_table, 4)
def tagged_images(dls: DataLoaders) -> Learner:
    return cnn(dls, metrics=[partial(metrics.accuracy_multi, thresh=0.3), metrics.F1ScoreMulti()])


@recipe("multi-label", "`pos_weight`, and a gated model", data.digit_properties, tensors, 21)
def gated(dls: DataLoaders) -> Learner:
    loss = nn.BCEWithLogitsLoss(pos_weight=torch.tensor([1.0, 3.0, 5.0]))
    return Learner(dls, models.Gated(64, 3), loss_func=loss, metrics=metrics.accuracy_multi)


@recipe("multi-label", "MixUp under BCE", data.one_hot_digits, tensors, 21)
def mixup_under_bce(dls: DataLoaders) -> Learner:
    return Learner(dls, mlp(64, 10), loss_func=losses.BCEWithLogitsLossFlat(), cbs=MixUp())


@recipe("multi-label", "A sigmoid with `BCELoss`", data.benign_or_not, tensors, 3)
def sigmoid_with_bce(dls: DataLoaders) -> Learner:
    return Learner(dls, mlp(30, 1, nn.Sigmoid()), loss_func=losses.BCELossFlat())


@recipe("multi-label", "Soft labels", partial(data.benign_or_not, smoothing=0.2), partial(tensors, column=True), 15)
def soft_labels(dls: DataLoaders) -> Learner:
    return Learner(dls, mlp(30, 1), loss_func=F.binary_cross_entropy_with_logits)


# Tabular


@recipe("tabular", "`tabular_learner`, keeping the best epoch", data.tumours, table, 3)
def tabular(dls: DataLoaders) -> Learner:
    scores = [metrics.accuracy, metrics.RocAucBinary()]
    return tabular_learner(dls, [32, 16], metrics=scores, cbs=SaveModelCallback("accuracy"))


@recipe("tabular", "Missing values, and early stopping", data.wines, partial(table, bs=16), 10, 1e-2, constant)
def missing_values(dls: DataLoaders) -> Learner:
    return tabular_learner(dls, [16], metrics=metrics.error_rate, cbs=EarlyStoppingCallback("error_rate", patience=2))


@recipe("tabular", "Coarse categories, with chance duplicates", data.coarse_irises, partial(table, bs=16), 4)
def coarse(dls: DataLoaders) -> Learner:
    return tabular_learner(dls, [16], metrics=metrics.accuracy)


@recipe("tabular", "Targets in the hundreds, with `y_range`", data.patients, table, 19)
def large_targets(dls: DataLoaders) -> Learner:
    saver = SaveModelCallback("mae", comp=np.less)
    return tabular_learner(dls, [16], y_range=(25, 346), metrics=metrics.mae, cbs=saver)


@recipe("tabular", "Two targets, one close to an input", data.cholesterol, table, 3)
def two_targets(dls: DataLoaders) -> Learner:
    return tabular_learner(dls, [16], metrics=[metrics.rmse, metrics.R2Score()])


@recipe("tabular", "Rising prices, split by time", data.share_prices, partial(table, bs=64), 5, 5e-2)
def split_by_time(dls: DataLoaders) -> Learner:
    return tabular_learner(dls, [16], metrics=metrics.mae)


@recipe("tabular", "Float16 AMP, whose first steps overflow", data.tumours, table, 3)
def float16(dls: DataLoaders) -> Learner:
    return tabular_learner(dls, [16], metrics=metrics.accuracy, cbs=CpuMixedPrecision(init_scale=2.0**22))


@recipe("tabular", "The Titanic: missing ages and equal rows", data.passengers, table, 3)
def titanic(dls: DataLoaders) -> Learner:
    return tabular_learner(dls, [16], metrics=[metrics.accuracy, metrics.Precision()])


@recipe("tabular", "House prices: rare values and long tails", data.houses, table, 5, 3e-2)
def house_prices(dls: DataLoaders) -> Learner:
    return tabular_learner(dls, [16], y_range=(9, 14), metrics=metrics.exp_rmspe)


@recipe("tabular", "Prices in dollars, unscaled", data.diamonds, table, 16, 0.5)
def dollars(dls: DataLoaders) -> Learner:
    return tabular_learner(dls, [32], metrics=metrics.rmse)


# Collaborative filtering


@recipe("collab", "`collab_learner`, dot product", data.movie_ratings, ratings, 16, 2e-2)
def collab(dls: DataLoaders) -> Learner:
    return collab_learner(dls, n_factors=8, y_range=(0, 5.5), wd=0.1)


@recipe("collab", "Many ratings at the ends of `y_range`", data.pixel_ratings, ratings, 4, 5e-2)
def collab_at_the_ends(dls: DataLoaders) -> Learner:
    return collab_learner(dls, n_factors=8, y_range=(0, 5), metrics=metrics.rmse)


@recipe("collab", "`collab_learner`, neural", data.movie_ratings, ratings, 4, 2e-2)
def collab_network(dls: DataLoaders) -> Learner:
    return collab_learner(dls, use_nn=True, layers=[16], y_range=(0, 5.5))


# Text

SMALL_LSTM = dict(emb_sz=16, n_hid=16, n_layers=1)


@recipe("text", "`language_model_learner`", data.prose, texts, 3, 3e-2)
def language_model(dls: DataLoaders) -> Learner:
    scores = [metrics.accuracy, metrics.Perplexity()]
    return language_model_learner(dls, AWD_LSTM, awd_lstm_lm_config | SMALL_LSTM, pretrained=False, metrics=scores)


@recipe("text", "`text_classifier_learner`", data.topic_texts, texts, 3, 2e-2, fine_tune)
def text_classifier(dls: DataLoaders) -> Learner:
    config = awd_lstm_clas_config | SMALL_LSTM
    return text_classifier_learner(dls, AWD_LSTM, config=config, pretrained=False, metrics=metrics.accuracy)


# GANs


def images_to_imitate() -> Data:
    return data.unlabelled_images().without_validation()


def generator_and_critic() -> tuple[nn.Module, nn.Module]:
    return basic_generator(16, 3, in_sz=8, n_features=4), basic_critic(16, 3, n_features=4)


@recipe("GAN", "`GANLearner.wgan`", images_to_imitate, noise_and_images, 26, 2e-3, constant)
def wgan(dls: DataLoaders) -> Learner:
    return GANLearner.wgan(dls, *generator_and_critic(), opt_func=RMSProp, show_img=False, wd=0.0)


@recipe("GAN", "`GANLearner` under BCE, fitted twice", images_to_imitate, noise_and_images, 2, 5e-3, then_again(1))
def gan(dls: DataLoaders) -> Learner:
    both_losses = gan_loss_from_func(F.l1_loss, losses.BCEWithLogitsLossFlat(), weights_gen=(1.0, 0.1))
    return GANLearner(dls, *generator_and_critic(), *both_losses, show_img=False)


# Self-supervised


@recipe("self-supervised", "SimCLR", data.unlabelled_digits, tensors, 21)
def simclr(dls: DataLoaders) -> Learner:
    return Learner(dls, models.TwoViews(), loss_func=models.simclr)


@recipe("self-supervised", "SimSiam, a negative loss", data.unlabelled_digits, tensors, 21)
def simsiam(dls: DataLoaders) -> Learner:
    return Learner(dls, models.TwoViews(), loss_func=models.simsiam)


@recipe("self-supervised", "A variational autoencoder", data.unlabelled_digits, tensors, 5)
def variational(dls: DataLoaders) -> Learner:
    return Learner(dls, models.Variational(), loss_func=models.evidence_bound)


@recipe("self-supervised", "An image autoencoder that ends in a sigmoid", data.unlabelled_images, image_files, 4, 3e-2)
def image_autoencoder(dls: DataLoaders) -> Learner:
    return Learner(dls, pixelwise(3).append(nn.Sigmoid()), loss_func=losses.MSELossFlat())


@recipe("self-supervised", "A tabular autoencoder", data.unlabelled_wines, partial(table, bs=16), 4)
def tabular_autoencoder(dls: DataLoaders) -> Learner:
    return tabular_learner(dls, [8], n_out=13)


# Plain PyTorch models


def classifier(dls: DataLoaders, **options: Any) -> Learner:
    defaults = dict(loss_func=losses.CrossEntropyLossFlat(), metrics=metrics.accuracy)
    return Learner(dls, mlp(64, 10), **defaults | options)


@recipe("plain model", "Five steps at a low rate", data.digits, partial(tensors, bs=64), 1, 1e-4, constant)
def very_short(dls: DataLoaders) -> Learner:
    return classifier(dls)


@recipe("plain model", "SGDR with momentum", data.digits, tensors, 21, 0.3, sgdr)
def restarts(dls: DataLoaders) -> Learner:
    return classifier(dls, opt_func=partial(SGD, mom=0.9))


@recipe("plain model", "Converged, then fitted at a tiny rate", data.digits, tensors, 20, 3e-2, then_again(1e-5))
def converged(dls: DataLoaders) -> Learner:
    return classifier(dls)


@recipe("plain model", "Converged, then a second cycle with a bump", data.digits, tensors, 10, 5e-2, then_again(3))
def second_cycle(dls: DataLoaders) -> Learner:
    return classifier(dls)


@recipe("plain model", "Hard: half of the labels are random", data.noisy_digits, tensors, 21, 3e-3)
def noisy_labels(dls: DataLoaders) -> Learner:
    return classifier(dls, cbs=ReduceLROnPlateau(patience=3))


@recipe("plain model", "Imbalanced, with focal loss", data.rare_zeros, partial(tensors, bs=16), 5)
def imbalanced(dls: DataLoaders) -> Learner:
    return Learner(dls, mlp(64, 2), loss_func=losses.FocalLossFlat(), metrics=metrics.RocAucBinary())


@recipe("plain model", "PyTorch's loader, `AdamW` and `NLLLoss`", data.digits, partial(tensors, pytorch=True), 21)
def pytorch(dls: DataLoaders) -> Learner:
    optimizer = partial(OptimWrapper, opt=torch.optim.AdamW)
    return Learner(dls, mlp(64, 10, nn.LogSoftmax(1)), loss_func=nn.NLLLoss(), opt_func=optimizer)


@recipe("plain model", "Attention, with top-3 accuracy", data.digits, tensors, 5, 3e-2)
def attention(dls: DataLoaders) -> Learner:
    return Learner(dls, models.Attention(), loss_func=F.cross_entropy, metrics=partial(metrics.top_k_accuracy, k=3))


@recipe("plain model", "Bfloat16 AMP, accumulation and clipping", data.digits, partial(tensors, bs=8), 6)
def accumulation(dls: DataLoaders) -> Learner:
    return classifier(dls, cbs=[CpuMixedPrecision("bf16"), GradientAccumulation(64), GradientClip(1.0)])


@recipe("plain model", "One set for training and validation", lambda: all_for_both(data.digits()), tensors, 2)
def one_set(dls: DataLoaders) -> Learner:
    return classifier(dls)


def all_for_both(data: Data) -> Data:
    return replace(data, valid=data.train)


@recipe("plain model", "Hard: a noisy regression, under L1", data.scaled_patients, tensors, 19)
def noisy_regression(dls: DataLoaders) -> Learner:
    return Learner(dls, mlp(10, 1), loss_func=losses.L1LossFlat(), metrics=metrics.mae)


@recipe("plain model", "A time series, in order", data.price_windows, partial(tensors, column=True), 21)
def time_series(dls: DataLoaders) -> Learner:
    return Learner(dls, mlp(8, 1), loss_func=nn.MSELoss())


@recipe("plain model", "Quantile regression", data.scaled_patients, partial(tensors, column=True), 4)
def quantiles(dls: DataLoaders) -> Learner:
    return Learner(dls, mlp(10, 3), loss_func=models.pinball)


@recipe("plain model", "Pairwise ranking", data.scaled_patients, tensors, 4)
def ranking(dls: DataLoaders) -> Learner:
    return Learner(dls, mlp(10, 1), loss_func=models.ranking)


@recipe("plain model", "A Gaussian likelihood", data.scaled_patients, tensors, 19)
def likelihood(dls: DataLoaders) -> Learner:
    return Learner(dls, mlp(10, 2), loss_func=models.gaussian)
