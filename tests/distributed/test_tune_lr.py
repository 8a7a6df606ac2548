"`tune_lr` on two real CPU ranks, with a bad row that only one of them meets at a time."

import pickle
from pathlib import Path

from loopback import start_ranks


def test_both_ranks_get_the_same_rate_and_train_on_as_if_it_had_not_run():
    ranks = start_ranks(Path(__file__).with_name("tune_on_two_ranks.py"))
    try:
        assert [rank.wait(240) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
    (first_fit, first), (second_fit, second) = (pickle.loads(Path(f"rank{n}.pkl").read_bytes()) for n in "01")
    assert 1e-2 < first["result"] == second["result"] < 1
    assert (first["state"], second["state"]) == (first_fit["state"], second_fit["state"])
