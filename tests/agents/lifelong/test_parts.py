from collections import Counter
from pathlib import Path
from typing import get_args

import gymnasium as gym
import numpy as np
import pytest
import torch
from hypothesis import assume, given
from hypothesis import strategies as st

from deadreckon import stats
from deadreckon.agents.lifelong import results
from deadreckon.agents.lifelong.agent import Lifelong, project
from deadreckon.agents.lifelong.config import Method
from deadreckon.agents.lifelong.recipes import LIFELONG
from deadreckon.agents.lifelong.schedule import TaskSchedule
from deadreckon.agents.lifelong.scoring import Scorer, pooled
from deadreckon.agents.lifelong.tasks import load_tasks
from deadreckon.imitation.evaluation import Scores
from deadreckon.nn import instructions
from deadreckon.runtime import nested
from deadreckon.train.building import build_agent

from support.demonstrations import robomimic, shown
from support.imitation import reaching, saved


def prepared(tasks, **values):
    """Tasks of ten episodes, whose state is (episode, step) with episodes numbered throughout."""
    data = [str(robomimic(f"{n}.hdf5", [3] * 10, first=10 * n)) for n in range(tasks)]
    config = LIFELONG.configure({"data": data, "inputs": ["state"], "model.hidden": 8, **values})
    return LIFELONG.build(config, torch.device("cpu"))


def batch_of(run, done):
    return run.draws(run.examples(run.policy), run.config.batch_size)[done]


@given(
    st.sampled_from(["er", "multitask", "ewc", "packnet"]),
    st.integers(1, 5),
    st.integers(4, 70),
    st.integers(1, 3),
)
def test_every_stage_starts_validates_selects_and_ends_in_that_order(method, tasks, steps, checks):
    assume(steps >= tasks * max(4, 2 * checks))
    config = LIFELONG.configure({"method": method, "steps": steps, "checks": checks})
    schedule = TaskSchedule(config, tasks)
    positions = [schedule.at(step) for step in range(1, steps + 1)]
    for stage in range(schedule.stages):
        own = [at for at in positions if at.stage == stage]
        assert [at for at in own if at.starts_stage or at.ends_stage] == [own[0], own[-1]]
        assert Counter(at.phase for at in own) == {at.phase: at.length for at in own}
        checked = [at for at in own if at.validates]
        assert len(checked) == checks
        assert (checked[-1].selects, checked[-1].ends_phase) == (True, True)


def test_transfer_matches_a_case_worked_by_hand():
    rows = [[[1, 1, 1, 0]], [[1, 0], [1, 1, 1, 1]], [[0, 0, 0, 0], [1, 0, 0, 0], [1, 1, 0, 0]]]
    curves = [[0, 1, 0.5], [0.2, 0.3, 0.9], [0, 0, 1]]
    forward = [(0 + 0.75 + 0.75) / 3, (0.2 + 0.3 + 1) / 3, 0.5 / 3]
    assert results.transfer(rows, curves, chosen=[1, 2, 2]) == pytest.approx(
        {
            "fwt": np.mean(forward),
            "nbt": ((0.5 + 0.75) / 2 + 0.75 + 0) / 3,
            "auc": np.mean([(forward[0] + 0.5 + 0) / 3, (forward[1] + 0.25) / 2, forward[2]]),
        }
    )


def test_the_heat_map_draws_names_that_look_like_mathematics():
    names = ["$a^^ b$", "x" * 90]
    table = {"measure": "success rate", "tasks": names, "after": names}
    table |= {"scores": [[1, None], [0, 1]], "intervals": [[(0.7, 1), None], [(0, 0.3), None]]}
    figure = results.heat_map(table)
    figure.savefig("map.png", dpi=20)
    assert figure.axes[0].get_xticklabels()[0].get_text() == names[0]


def test_memory_is_bounded_only_shrinks_and_holds_no_held_out_episode():
    run = prepared(3, steps=12, memory=5, batch_size=400)
    drawn = [batch_of(run, 4 * stage).observation["state"][:, 0, 0] for stage in range(3)]
    trained = [{int(each.name[5:]) for each in task.train} for task in run.corpus.tasks]
    assert [set(episodes[:400]) for episodes in drawn] == trained
    second, third = set(drawn[1][400:]), set(drawn[2][400:])
    assert (len(second), len(third), len(third & trained[1])) == (5, 5, 2)
    assert third & trained[0] < second < trained[0]


def test_a_file_that_is_named_twice_puts_no_training_episode_in_the_test_set(tmp_path):
    (tmp_path / "latest.hdf5").symlink_to(robomimic(tmp_path / "a.hdf5", [3] * 10))
    data = [str(tmp_path), str(tmp_path / "a.hdf5")]
    (task,) = load_tasks(LIFELONG.configure({"data": data})).tasks
    names = [each.name for each in (*task.train, *task.validation, *task.test)]
    assert len(names) == len(set(names)) == 10


def test_demonstrations_longer_than_the_episode_limit_are_warned_of(caplog):
    values = {"data": [str(robomimic("a.hdf5", [4, 6, 5]))], "env": [shown("Left")[1]]}
    values["inputs"] = ["state"]
    for limit, warned in (5, False), (4, True):
        load_tasks(LIFELONG.configure(values | {"episode_limit": limit}))
        assert ("Raise --episode-limit" in caplog.text) == warned


def test_a_task_with_many_test_episodes_counts_no_more_than_another():
    def outcome(*row):
        return pooled([Scores(values, "action error") for values in row], "ab")

    uneven = outcome([0.9, 1.1], [0.0, 0.2] * 9)
    assert uneven.score == pytest.approx(0.55)
    assert np.mean(uneven.interval) == pytest.approx(0.55, abs=0.1)
    even = outcome([5, 5.1], [5.3, 5.4])
    assert even.interval == stats.mean_interval([5, 5.1, 5.3, 5.4])


def test_normalisation_comes_from_the_training_split_alone():
    run = prepared(1, demonstrations=3)
    numbers = [int(episode.name[5:]) for episode in run.corpus.train]
    assert np.mean(numbers) != 4.5
    assert run.policy.normalisers[0].centre[0] == pytest.approx(np.mean(numbers))


@pytest.mark.parametrize("per_example", [True, False])
def test_the_fisher_is_the_mean_square_of_each_examples_gradient_or_of_the_batchs(per_example):
    run = prepared(
        1, method="ewc", steps=4, ewc={"steps": 1, "examples": 6, "per_example": per_example}
    )
    agent, batch = run.agent, nested.to_device(batch_of(run, 3), "cpu")
    agent.at = TaskSchedule(run.config, 1).at(4)
    agent.learn(batch)
    losses = (agent.loss(nested.take(batch, [n])).total for n in range(6))
    each = torch.stack(
        [torch.autograd.grad(one, agent.network.head.layer.bias)[0] for one in losses]
    )
    expected = each.square().mean(0) if per_example else each.mean(0).square()
    assert torch.allclose(agent.method.fisher[-1], expected, rtol=1e-3, atol=1e-7)


def test_a_stronger_penalty_holds_the_weights_closer():
    def drift(strength):
        torch.manual_seed(0)
        run = prepared(2, method="ewc", steps=60, ewc={"steps": 2, "strength": strength})
        first, losses = nested.to_device(batch_of(run, 0), "cpu"), {}
        for step in range(1, 57):
            run.advance(step)
            losses[step] = run.agent.loss(first).total.item()
        return abs(losses[56] - losses[30])

    assert drift(1e6) < drift(0) / 3


@pytest.mark.parametrize("method", get_args(Method))
def test_an_update_reads_nothing_back_from_the_device(method):
    """On the meta device tensors have no values, so any read raises."""
    values = {"method": method, "steps": 40, "inputs": ["state", "front"]}
    run = prepared(2, **values)
    batch = nested.to_device(batch_of(run, 20), "meta")  # The second task's first, with any memory.
    agent = build_agent(Lifelong, run.policy, run.config, torch.device("meta"))
    agent.at = TaskSchedule(run.config, 2).at(21)
    metrics = agent.learn(batch)
    assert {"loss/nll", "grad_norm"} <= metrics.keys()
    assert ("agem/conflicts" in metrics) == (method == "agem")
    assert all(value.is_meta and not value.requires_grad for value in metrics.values())


def test_agem_leaves_a_gradient_alone_when_the_memory_has_none():
    gradient = [torch.tensor([1.0, -2])]
    assert not project(gradient, [torch.zeros(2)])
    assert gradient[0].tolist() == [1, -2]


def test_agem_projects_only_a_gradient_that_conflicts():
    reference = [torch.tensor([1.0, 0]), torch.tensor([1.0])]
    agreeing = [torch.tensor([1.0, 5]), torch.tensor([0.0])]
    opposed = [torch.tensor([-3.0, 5]), torch.tensor([1.0])]
    assert (project(agreeing, reference), project(opposed, reference)) == (False, True)
    assert torch.cat(agreeing).tolist() == [1, 5, 0]
    assert torch.cat(opposed).tolist() == [-2, 5, 2]


def test_the_best_validated_weights_are_kept_and_tested_on_other_starts(monkeypatch):
    path, env = shown("Left")
    values = {"data": [str(path)], "env": [env], "steps": 6, "checks": 3, "model.hidden": 8}
    trainer = LIFELONG.build(LIFELONG.configure(values), torch.device("cpu"))
    scores, weights, starts = iter([0, 0.2, 0.9, 0.5]), [], {"validation": set(), "test": set()}
    score, kind = Scorer.__call__, type(gym.make(env).unwrapped)
    reset, seen = kind.reset, []
    monkeypatch.setattr(
        kind, "reset", lambda env, **given: (reset(env, **given), seen.append(tuple(env.point)))[0]
    )

    def scripted(self, number, split, count=None):
        weights.append(trainer.policy.network.state.weight.clone())
        seen.clear()
        score(self, number, split, 5)
        starts[split].update(seen)
        return Scores([next(scores, 1)], "success rate")

    monkeypatch.setattr(Scorer, "__call__", scripted)
    for step in range(1, 7):
        trainer.advance(step)
    assert torch.equal(weights[-1], weights[2])
    assert not torch.equal(weights[-1], weights[3])
    assert min(map(len, starts.values())) >= 5
    assert not starts["validation"] & starts["test"]


def test_a_text_model_embeds_known_and_new_instructions_alike():
    transformers = pytest.importorskip("transformers")
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "go", "left", "right", "up"]
    vocabulary = {w: n for n, w in enumerate(words)}
    transformers.BertTokenizer(vocabulary, do_lower_case=True).save_pretrained("tiny")
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = transformers.BertConfig(vocab_size=9, intermediate_size=8, **sizes)
    transformers.BertModel(config).save_pretrained("tiny")
    module = instructions.Instructions(
        "tiny", **instructions.describe("tiny", ["go left", "go right"], {})
    )
    module.fit()
    left, right, shouted, up = module(["go left", "go right", "GO LEFT", "go up"])
    assert torch.allclose(left, -right, atol=1e-4)
    assert torch.allclose(left, shouted, atol=1e-4)
    assert not torch.allclose(left, up, atol=1e-2)


@pytest.mark.parametrize(
    ("other", "names"), [("go", ["a", "b"]), (None, ["a.hdf5", "b.hdf5", "c.hdf5"])]
)
def test_files_with_one_instruction_are_named_by_their_stems_unless_a_name_is_learned(other, names):
    texts = ["go", "go", other][: len(names)]
    data = [
        saved(f"{stem}.hdf5", reaching(seed=seed, **{"instruction": text} if text else {}))
        for seed, (stem, text) in enumerate(zip("abc", texts, strict=False))
    ]
    tasks = load_tasks(LIFELONG.configure({"data": data})).tasks
    assert [Path(task.name).name for task in tasks] == names
