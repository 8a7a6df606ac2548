"Two real CPU ranks on loopback, under fastai's `distrib_ctx`."

import os
import pickle
import socket
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.xdist_group("distributed")


@pytest.fixture(scope="module")
def seen(tmp_path_factory):
    "For each scenario, what each of the two ranks saw."
    folder = tmp_path_factory.mktemp("ranks")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = str(free.getsockname()[1])
    loopback = dict(
        MASTER_ADDR="127.0.0.1", MASTER_PORT=port, GLOO_SOCKET_IFNAME="lo0" if sys.platform == "darwin" else "lo"
    )
    env = (
        os.environ | loopback | dict(WORLD_SIZE="2", LOCAL_WORLD_SIZE="2", CUDA_VISIBLE_DEVICES="", OMP_NUM_THREADS="1")
    )
    command = [sys.executable, "-W", "ignore", Path(__file__).with_name("two_ranks.py")]
    ranks = [subprocess.Popen(command, cwd=folder, env=env | dict(RANK=rank, LOCAL_RANK=rank)) for rank in "01"]
    try:
        assert [rank.wait(240) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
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
    assert first["said"] == ["nonfinite-input", "GuardCB skipped 3 batches with NaN or inf; see its findings."]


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
