"Where recovery cannot run a batch again, it says so, and takes the cautious action."

import warnings

import pytest
import torch
import torch.nn.functional as F
from kit import make, nonfinite, regression

from recovery.test_recovery import RECOVER


@pytest.mark.parametrize("question, rate", [("a wild batch", 1e3), ("harder data", 0.9)])
def test_a_batch_that_cannot_be_run_again(question, rate):
    def loss(pred, y):
        if torch.is_grad_enabled() == learn.training and y is learn.y:
            return F.mse_loss(pred, y)
        raise OSError("this loss works only once for each batch")

    learn = make(**regression(guard=RECOVER, loss_func=loss))
    with warnings.catch_warnings(record=True):
        learn.fit(6, rate)
    notes = [f.message for f in learn.guard.findings if f.code == "unexplained"]
    assert any(question in note and "works only once" in note for note in notes)
    assert any("scale" in f.evidence for f in learn.guard.findings) and not nonfinite(learn)
