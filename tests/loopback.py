"Two Python processes that find each other over gloo on loopback, as `torchrun --nproc_per_node=2` would start them."

import os
import socket
import subprocess
import sys
from pathlib import Path


def start_ranks(*arguments, path=Path(__file__).parent, **options):
    "Run `python *arguments` as ranks 0 and 1, with `path` to import from. `options` are for `Popen`."
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = str(free.getsockname()[1])
    env = os.environ | dict(MASTER_ADDR="127.0.0.1", MASTER_PORT=port, WORLD_SIZE="2", LOCAL_WORLD_SIZE="2")
    env |= dict(GLOO_SOCKET_IFNAME="lo0" if sys.platform == "darwin" else "lo")
    env |= dict(PYTHONPATH=str(path), CUDA_VISIBLE_DEVICES="", OMP_NUM_THREADS="1")
    command = [sys.executable, "-W", "ignore", *arguments]
    return [subprocess.Popen(command, env=env | dict(RANK=rank, LOCAL_RANK=rank), **options) for rank in "01"]
