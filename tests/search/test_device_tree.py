"""Without CUDA, these run the kernels in Triton's interpreter."""

import json
import os
import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch

import deadreckon as dr
from deadreckon import search
from deadreckon.runtime.operations import Operations

from support.table_models import CASES, ROOTS, tables

pytest.importorskip("triton")
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # The interpreter's, of inf.

ANSWERS = json.loads(Path(__file__).with_name("mctx_answers.json").read_text())
PUCT, GUMBEL = (partial(rule, on_device=True) for rule in (search.puct, search.gumbel))
RULES = {
    "siblings": ("puct", {}),
    "min-max": ("puct", {"scaling": "min-max"}),
    "gumbel": ("gumbel", {"considered": 3, "least_spread": 2.0}),
}


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request, real_gpu):
    real_gpu("a compiled kernel")
    if request.param == "cpu" and torch.cuda.is_available():
        pytest.skip("the kernels are compiled here, and not interpreted")
    return request.param


def table_model(t, roots=slice(ROOTS)):
    def step(state, action):
        after = t["next"][state, action]
        edge = t["reward"][state, action], t["discount"][state, action]
        return search.Step(*edge, t["logits"][after], t["value"][after], after)

    states = torch.arange(ROOTS, device=t["next"].device)[roots]
    return search.Root(t["logits"][states], t["value"][states], states), step


def everything(device):
    """Sampled actions, masks below the root, chance, two players, and endings that pay anew."""
    t, calls = dr.nested.to_device(tables(5, -1.0), device), iter(range(1000))
    offered = torch.arange(5, device=device).flip(0).expand(2, 5)

    def step(state, action):
        before = state["at"]
        after = t["next"][before, action]
        legal = (after[:, None] + offered) % 3 > 0
        reward, discount = t["reward"][before, action] + next(calls) / 9, t["discount"]
        outputs = reward, discount[before, action], t["logits"][after], t["value"][after]
        return search.Step(*outputs, {"at": after}, legal, after % 3 == 0, offered)

    states = torch.arange(2, 4, device=device)
    return search.Root(t["logits"][2:4], t["value"][2:4], {"at": states}, offered), step


@pytest.mark.parametrize("number", range(len(CASES)))
def test_it_gives_the_answers_of_mctx(number, device):
    case, expected = CASES[number], ANSWERS[number]
    # The interpreter is slow, so it takes the middling cases on one root, and not the largest.
    if device == "cpu" and case["simulations"] > 24:
        pytest.skip("too slow for the interpreter")
    roots = slice(ROOTS) if device == "cuda" or case["simulations"] < 9 else slice(2, 3)
    t, run = (
        dr.nested.to_device(tables(**case), device),
        partial(getattr(search, case["rule"]), on_device=True),
    )
    found = run(*table_model(t, roots), simulations=case["simulations"], legal=t["legal"][roots])
    found.on_host()
    assert found.visits.tolist() == expected["visits"][roots]
    np.testing.assert_allclose(found.policy.cpu(), expected["policy"][roots], atol=5e-5)
    np.testing.assert_allclose(found.value.cpu(), expected["value"][roots], atol=5e-5)
    assert expected["action"] is None or found.action.tolist() == expected["action"][roots]


@pytest.mark.parametrize("rule", RULES)
def test_it_grows_the_same_tree_as_the_host_node_for_node(rule, device):
    (name, options), legal = RULES[rule], np.array([[1, 0, 1, 1, 1], [1, 1, 1, 1, 0]])
    options = {**options, "simulations": 14, "legal": legal, "noise": 0.25}
    host, found = (
        getattr(search, name)(
            *everything(device), **options, rng=np.random.default_rng(0), on_device=on_device
        ).on_host()
        for on_device in (False, True)
    )
    nodes, edges = host.tree.nodes, host.tree.edges
    assert nodes["visits"][nodes["chance"] == 1].max() > 1
    assert (nodes["discount"] == 0).any()
    assert found.action.tolist() == host.action.tolist()
    for field in set(nodes.dtype.names) - {"low", "high"}:
        np.testing.assert_allclose(found.tree.nodes[field], nodes[field], atol=1e-5, err_msg=field)
    for field in edges.dtype.names:
        np.testing.assert_allclose(found.tree.edges[field], edges[field], atol=1e-5, err_msg=field)


@pytest.mark.gpu
@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("actions", [1, 2, 18, 100])
def test_thousands_of_copies_of_a_root_all_get_one_answer(rule, actions, real_gpu):
    real_gpu("a race")
    """A missing barrier would show here."""
    (name, options), t = RULES[rule], dr.nested.to_device(tables(actions, 0.97), "cuda")
    root, step = table_model(t)
    host = getattr(search, name)(root, step, **options)
    many = dr.nested.apply(lambda leaf: leaf.repeat_interleave(1024, 0), root)
    found = getattr(search, name)(many, step, **options, on_device=True)
    assert found.visits.tolist() == host.visits.repeat(1024, 0).tolist()


@pytest.mark.parametrize(
    ("run", "options"),
    [
        (PUCT, {"noise": 0.9, "temperature": 5.0}),
        (GUMBEL, {"noise": 1.0}),
    ],
)
def test_noise_varies_the_action_among_the_legal_ones(run, options, device):
    torch.manual_seed(0)
    zeros = torch.zeros(12, 3, device=device)
    legal = torch.tensor([False, True, True], device=device).expand(12, 3)
    root = search.Root(zeros + 50 * ~legal, zeros[:, 0], zeros)
    step = search.Step(0.0, 0.5, zeros, zeros[0, 0], zeros)
    found = run(root, lambda state, action: step, simulations=1, legal=legal, **options)
    assert set(found.action.tolist()) == {1, 2}
    assert not found.policy[:, 0].any()


@pytest.mark.parametrize("rule", ["siblings", "gumbel"])
@pytest.mark.parametrize(
    ("field", "value", "message"),
    [
        ("reward", torch.tensor([0, torch.nan]), "root 1 is not finite"),
        ("prior_logits", torch.full((2, 5), torch.inf), "root 0 is not finite"),
        ("legal", torch.zeros(2, 5), "no legal action"),
    ],
)
def test_a_wrong_output_spoils_the_value_and_is_named(rule, field, value, message, device):
    root, step = everything(device)
    found = partial(getattr(search, RULES[rule][0]), on_device=True)(
        root, lambda s, a: step(s, a)._replace(**{field: value}, discount=1), simulations=3
    )
    assert found.value[1].isnan()
    with pytest.raises(dr.InputError, match=message):
        found.on_host()


@pytest.mark.parametrize(
    ("in_root", "in_step", "message"),
    [
        ({"prior_logits": np.zeros((2, 5))}, {}, "as a CUDA tensor"),
        ({"state": [0, 1]}, {}, "in tensors"),
        ({"value": torch.zeros(2, 1)}, {}, "Root.value has shape"),
        ({}, {"prior_logits": torch.zeros(2, 4)}, "Step.prior_logits has shape"),
        ({}, {"value": torch.zeros(3)}, "Step.value has shape"),
    ],
)
def test_bad_input_is_named_before_a_kernel_can_misread_it(in_root, in_step, message, device):
    root, step = everything(device)
    with pytest.raises(dr.InputError, match=message):
        PUCT(root._replace(**in_root), lambda s, a: step(s, a)._replace(**in_step))


@pytest.mark.parametrize("run", [PUCT, GUMBEL])
@pytest.mark.recent_torch
def test_a_search_reads_nothing_back_and_repeats_its_operations(run):
    t, calls = dr.nested.to_device(tables(5, 0.9), "meta"), []
    for _ in range(3):
        with Operations(torch.device("meta")) as operations:
            run(*table_model(t), simulations=4, legal=t["legal"], noise=0.25)
        calls.append(operations)
    assert calls[2].obstacle is None
    assert calls[2].difference(calls[1]) is None
    assert sum("tree_kernel" in operation.name for operation in calls[2].seen) >= 6


@pytest.mark.slow
def test_every_kernel_compiles_for_ampere_and_hopper(tmp_path):
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    command = sys.executable, "-m", "support.compile_kernels"
    printed = subprocess.check_output(command, env=environment, text=True)
    built = {tuple(line.split()[:2]) for line in printed.splitlines() if int(line.split()[2])}
    assert built == {(k, sm) for k in ("plant", "advance", "finish_gumbel") for sm in ("80", "90")}
