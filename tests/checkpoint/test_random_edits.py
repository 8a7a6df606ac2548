"""A notebook's text is edited at random. No rerun gives a stale result, and no harmless edit costs anything.

`EDITED_SCRIPTS=500 pytest tests/checkpoint/test_random_edits.py` tries more combinations.
"""

import os
import random
import warnings
from functools import cache

import pytest
from kit import data, differing, raise_once, unseed, weights

from fastai_guard import CheckpointCB, GuardError, GuardWarning

SCRIPT = """
from dataclasses import dataclass
from functools import lru_cache
from fastai.basics import *
from fastai.callback.all import *

set_seed(1)

@dataclass
class Config:
    smoothing: float = 0.1
    log_name: str = "first"

cfg, rates, seen, unused = Config(), {"l2": 0.01, "plot": 1}, [], 0
table = y.tolist()
# cell

@lru_cache
def power(): return 2

def penalty(pred, floor=0.0): return pred.abs().pow(power()).clamp(min=floor).mean()

class Loss(nn.Module):
    weight_version = 1.0
    def __init__(self, n, unit):
        super().__init__()
        self.n, self.unit = n, unit
    def __repr__(self): return "Loss"
    def forward(self, pred, targ):
        "The loss."
        seen.append(len(targ))
        base = F.cross_entropy(pred, targ, label_smoothing=cfg.smoothing)
        return base * self.weight_version + rates["l2"] * self.n * len(self.unit) * penalty(pred)

class Net(Module):
    def __init__(self, act):
        self.a, self.b, self.act, self._gain, self.calls = nn.Linear(64, 16), nn.Linear(16, 10), act, 1.0, 0
    @property
    def gain(self): return self._gain * 1
    def forward(self, x):
        self.calls += 1
        return self.b(self.act(self.a(x))) * self.gain

class Jitter(Transform):
    split_idx = 0
    def __init__(self, size): self.size = size
    def encodes(self, t): return t + self.size * torch.randn_like(t) if t.is_floating_point() else t

class Decay(Callback):
    def __init__(self): self.left, self.late = 0.5, 7
    def after_step(self):
        self.left *= 0.9
        for p in self.model.parameters(): p.data.mul_(1 - self.left / 50 - 0.1 * (self.train_iter == self.late))

class RateLog(Callback):
    def before_fit(self): self.rates = []
    def after_batch(self): self.rates.append(self.opt.hypers[-1]["lr"])

def get_x(n): return x[n]
def get_y(n): return table[n]

block = DataBlock((TransformBlock, CategoryBlock), get_x=get_x, get_y=get_y, splitter=RandomSplitter(seed=3),
                  batch_tfms=Jitter(0.1))
dls = block.dataloaders(range(160), bs=32, num_workers=0)
model = Net(F.relu)
# model
learn = Learner(dls, model, Loss(1, "km/h"), cbs=[Decay(), *cbs], metrics=[])
learn.remove_cb(ProgressCallback).logger = noop
learn.fit(1, 1e-2)
# between
learn.fit_one_cycle(2, 1e-2)
"""

HARMFUL = [
    ("smoothing: float = 0.1", "smoothing: float = 0.2"),
    ('"l2": 0.01', '"l2": 0.1'),
    ("return 2", "return 3"),
    ("floor=0.0", "floor=0.1"),
    ("pred.abs()", "pred.relu()"),
    ("weight_version = 1.0", "weight_version = 0.1"),
    ("Loss(1,", "Loss(5,"),
    ('"km/h"', '"miles/hour"'),
    ("Net(F.relu)", "Net(F.gelu)"),
    ("act, 1.0, 0", "act, 2.0, 0"),
    ("self._gain * 1", "self._gain * 2"),
    ("Jitter(0.1)", "Jitter(0.3)"),
    ("randn_like", "rand_like"),
    ("0.5, 7", "0.9, 7"),
    ("0.5, 7", "0.5, 6"),
    ("self.left *= 0.9", "self.left *= 0.8"),
    ("return x[n]", "return 1 - x[n]"),
    ("return table[n]", "return table[n - 1]"),
    ("# cell", "table[11], table[40], table[77] = 5, 5, 5"),
    ("# cell", "x = x.flip(1)"),
    ("set_seed(1)", "set_seed(2)"),
    ("# model", "model.b.bias.data.zero_()"),
    ("# model", "nn.init.normal_(model.a.weight)"),
    ("# model", "model.a.register_forward_hook(lambda m, i, o: o * 2)"),
    ("# model", "model.a.weight.register_hook(lambda grad: -grad)"),
    ("# between", "model.a.weight.data[0] = 0"),
    ("# between", "learn.loss_func.n = 9"),
    ("# between", "learn.add_cb(Callback(before_step=lambda cb: cb.model.b.weight.grad.zero_()))"),
    ("[Decay(), ", "["),
]
HARMLESS = [
    ("set_seed(", "# A comment, and some space.\n\n\nset_seed("),
    ('"The loss."', '"""Cross-entropy.\n\n        With a penalty."""'),
    ('"first"', '"second"'),
    ('"plot": 1', '"plot": 2'),
    ("[], 0\n", "[], 1\n"),
    ('return "Loss"', 'return "My loss"'),
    ("base", "usual"),
    ("*cbs", "*cbs, RateLog()"),
    ("*cbs", "*cbs, CSVLogger()"),
    ("metrics=[]", "metrics=[lambda pred, y: pred.mean()]"),
    ("learn.fit(1", "print(len(dls.train))\nlearn.fit(1"),
    ("def get_y", "def never_called(): return 1\ndef get_y"),
]


def edited(*edits):
    text = SCRIPT
    for old, new in edits:
        assert old in text
        text = text.replace(old, new)
    return text


def run(text, *cbs):
    "The weights (None if it was refused), and the codes that were raised or shown."
    unseed()
    scope = {"__name__": "__main__", "cbs": cbs, "x": data()[0], "y": data()[1]}
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            exec(text, scope)
        except GuardError as error:
            return None, {error.code}
    return weights(scope["learn"]), {w.message.code for w in caught if w.category is GuardWarning}


@cache
def unedited():
    return run(SCRIPT)[0]


@pytest.mark.parametrize("seed", range(int(os.environ.get("EDITED_SCRIPTS", len(HARMFUL) + 9))))
def test_random_edits(seed):
    rng, turn = random.Random(seed), seed % (len(HARMFUL) + 9)
    harmful, broken_at = HARMFUL[turn : turn + 1], rng.choice([None, None, 5, 7])
    text = edited(*harmful, *rng.sample(HARMLESS, rng.randint(1, 5)))
    if broken_at:
        with pytest.raises(KeyboardInterrupt):
            run(SCRIPT, CheckpointCB("run"), raise_once("after_batch", broken_at, KeyboardInterrupt))
    else:
        run(SCRIPT, CheckpointCB("run"))
    expected, (result, said) = run(text)[0], run(text, CheckpointCB("run"))
    if not harmful:
        assert said == {"fit-already-done"} and not differing(result, expected)
    else:
        assert differing(expected, unedited()), "the edit makes no difference"
        assert said == {"checkpoint-mismatch"} or broken_at and "checkpoint-changed" in said
