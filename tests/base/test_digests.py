"Digests see changes in every kind of tensor, and those that files hold never change."

import numpy as np
import pytest
import torch

from fastai_guard._core.base.digests import stored_digest, values_digest

KINDS = {
    "float64": lambda t: t.double(),
    "bfloat16": lambda t: t.bfloat16(),
    "bool": lambda t: t > 0,
    "complex": lambda t: torch.complex(t, t).to(torch.complex128).conj(),
    "negative view": lambda t: torch.complex(t, t).conj().imag,
    "transposed": lambda t: t.T,
    "unaligned": lambda t: t.flatten()[1:],
    "expanded": lambda t: t.expand(3, -1, -1),
    "one number": lambda t: t[0, 0],
    "sparse": lambda t: t.to_sparse(),
    "array": lambda t: t.double().numpy()[::2],
}


@pytest.mark.parametrize("kind", KINDS)
def test_a_change_of_sign_is_seen(kind):
    values = torch.randn(64, 64, generator=torch.Generator().manual_seed(0))
    same, again, negated = (values_digest(KINDS[kind](t)) for t in (values, values.clone(), -values))
    assert same == again != negated


def test_the_layout_in_memory_makes_no_difference():
    weight = torch.randn(8, 8, 8, 8)
    assert values_digest(weight) == values_digest(weight.to(memory_format=torch.channels_last))


def test_tensors_without_values():
    assert values_digest(torch.nn.UninitializedParameter()) == values_digest(torch.ones(3, device="meta"))


def test_stored_digests_are_those_of_format_2():
    whole = torch.arange(5000)
    kinds = [whole, whole.double()[1:], whole[:7].byte(), whole.view(50, 100).T.to_sparse(), np.arange(999.0)]
    expected = ["d2a4b8e933a9", "d8f07f7d8562", "57355ac3303c", "e68956286233", "4e229515a048"]
    assert list(map(stored_digest, kinds)) == expected
