import json
from collections import Counter, OrderedDict, deque
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import deadreckon as dr
from deadreckon.run import tensor_files
from deadreckon.run.codec import Encoded, decode, encode

from support.equal import assert_same


def through_bytes(value):
    encoded = encode(value, "state")
    tree = json.loads(json.dumps(encoded.tree, allow_nan=False))
    written = b"".join(tensor_files.content(encoded.tensors))
    return decode(Encoded(tree, safetensors.torch.load(written)))


keys = st.text() | st.integers() | st.sampled_from(["$", "value", None, (1, "a"), "__metadata__"])
shapes = arrays.array_shapes(min_dims=0, min_side=0, max_side=3)
tensors = st.builds(
    lambda array, dtype: torch.from_numpy(array).to(dtype).transpose(0, -1),
    arrays.arrays(np.float32, shapes, elements=st.floats(-9, 9, width=32)),
    st.sampled_from([torch.float32, torch.bfloat16, torch.bool, torch.int64, torch.complex64]),
)
leaves = st.one_of(
    st.none() | st.booleans() | st.floats() | st.text() | st.binary(),
    st.integers(-(2**130), 2**130),
    arrays.arrays(arrays.scalar_dtypes() | arrays.unicode_string_dtypes(), shapes),
    arrays.from_dtype(np.dtype("f4")),
    tensors,
)
states = st.recursive(
    leaves,
    lambda inner: st.lists(inner) | st.lists(inner).map(tuple) | st.dictionaries(keys, inner),
    max_leaves=12,
)


@pytest.mark.slow
@given(states)
def test_any_state_comes_back_with_its_types_and_bits(state):
    assert_same(through_bytes(state), state)


def test_the_containers_of_schedulers_and_users_come_back():
    state = [Counter({30: 1}), OrderedDict(b=1, a=2), deque([1], 5), {1, 2}, torch.Size([2])]
    state += [torch.bfloat16, torch.device("cpu"), Path("a/b"), 1j]
    back = through_bytes(state)
    assert_same(back, state)
    assert back[2].maxlen == 5


def test_tied_tensors_are_stored_once_and_overlapping_views_survive():
    base = torch.arange(6.0)
    state = {"a": base, "b": base.detach(), "head": base[:4], "column": base.view(2, 3)[:, 1]}
    assert len(encode(state, "state").tensors) == 3
    back = through_bytes(state)
    assert_same(back, state)
    assert back["a"] is back["b"]


def test_a_module_keeps_the_versions_of_its_layers():
    state = torch.nn.BatchNorm1d(2).state_dict()
    assert through_bytes(state)._metadata == state._metadata


@pytest.mark.parametrize(
    "value",
    [
        *(print, object(), np.array([{}]), np.ma.array([1.0]), torch.ones(1, device="meta")),
        torch.nested.nested_tensor([torch.ones(1)], layout=torch.jagged),
        torch.empty(2, dtype=torch.uint4),
    ],
    ids=lambda value: type(value).__name__,
)
def test_what_cannot_be_stored_is_named_by_its_path(value):
    with pytest.raises(dr.InputError, match=r"state\.groups\[1\]\.odd"):
        encode({"groups": [0, {"odd": value}]}, "state")
