"Two real CPU ranks on loopback, under fastai's `distrib_ctx`."

import pickle
from pathlib import Path

import pytest
from loopback import start_ranks

pytestmark = pytest.mark.xdist_group("distributed")


def run_ranks(*arguments, **options):
    "The exit status of each rank. It raises if one hangs."
    ranks = start_ranks(*arguments, **options)
    try:
        return [rank.wait(240) for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()


@pytest.fixture(scope="module")
def seen(tmp_path_factory):
    "For each scenario, what each of the two ranks saw."
    folder = tmp_path_factory.mktemp("ranks")
    assert run_ranks(Path(__file__).parents[1] / "two_ranks.py", cwd=folder) == [0, 0]
    first, second = (pickle.loads((folder / f"rank{rank}.pkl").read_bytes()) for rank in "01")
    return {name: (first[name], second[name]) for name in first}


def test_every_scenario_ends_alike_on_both_ranks_and_only_rank_0_speaks(seen):
    for name, (first, second) in seen.items():
        assert first["result"] == second["result"] and first["intact"] and second["intact"] and not second["said"], name


@pytest.mark.parametrize(
    "name, same_as",
    [("guarded", "stock"), ("sweep and fit", "stock"), ("resumed", "unbroken"), ("resumed after a signal", "unbroken")],
)
def test_exactness(seen, name, same_as):
    assert [rank["state"] for rank in seen[name]] == [rank["state"] for rank in seen[same_as]]
    assert {code for code, _ in seen[name][0]["findings"]} <= {"fit-already-done"}


def test_all_ranks_skip_a_bad_batch(seen):
    first, second = seen["bad row"]
    assert first["parameters"] == second["parameters"] and first["findings"] == second["findings"]
    assert [evidence["items"] for _, evidence in first["findings"]] == [[173]] * 3 and len(
        first["state"]["losses"]
    ) == 9
    assert first["said"] == [
        "nonfinite-input",
        "GuardCB found nonfinite-input, and skipped 3 batches out of 12. See learn.guard.report.",
    ]


@pytest.mark.parametrize(
    "name, code", [("a bad row", "nonfinite-input"), ("a label", "target-out-of-range"), ("divergence", "diverged")]
)
def test_both_ranks_take_the_same_action(seen, name, code):
    first, second = seen[f"recovered from {name}"]
    assert first["result"] is None and first["parameters"] == second["parameters"]
    assert [found for found, _ in first["findings"]] == [found for found, _ in second["findings"]] == [code]
    assert len(first["state"]["losses"]) == len(second["state"]["losses"]) == 12


def test_rank_0_tells_of_another_ranks_validation_row(seen):
    code, evidence = seen["bad validation row"][0]["findings"][0]
    assert (code, evidence["items"], evidence["rank"]) == ("nonfinite-input", [63], 1)


@pytest.mark.parametrize(
    "name, result",
    [
        ("raise", "nonfinite-input"),
        ("label", "target-out-of-range"),
        ("frozen", "all-frozen"),
        ("stale", "optimizer-stale"),
        ("cut", "no-gradient"),
        ("diverged", "diverged"),
        ("refused", "checkpoint-mismatch"),
        ("signalled", "KeyboardInterrupt"),
        ("signalled in the last validation", "KeyboardInterrupt"),
    ],
)
def test_a_fault_on_one_rank_raises_on_all(seen, name, result):
    assert [rank["result"] for rank in seen[name]] == [result] * 2


def test_a_sweep_takes_all_its_steps_and_undoes_sync_bn(seen):
    assert len(seen["sweep and fit"][0]["result"][1]) > 70 and len(seen["bad row in a sweep"][0]["result"][1]) > 50
    assert [(rank["result"], rank["norm"]) for rank in seen["sync_bn"]] == [("ValueError", "BatchNorm1d")] * 2


def test_a_crash_in_one_ranks_own_code_ends_that_process(capfd):
    script = """
from two_ranks import *
DistributedDL._broadcast = broadcast_on_cpu
learn = saving("run", *on_rank_1(raise_once("after_loss", 2, OSError("rank 1 alone"))))
with learn.distrib_ctx(sync_bn=False, cpu=True):
    fit(learn)
"""
    assert run_ranks("-c", script) == [1, 1]  # rank 0 ends too, when its connection closes
    said = capfd.readouterr().err
    assert "[rank1]: OSError" in said and "rank 1 alone" in said and "GuardError:" not in said
