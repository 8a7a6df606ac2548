"An optimizer that cannot be built a second time cannot be asked where it wants its state."

from functools import partial

import pytest
import torch
from fastai.optimizer import OptimWrapper
from kit import codes, make

from fastai_guard import GuardCB, GuardError
from fastai_guard._core.state.optimizers import misplaced_state


class Momentum(torch.optim.Optimizer):
    "Needs an argument that says where to keep its state."

    def __init__(self, params, lr, *, on_host):
        super().__init__(params, dict(lr=lr))
        self.on_host = on_host

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for p in group["params"]:
                grad = p.grad.cpu() if self.on_host else p.grad
                average = self.state[p].setdefault("momentum_buffer", torch.zeros_like(grad))
                p.sub_(average.mul_(0.9).add_(grad).to(p.device), alpha=group["lr"])


def trained(on_host, device):
    opt_func = partial(OptimWrapper, opt=partial(Momentum, on_host=on_host))
    learn = make(guard=False, dl=dict(device=device), opt_func=opt_func)
    learn.fit(1)
    return learn


def state_devices(learn):
    return {state["momentum_buffer"].device.type for state in learn.opt.opt.state.values()}


@pytest.mark.parametrize("sweeps", [False, True])
def test_state_that_may_be_on_the_host_on_purpose_stays_there(sweeps):
    learn = trained(True, "sim").add_cb(GuardCB())
    if sweeps:
        learn.safe_lr_find(num_it=10, suggest_funcs=None, show_plot=False)
    learn.fit(1)
    assert "optimizer-state-device" not in codes(learn) and state_devices(learn) == {"cpu"}


def test_a_step_that_fails_on_such_state_is_explained_and_the_fix_works():
    learn = trained(False, "cpu").add_cb(GuardCB())
    learn.dls.to("sim")
    with pytest.raises(GuardError, match="could not tell") as caught:
        learn.fit(1)
    assert caught.value.code == "optimizer-state-device"
    exec(caught.value.findings[0].fix, {"learn": learn})
    learn.fit(1)
    assert state_devices(learn) == {"sim"}


def test_such_state_follows_a_model_that_has_moved_since_its_snapshot():
    learn = trained(False, "cpu")
    with learn.snapshot():
        learn.model.to("sim")
        learn.dls.to("sim")
    assert state_devices(learn) == {"sim"}


def test_state_that_was_seen_beside_its_parameter_is_moved_back():
    learn = trained(False, "sim").add_cb(GuardCB())
    learn.fit(1)
    for state in learn.opt.opt.state.values():
        state["momentum_buffer"] = state["momentum_buffer"].cpu()
    learn.fit(1)
    assert "optimizer-state-device" in codes(learn) and state_devices(learn) == {"sim"}


def test_pytorchs_own_optimizers_leave_no_doubt():
    "A twin of SparseAdam cannot step on a dense gradient."
    p = torch.nn.Parameter(torch.ones(3, 2, device="sim"))
    opt = OptimWrapper([p], torch.optim.SparseAdam)
    opt.opt.state[p] = {"step": 1, "exp_avg": torch.zeros(3, 2)}
    assert [(move.name, move.device.type) for move in misplaced_state(opt)] == [("exp_avg", "sim")]
