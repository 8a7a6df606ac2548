"Random sequences of what users do, held against the four promises."

import math
import random
import signal

import pytest
import simdevice
import torch
from apps import state
from fastai.callback.core import Callback
from fastai.callback.mixup import MixUp
from fastai.callback.training import GradientAccumulation, GradientClip
from fastai.losses import CrossEntropyLossFlat
from fastai.optimizer import Adam, ranger
from kit import AdamW, body_and_head, make, nonfinite, once

from fastai_guard import GuardCB, GuardError

DEVICES = ["cpu", *["sim"] * simdevice.AVAILABLE]
EVENTS = """before_fit before_epoch before_train before_batch after_pred after_loss before_backward after_backward
before_step after_step after_batch after_train before_validate after_validate after_epoch after_fit""".split()


def interrupter(rng):
    def interrupt(how=rng.choice(["signal", "exception", "error"])):  # noqa: B008
        if how == "signal":
            signal.raise_signal(signal.SIGINT)
        else:
            raise KeyboardInterrupt if how == "exception" else OSError("stop")

    event = rng.choice(EVENTS)
    return once(
        event, 0 if EVENTS.index(event) < 3 else 4 if EVENTS.index(event) > 10 else rng.randint(1, 3), interrupt
    )


def spoiler(rng):
    step = rng.randrange(4)

    def spoil(cb):
        if cb.training and cb.train_iter == step:
            cb.learn.xb = (cb.x * math.nan,)

    return Callback(before_batch=spoil)


def survive(call):
    try:
        call()
    except (KeyboardInterrupt, OSError):
        pass


def fit(learn, rng, **options):
    getattr(learn, rng.choice(["fit", "fit_one_cycle", "fit_flat_cos"]))(1, 1e-2, **options)


def bad_batch(learn, rng):
    learn.guard.findings.clear()
    fit(learn, rng, cbs=spoiler(rng))
    assert "nonfinite-input" in {f.code for f in learn.guard.findings}


def diverge(learn, rng):
    with pytest.raises(GuardError, match="diverged"):
        learn.fit(1, cbs=once("after_batch", 1, lambda: learn.model[-1].bias.data.fill_(math.inf)))


def excursion(learn, rng):
    with learn.snapshot():
        rng.choice([learn.freeze, learn.unfreeze])()
        survive(lambda: fit(learn, rng, cbs=rng.choice([interrupter, spoiler])(rng)))


def sweep(learn, rng):
    cbs = [rng.choice([interrupter, spoiler, lambda rng: Callback()])(rng)]
    survive(lambda: learn.safe_lr_find(num_it=12, stop_div=False, suggest_funcs=None, show_plot=False, cbs=cbs))


SOUND = [fit, fit, lambda learn, rng: learn.unfreeze(), lambda learn, rng: learn.load(learn.save("m").stem)]
ROUGH = [
    bad_batch,
    diverge,
    lambda learn, rng: survive(lambda: fit(learn, rng, cbs=interrupter(rng))),
    lambda learn, rng: learn.freeze(),
    lambda learn, rng: learn.load(learn.save("w", with_opt=False).stem, with_opt=False),
]
TRACELESS = [sweep, excursion, lambda learn, rng: learn.diagnose()]


def recover_from(learn, rng):
    "A fit that a guard of its own brings to the end, though its weights are wrecked on the way."
    wreck = once("after_batch", 6, lambda: learn.model[-1].bias.data.fill_(math.inf))
    guard = GuardCB(recover=True)
    learn.fit_one_cycle(3, 1e-2, cbs=[guard, wreck])
    assert ("diverged", "repaired") in [(f.code, f.severity) for f in guard.findings]
    assert (len(learn.recorder.values), len(learn.recorder.losses)) == (3, 12)


def play(seed, actions, guard, detours):
    "The state after each of eight actions. With `detours`, traceless ones and device moves come between."
    rng, other = random.Random(seed), random.Random(-seed)
    company = rng.sample([GradientAccumulation(64), GradientClip()], rng.randrange(3)) + [MixUp()] * rng.randrange(2)
    options = dict(opt_func=rng.choice([Adam, ranger, AdamW]), loss_func=CrossEntropyLossFlat(), dl=dict(n_train=128))
    learn, states = make(guard=guard, cbs=company, splitter=body_and_head, **options), []
    for _ in range(8):
        rng.choice(actions)(learn, rng)
        states.append(state(learn))
        assert not nonfinite(learn) and not torch.is_autocast_enabled("cpu") and learn.loss_func is options["loss_func"]
        if detours:
            other.choice([*TRACELESS, lambda learn, rng: learn.dls.to(rng.choice(DEVICES))])(learn, other)
    return states


@pytest.mark.parametrize("seed", range(1, 9))
def test_a_sound_sequence_equals_stock(seed):
    assert play(seed, SOUND, guard=True, detours=True) == play(seed, SOUND, guard=False, detours=False)


@pytest.mark.parametrize("seed", range(1, 25))
def test_detours_change_nothing_in_a_rough_sequence(seed):
    assert play(seed, SOUND + ROUGH * 2, guard=True, detours=True) == play(
        seed, SOUND + ROUGH * 2, guard=True, detours=False
    )


@pytest.mark.parametrize("seed", range(25, 28))
def test_recovery_changes_nothing_in_a_sound_sequence(seed):
    assert play(seed, SOUND, guard=dict(recover=True), detours=True) == play(seed, SOUND, guard=False, detours=False)


@pytest.mark.parametrize("seed", range(28, 33))
def test_detours_change_nothing_in_a_sequence_with_recoveries(seed):
    actions = SOUND + ROUGH + [recover_from] * 4
    assert play(seed, actions, guard=True, detours=True) == play(seed, actions, guard=True, detours=False)
