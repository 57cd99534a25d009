"""A policy that fits a corpus, and an environment if there is one."""

import logging

import gymnasium as gym
import numpy as np

from deadreckon.agents.cloning.config import CloningConfig
from deadreckon.agents.cloning.corpus import Corpus
from deadreckon.agents.cloning.policy import ChunkPolicy
from deadreckon.envs.episodes import Episodes
from deadreckon.errors import InputError
from deadreckon.imitation import datasets
from deadreckon.imitation.examples import Examples, distinct_instructions
from deadreckon.imitation.keys import Keys
from deadreckon.imitation.policy import describe, describe_live
from deadreckon.nn import instructions
from deadreckon.runtime import nested
from deadreckon.types import Record

_SAMPLE = 10_000  # Windows that the statistics of chunks are taken from.
_log = logging.getLogger("deadreckon")


def build_policy(
    config: CloningConfig, corpus: Corpus, env: gym.Env | None
) -> tuple[ChunkPolicy, Record]:
    """The policy, and the spec from which it can be built again."""
    envs = {} if env is None else {config.subject: env}
    observations, _ = datasets.spaces_for(corpus.inputs, corpus.action, {})
    actions = datasets.spaces_for(corpus.inputs, corpus.action, envs)[1]
    actions = datasets.checked_actions(corpus.episodes, corpus.action, actions if envs else None)
    starts = [Episodes(each, "validation", (config.seed,)) for each in envs.values()]
    # Only training's words count: any other would have weights that nothing has trained.
    language = instructions.describe(config.language, distinct_instructions(corpus.train), {})
    names = corpus.train[0].names
    spec = describe(observations, actions, corpus.inputs) | {
        "instructions": {**language, "known": distinct_instructions(corpus.episodes)},
        "names": {key: list(names[key]) for key in [*corpus.inputs, "action"] if names.get(key)},
        "renames": corpus.renames,
    }
    foreign = starts if config.data else []
    policy = ChunkPolicy(config, spec := spec | describe_live(corpus.train, corpus.inputs, foreign))
    for start in starts:
        _check_start(policy, start)
    policy.fit(corpus.train, to="range")
    _fit_chunks(policy, corpus)
    return policy, spec


def fit_to_env(policy: ChunkPolicy, env: gym.Env) -> None:
    """For a saved policy, which may have been trained with another environment, or with none."""
    datasets.check_env(policy.config.subject, env, policy.inputs, policy.action_field)
    start, space = Episodes(env, "validation", (policy.config.seed,)), env.action_space
    _check_start(policy, start)
    policy.ranges.check(datasets.matched(start.observation, policy.inputs))
    policy.orient_to(env)
    chunks = policy.chunks
    if isinstance(space, gym.spaces.Box) and not chunks.is_discrete:
        chunks.space = space
        return
    taught = chunks.as_actions(np.eye(chunks.shape[1]))[chunks.high.numpy(force=True) > 0]
    if not (chunks.is_discrete and all(action in space for action in taught)):
        raise InputError(f"The environment takes {space}, and the policy gives {policy.actions}.")


def _check_start(policy: ChunkPolicy, start: Episodes) -> None:
    """What `act` would refuse on a robot, such as a camera of another shape, gets no score."""
    Keys(policy.inputs, {}, ()).batch_of(datasets.matched(start.observation, policy.inputs))
    if not policy.needs_instruction:
        return
    if not start.instruction:
        raise InputError(
            f"The demonstrations have several instructions, and {policy.config.subject} gives "
            "none. Have its reset return info['instruction'], or train with --language none."
        )
    policy.instructions.check(start.instruction)


def _fit_chunks(policy: ChunkPolicy, corpus: Corpus) -> None:
    state = {name: policy.inputs[name] for name in policy.state}
    examples = Examples(policy, corpus.train, state, history=1, chunk=policy.config.chunk)
    sample = nested.to_device(
        examples[np.arange(0, len(examples), 1 + len(examples) // _SAMPLE)], "cpu"
    )
    every = np.concatenate([episode.read("action") for episode in corpus.train])[:, None]
    newest = policy.newest_state({**sample.observation, "action": sample.actions})
    policy.chunks.fit(
        sample.actions, newest, nested.to_device(every, "cpu"), policy.config.relative
    )
    if count := int(policy.chunks.follows.sum()):
        message = "%d of the action's %d numbers follow the state, and are learned relative to it."
        _log.warning(message, count, policy.chunks.shape[1])
