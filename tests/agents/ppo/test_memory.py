import numpy as np
import pytest
import torch

import deadreckon as dr
from deadreckon.agents.ppo.recipe import PPO
from deadreckon.nn.memory import Memory

from support import simulators
from support.problems import Cue

QUICK = {"eval_every": 0, "video": False, "random_episodes": 0, "test_episodes": 40}


@pytest.mark.parametrize("seed", range(4))
def test_a_memory_gives_the_same_in_pieces_and_forgets_earlier_episodes(seed):
    torch.manual_seed(seed)
    memory, inputs = Memory(3, 5, span=2 + 3 * seed), torch.randn(4, 23, 3)
    with torch.no_grad():
        memory.by_delay.normal_(0, 0.1), memory.by_age.normal_(0, 0.1)
        first = torch.rand(4, 23) < 0.1
        first[:, [0, 15]] = True
        whole, _ = memory(inputs, first, memory.blank(4))
        carry, pieces = memory.blank(4), []
        for piece in zip(*(x.split([1, 1, 7, 1, 13], 1) for x in (inputs, first)), strict=True):
            features, carry = memory(*piece, carry)
            pieces.append(features)
        afresh, _ = memory(inputs[:, 15:], first[:, 15:], memory.blank(4))
    torch.testing.assert_close(torch.cat(pieces, 1), whole, atol=1e-4, rtol=0)
    torch.testing.assert_close(afresh, whole[:, 15:], atol=1e-4, rtol=0)


@pytest.mark.slow
def test_it_recalls_a_cue_from_before_the_rollout_and_so_do_the_loaded_and_the_exported(cli):
    """A rollout has four steps of each episode, which lasts six."""
    settings = {
        "env": Cue,
        "rollout_size": 128,
        "batch_size": 32,
        "steps": 8_000,
        "span": 8,
        **QUICK,
    }
    assert dr.train_agent("ppo", folder="without", **settings).score < 0.8
    result = dr.train_agent("ppo", folder="run", memory=True, **settings)
    assert result.score == 1

    episodes = np.array([[1, 0, 0, 0, 0, 3], [2, 0, 0, 0, 0, 3]])
    for cue in (0, 1, 0):
        result.policy.reset()
        assert [result.policy.act(seen) for seen in episodes[cue]][-1] == cue

    if torch.__version__ >= "2.13":
        assert cli("export", "run", "--onnx", "model.onnx").status == 0
        session = pytest.importorskip("onnxruntime").InferenceSession("model.onnx")
        carried = [each for each in session.get_inputs() if each.name.startswith("carry")]
        carry = {each.name: np.zeros((2, *each.shape[1:]), np.float32) for each in carried}
        for time, seen in enumerate(episodes.T):
            given = {"observation": seen, "first": np.full(2, time == 0), **carry}
            action, *after = session.run(["action", *(f"next_{name}" for name in carry)], given)
            carry = dict(zip(carry, after, strict=True))
        assert action.tolist() == [0, 1]


@pytest.mark.parametrize("simulator", [simulators.Counting, simulators.Tensors])
def test_learning_starts_from_the_probabilities_that_acted_in_a_batched_simulator(simulator):
    values = {"env": simulator, "envs": 8, "rollout_size": 40, "memory": True, "span": 4}
    trainer = PPO.build(PPO.configure(values), torch.device("cpu"))
    for step in range(8, 88, 8):
        trainer.advance(step)
    policy, choose, chosen = trainer.policy, trainer.policy.choose, []

    def watched(*arguments, **options):
        choice, carry = choose(*arguments, **options)
        chosen.append(policy.distribution.log_prob_and_entropy(choice.output, choice.action)[0])
        return choice, carry

    policy.choose = watched
    for step in range(88, 120, 8):
        trainer.advance(step)
    batch = trainer.agent.sample(trainer.source)
    trainer.close()
    assert batch.log_prob.std() > 0
    torch.testing.assert_close(batch.log_prob, torch.stack(chosen, 1), atol=1e-5, rtol=0)


@pytest.mark.slow
def test_an_imitation_policy_has_the_same_memory():
    settings = {"model.temporal": "memory", "video": False}
    result = dr.train_agent("lifelong", smoke=True, folder="run", settings=settings)
    assert any(isinstance(module, Memory) for module in result.policy.module.modules())
