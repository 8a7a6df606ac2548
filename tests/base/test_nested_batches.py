"Reading, cutting and joining a batch agree on what is nested in it."

from collections import OrderedDict, UserDict, defaultdict, namedtuple
from dataclasses import dataclass
from types import MappingProxyType

import pytest
import torch
from fastai.torch_core import TensorImage
from fastcore.basics import fastuple
from fastcore.foundation import L

from fastai_guard._core.base.tensors import map_leaves, map_tensors, tensors_in

Pair = namedtuple("Pair", "left right")


@dataclass
class Plain:
    left: object
    right: object


@dataclass(frozen=True, slots=True)
class Frozen:
    left: object
    right: object


NESTS = {
    "tuple": lambda a, b: (a, b),
    "fastuple": lambda a, b: fastuple([a, b]),
    "named tuple": Pair,
    "L": lambda a, b: L([a, b]),
    "ordered": lambda a, b: OrderedDict({0: a, 1: b}),
    "defaultdict": lambda a, b: defaultdict(list, a=a, b=b),
    "UserDict": lambda a, b: UserDict(a=a, b=b),
    "dataclass": Plain,
    "frozen dataclass": Frozen,
}


def values(batch):
    return [t.tolist() for t in tensors_in(batch)]


@pytest.mark.parametrize("nest", NESTS)
def test_a_batch_that_is_cut_and_joined_is_the_same(nest):
    batch = NESTS[nest](torch.arange(3), [torch.arange(3, 6)])
    head, tail = map_tensors(lambda t: t[:2], batch), map_tensors(lambda t: t[2:], batch)
    whole = map_leaves(lambda *parts: torch.cat(parts), head, tail)
    assert values(head) == [[0, 1], [3, 4]] and values(whole) == values(batch) == [[0, 1, 2], [3, 4, 5]]
    assert type(head) is type(whole) is type(batch)


def test_a_mapping_of_an_unknown_kind_becomes_a_dictionary():
    assert map_leaves(abs, MappingProxyType({"a": -1})) == {"a": 1}


def test_fastais_types_and_other_leaves_are_kept():
    image, name, cls = map_tensors(lambda t: torch.zeros(1), (TensorImage(torch.ones(1)), "cat", Plain))
    assert (type(image), name, cls) == (TensorImage, "cat", Plain)
