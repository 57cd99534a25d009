from collections import namedtuple
from dataclasses import dataclass

import numpy as np
import pytest
import torch

import deadreckon as dr

Pair = namedtuple("Pair", "a b")


@dataclass(frozen=True)
class Batch:
    fields: dict
    missing: object = None


def batch():
    return Batch({"pair": Pair(np.arange(2)[::-1], [torch.ones(2, 3)]), "tuple": (np.zeros(2),)})


def test_moving_keeps_the_structure_and_passes_text_through():
    moved, text = dr.nested.to_device([batch(), "text"], "meta")
    assert (type(moved), type(moved.fields["pair"]), moved.missing) == (Batch, Pair, None)
    assert [leaf.device.type for leaf in dr.nested.leaves(moved)] == ["meta"] * 3
    assert text == "text"


def test_to_numpy_is_a_copy_and_not_a_view_of_live_weights():
    weights = {"w": torch.ones(2, requires_grad=True), "half": torch.ones(1, dtype=torch.bfloat16)}
    copied = dr.nested.to_numpy(weights)
    weights["w"].detach().zero_()
    assert (copied["w"].tolist(), copied["half"].dtype) == ([1, 1], np.float32)


def test_batches_join_field_by_field():
    joined = dr.nested.concatenate([batch(), batch()])
    assert joined.fields["pair"].a.tolist() == [1, 0, 1, 0]
    assert joined.fields["pair"].b[0].shape == (4, 3)
    with pytest.raises(dr.InputError, match="fields differ"):
        dr.nested.concatenate([{"a": np.ones(1)}, {"b": np.ones(1)}])
