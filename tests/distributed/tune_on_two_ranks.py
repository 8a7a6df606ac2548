"Run by test_tune_distributed.py as two processes. Each writes what it saw to a file."

import math
import pickle
from pathlib import Path

import torch.distributed as dist
from fastai.distributed import DistributedDL
from kit import make, with_cell
from two_ranks import RANK, broadcast_on_cpu, fit, together


def tune_and_fit(learn):
    rate = learn.tune_lr(budget=250, epochs=63, show_plot=False)
    fit(learn)
    return rate


if __name__ == "__main__":
    DistributedDL._broadcast = broadcast_on_cpu
    seen = [together(make(xy=with_cell(math.nan)), call) for call in (fit, tune_and_fit)]
    Path(f"rank{RANK}.pkl").write_bytes(pickle.dumps(seen))
    dist.destroy_process_group()
