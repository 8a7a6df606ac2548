"One test for each private name in `fastai_guard._core.base.upstream`. A failure here says what upstream has changed."

import ast
import inspect
from functools import partial
from pathlib import Path

import pytest
import torch
from fastai.callback.core import Callback
from fastai.data.core import Transform
from fastai.data.load import DataLoader
from fastai.optimizer import Adam
from fastcore.basics import store_attr
from kit import make
from torch import nn
from torch.utils.checkpoint import checkpoint

import fastai_guard
from fastai_guard._core.base import upstream


def test_norm_layers_share_their_bases():
    assert issubclass(nn.InstanceNorm1d, upstream.NormLayer) and not issubclass(nn.InstanceNorm1d, upstream.BatchNorm)
    assert issubclass(nn.BatchNorm2d, upstream.BatchNorm) and issubclass(nn.SyncBatchNorm, upstream.BatchNorm)


def test_notes_on_a_state_dict_are_saved_and_do_not_hinder_a_load():
    state = nn.Linear(1, 1).state_dict()
    upstream.state_metadata(state)["note"] = "text"
    torch.save(state, "state.pth")
    loaded = torch.load("state.pth", weights_only=True)
    nn.Linear(1, 1).load_state_dict(loaded)
    assert upstream.state_metadata(loaded)["note"] == "text"


def test_a_module_keeps_its_parts_in_three_tables():
    module = nn.BatchNorm1d(1)
    module.child = nn.ReLU()
    assert [list(vars(module)[table])[0] for table in upstream.MODULE_TABLES] == ["weight", "running_mean", "child"]
    assert upstream.buffer_table(module)["running_var"] is module.running_var


@pytest.mark.parametrize(
    "kind", ["forward_hook", "forward_pre_hook", "full_backward_hook", "hook", "post_accumulate_grad_hook"]
)
def test_hooks_are_kept_in_tables_by_handle(kind):
    owner = nn.ReLU() if hasattr(nn.Module, f"register_{kind}") else torch.ones(1, requires_grad=True)
    handle = getattr(owner, f"register_{kind}")(print)
    assert any(table.get(handle.id) is print for table in upstream.hook_tables(owner))


def test_a_transform_closes_over_a_function_without_a_name():
    function = partial(round, ndigits=1)
    assert upstream.function_of(Transform(function)) is function
    assert upstream.function_of(Transform(named := lambda x: x)) is named


def test_a_compiled_model_keeps_the_original():
    model = nn.ReLU()
    assert upstream.unwrap(torch.compile(model, backend="eager")) is model


def test_the_operations_on_many_tensors():
    a, b = torch.tensor([3.0, 4.0]), torch.zeros(2)
    upstream.copy_all([b], [a])
    assert upstream.norms([b])[0] == 5 and upstream.flattened([a, b]).tolist() == [3, 4, 3, 4]
    assert upstream.sparse_values(torch.sparse_coo_tensor([[0, 0]], a, check_invariants=True)).tolist() == [3, 4]


def test_the_optimizers_flags_outlast_its_history():
    opt = Adam([p := torch.ones(1)], 0.1)
    opt.state[p] = dict(do_wd=False, force_train=True, step=1)
    opt.clear_state()
    assert set(opt.state[p]) == set(upstream.OPTIMIZER_FLAGS) == {"do_wd", "force_train"}


def test_a_loader_keeps_its_order_and_its_device():
    loader = DataLoader(range(4), bs=4, shuffle=True, device="cpu")
    assert next(iter(loader)).tolist() == vars(loader)[upstream.DRAWN_INDICES]
    assert vars(loader)[upstream.LOADER_DEVICE] == torch.device("cpu")


def test_a_pytorch_loader_has_a_place_for_its_workers():
    assert upstream.WORKER_ITERATOR in vars(torch.utils.data.DataLoader([]))


def test_store_attr_keeps_no_other_copy_of_the_arguments():
    class Stores:
        def __init__(self, x):
            store_attr()

    assert set(vars(Stores(1))) <= {"x", upstream.STORED_ARGUMENTS}


def test_the_learner_holds_its_batch_and_lets_it_go():
    def look(cb):
        assert all(vars(learn)[name] is not None for name in upstream.BATCH_ATTRIBUTES)
        upstream.drop_batch(learn)
        raise KeyboardInterrupt

    learn = make(guard=False, cbs=[Callback(after_step=look)])
    with pytest.raises(KeyboardInterrupt):
        learn.fit(1)
    assert (learn.pred, learn.xb) == (None, (None,))


def test_events_are_sent_in_order_and_nothing_else_is_done():
    learn = make()
    source = inspect.getsource(learn._call_one)
    assert upstream.has_stock_dispatch(learn) and source.count("\n") == 3, "Dispatch must do what this now does"
    assert "for cb in self.cbs.sorted('order'): cb(event_name)" in source


def test_a_sigmoid_keeps_its_result_unless_it_is_checkpointed():
    x = torch.zeros(2, requires_grad=True)
    assert upstream.saved_result(x.sigmoid().grad_fn).tolist() == [0.5, 0.5]
    if hasattr(torch._C._autograd.SavedTensor, "unpack_hook"):
        assert upstream.saved_result(checkpoint(torch.sigmoid, x, use_reentrant=False).grad_fn) is None


def test_views_share_a_memory_address_and_sparse_tensors_have_none():
    x = torch.ones(4)
    assert upstream.memory_address(x[2:]) == upstream.memory_address(x) != upstream.memory_address(x + 1)
    assert upstream.memory_address(x.to_sparse()) is None


def test_a_batch_is_split_into_inputs_and_targets():
    learn, x, y = make(), torch.ones(2, 64), torch.ones(2)
    upstream.set_batch(learn, (x, y))
    assert learn.xb[0] is x and learn.yb[0] is y


def test_a_learner_keeps_its_metrics_in_one_attribute():
    learn = make()
    assert vars(learn)[upstream.METRICS] is learn.metrics


def test_a_loss_scaler_keeps_its_state_in_two_attributes_each():
    scaler = torch.amp.GradScaler("cpu")
    assert {
        key: vars(scaler)[first] for key, (_, first) in upstream.SCALER_FIELDS.items()
    }.items() < scaler.state_dict().items()
    scaler.scale(torch.ones(1))
    assert all(vars(scaler)[now].item() == scaler.state_dict()[key] for key, (now, _) in upstream.SCALER_FIELDS.items())


def test_the_loop_over_epochs_does_nothing_else():
    source = inspect.getsource(make()._do_fit)
    assert source.count("\n") == 4, "run_epochs must do what this now does"
    assert "self._with_events(self._do_epoch, 'epoch', CancelEpochException)" in source


def test_a_subclass_can_act_as_a_plain_tensor():
    image = torch.ones(2).as_subclass(type("Image", (torch.Tensor,), {}))
    with upstream.plain_tensor_calls():
        assert type(image + 1) is torch.Tensor
    assert type(image + 1) is type(image)


def test_no_other_module_reads_a_private_attribute():
    trees = {
        file: ast.parse(file.read_text(encoding="utf-8")) for file in Path(fastai_guard.__file__).parent.rglob("*.py")
    }
    nodes = [node for file, tree in trees.items() if file.name != "upstream.py" for node in ast.walk(tree)]
    ours = {n.name for n in nodes if isinstance(n, ast.FunctionDef)}
    ours |= {n.attr for n in nodes if isinstance(n, ast.Attribute) and isinstance(n.ctx, ast.Store)}
    fields = [line for n in nodes if isinstance(n, ast.ClassDef) for line in n.body if isinstance(line, ast.Assign)]
    ours |= {target.id for line in fields for target in line.targets if isinstance(target, ast.Name)}
    read = {n.attr for n in nodes if isinstance(n, ast.Attribute) and n.attr[0] == "_" and n.attr[-1] != "_"}
    assert read - ours == {"_getframe", "_make", "_replace", "_fields"}  # all documented by Python


def test_writes_to_a_tensor_are_counted():
    values = torch.zeros(3)
    values[1:].add_(1)
    assert upstream.times_written(values) == 1


def test_a_function_can_wait_for_the_end_of_a_backward_pass():
    weight, seen = torch.ones(1, requires_grad=True), []
    result = 2 * weight
    result.register_hook(lambda _: upstream.after_backward_pass(lambda: seen.append(weight.grad.item())))
    result.backward()
    assert seen == [2]
