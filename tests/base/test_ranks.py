"Python objects travel between ranks over gloo, whatever the default backend is."

import torch.distributed as dist
from kit import make

from fastai_guard._core.base import ranks


def test_every_exchange_of_objects_uses_one_gloo_group(monkeypatch):
    made, used = [], []
    monkeypatch.setattr(dist, "new_group", lambda backend: made.append(backend) or "the new group")
    for name in ("all_gather_object", "gather_object", "broadcast_object_list"):
        monkeypatch.setattr(dist, name, lambda *args: used.append(args[-1]))
    pair = ranks.Ranks(make())
    pair.size = 2
    try:
        for exchange in (pair.gather, pair.collect, pair.share):
            exchange("state")
    finally:
        ranks._host_group.cache_clear()
    assert made == ["gloo"] and used == ["the new group"] * 3
