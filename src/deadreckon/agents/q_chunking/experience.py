"""Steps as q-chunking keeps them: the encoder's features, flat actions, and success as reward."""

import logging
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from deadreckon.agents.q_chunking.policy import BestOfN
from deadreckon.arrays import host
from deadreckon.data.demos import Episode
from deadreckon.data.demos.endings import check_rewards, successes, terminations
from deadreckon.envs.episodes import success_in
from deadreckon.envs.step import Step, TimeStep
from deadreckon.envs.vector import Envs
from deadreckon.errors import InputError, RunError
from deadreckon.imitation.evaluation import BATCH
from deadreckon.imitation.examples import Examples
from deadreckon.imitation.execution import PlannedActions
from deadreckon.imitation.keys import matched
from deadreckon.nn.history import recent_observations
from deadreckon.replay.buffer import Recorded
from deadreckon.runtime import nested
from deadreckon.runtime.draws import Rng
from deadreckon.runtime.nested import Nested
from deadreckon.train.collector import Collector
from deadreckon.types import Values
from deadreckon.wording import some

_log = logging.getLogger("deadreckon")


class Practice:
    """Steps `envs` with the policy. `collector` has all that lasts from one step to the next."""

    def __init__(self, policy: BestOfN, envs: Envs, rng: Rng, discount: float) -> None:
        self._policy, self._discount = policy, discount
        self.collector = Collector(envs, self._act, rng, torch.device("cpu"))

    def step(self) -> tuple[Step, Values]:
        policy, (taken, values) = self._policy, self.collector.step()
        step = nested.to_numpy(taken._replace(info=(), carry=None))
        newest, history = matched(step.next_observation, policy.inputs), policy.config.history
        following = recent_observations(newest, step.first & False, self._recent, history)
        seen, following = (
            _encoded(policy, policy.as_trained(each), policy.vectors_of(self._texts))
            for each in (self._recent, following)
        )
        step = step._replace(observation=seen, next_observation=following)
        step = step._replace(action=_vectors(policy, step.action))
        if not policy.by_success:
            if taken.successes and policy.config.reward == "auto":
                raise RunError(
                    "The environment reports success after all, which it did not in the first "
                    "episodes. Start again with --reward success, or --reward environment."
                )
            return step, values
        success = np.array([bool(success_in(info)) for info in taken.info])
        ended = step.terminated | step.truncated
        reward = _success_as_reward(success, ended, self._discount)
        return step._replace(reward=reward, terminated=step.terminated | (ended & success)), values

    def _act(self, timestep: TimeStep, carry: Nested, rng: Rng) -> tuple[Nested, Nested]:
        """A checkpoint holds only plain tuples, and gives back tensors."""
        recent, plan, lasted = nested.to_numpy(carry) or (None, None, None)
        carry = (recent, PlannedActions(*plan), lasted) if plan else None
        action, (self._recent, plan, lasted) = self._policy.act(timestep, carry, rng)
        self._texts = self._policy.or_default(timestep.instruction, len(action))
        return action, (self._recent, tuple(plan), lasted)


def are_labelled(episodes: Sequence[Episode]) -> bool:
    """Whether all of them say if they succeeded. If none does, all must have rewards."""
    labels, source = successes(episodes), episodes[0].source
    if all(each is not None for each in labels):
        if not any(each is not None and each.any() for each in labels):
            raise InputError(
                f"None of the {len(episodes)} episodes of {source} succeeded, so there is nothing "
                "to learn from. Record more, or add demonstrations that have success labels."
            )
        if all(each is not None and each[-1] for each in labels):
            _log.warning("Every episode succeeded. To keep the failures, record with --failures.")
        return True
    lacking = [e for e, label in zip(episodes, labels, strict=True) if label is None]
    if len(lacking) < len(episodes):
        raise InputError(
            f"{lacking[0].source} has no success labels in {len(lacking)} episodes "
            f"({some([each.name for each in lacking])}), and the others have them."
        )
    if lacking := [each for each in episodes if "reward" not in each.columns]:
        raise InputError(
            f"{lacking[0].source} has neither success labels nor rewards. Give each episode a "
            "'success', as deadreckon data collect --failures does."
        )
    check_rewards(episodes, is_alone=True)
    return False


def rollouts(policy: BestOfN, episodes: Sequence[Episode], discount: float) -> Iterator[Recorded]:
    """One that was cut off loses its last step, whose outcome the policy's inputs may not show."""
    outcomes = terminations(episodes), successes(episodes)
    for episode, terminated, success in zip(episodes, *outcomes, strict=True):
        examples, steps, parts = Examples(policy, [episode]), np.arange(len(episode)), []
        for batch, _ in examples.batches(steps, BATCH):
            parts.append((_encoded(policy, *batch[:2]), _vectors(policy, batch.actions[:, 0])))
        states, action = nested.concatenate(parts)
        if policy.by_success and success is not None:
            reward = _success_as_reward(success, steps == steps[-1], discount)
            terminated |= bool(success[-1])
        else:
            reward = episode.read("reward").ravel()
        if count := len(steps) - (not terminated):
            states = nested.take(states, np.arange(count + 1).clip(max=steps[-1]))
            yield Recorded(states, action[:count], reward[:count], terminated, {})


def _success_as_reward(success: np.ndarray, ended: np.ndarray, discount: float) -> np.ndarray:
    """A value is then the discounted share of all time to come that is spent in success."""
    return success * np.where(ended, 1, 1 - discount)


def _vectors(policy: BestOfN, actions: np.ndarray) -> np.ndarray:
    return host(policy.chunks.vectors(torch.as_tensor(actions)[:, None]))[:, 0]


@torch.no_grad()
def _encoded(policy: BestOfN, observation: Nested, instruction: Tensor | np.ndarray) -> Nested:
    """From `sized` inputs [B, history, ...]."""
    observation, instruction = nested.to_device((observation, instruction), policy.device)
    seen = policy.centred(observation)
    features = policy.encode(seen, instruction).vector.float()
    return nested.to_numpy({"features": features, "state": policy.state_of(seen)[:, -1]})
