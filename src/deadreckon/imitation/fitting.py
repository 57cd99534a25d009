"""Whether a policy fits an environment, or recordings that it was not built for."""

from collections.abc import Mapping

import gymnasium as gym
import numpy as np

from deadreckon.config.imitation import ImitationConfig
from deadreckon.data.demos import Field
from deadreckon.data.demos.cameras import picture_shape, same_aspect
from deadreckon.data.demos.gathering import read_all
from deadreckon.envs.episodes import Episodes
from deadreckon.errors import InputError
from deadreckon.imitation.corpus import Corpus, is_choice, load_corpus
from deadreckon.imitation.examples import distinct_instructions
from deadreckon.imitation.keys import Keys, matched
from deadreckon.imitation.policy import ChunkPolicy


def fit_to_env(policy: ChunkPolicy, name: str, env: gym.Env) -> None:
    """Raise unless the policy can act in `env`, which need not be the one that it trained for."""
    policy.require_actions()
    chunks, space = policy.chunks, env.action_space
    action = Field(policy.action_space.shape or (), "float32")
    start = first_step(name, env, policy.inputs, action, policy.config)
    policy.ranges.check(matched(start.observation, policy.inputs))
    # A policy of several tasks is given its task's instruction where the environment has none.
    if policy.needs_instruction and not (start.instruction or "tasks" in policy.spec):
        raise InputError(
            f"The demonstrations have several instructions, and {name} gives none. Have its reset "
            "return info['instruction'], or train with the language none."
        )
    policy.instructions.check(start.instruction if policy.listens else None)
    if env.metadata.get("upright"):
        policy.upside_down = frozenset()
    if isinstance(space, gym.spaces.Box) and not chunks.is_discrete:
        chunks.space = space
        return
    taught = chunks.as_actions(np.eye(chunks.shape[1]))[chunks.high.numpy(force=True) > 0]
    if not (chunks.is_discrete and all(action in space for action in taught)):
        raise InputError(
            f"The environment takes {space}, and the policy gives {policy.action_space}."
        )


def read_for(policy: ChunkPolicy, config: ImitationConfig) -> Corpus:
    """The config's data in the terms of a policy that was not built for it, if it fits."""
    corpus = load_corpus(config, read_all(config.data), None, policy.spec, for_earlier=True)
    source, action, space = corpus.episodes[0].source, corpus.action, policy.action_space
    if policy.spec["acts"] and not action:
        raise InputError(f"{source} has no actions to compare the policy's with.")
    shapes = [(name, field, corpus.inputs[name].shape) for name, field in policy.inputs.items()]
    if action and policy.spec["acts"] and not (policy.chunks.is_discrete and is_choice(action)):
        shapes.append(("action", Field(space.shape or (), "float32"), action.shape))
    for name, wanted, shape in shapes:
        is_camera = wanted.is_image and picture_shape(shape)
        fits = is_camera and (same_aspect(shape, wanted.shape) or not policy.config.keeps_aspect)
        if not (fits or shape == wanted.shape):
            raise InputError(
                f"{source} has {name!r} of shape {shape}, and the policy {wanted.shape}."
            )
    rates, fps = {each.fps for each in corpus.episodes if each.fps}, policy.spec["fps"]
    if odd := {rate for rate in rates if fps and round(rate) != round(fps)}:
        raise InputError(
            f"{source} has {min(odd):g} steps a second, and the policy's data {fps:g}."
        )
    for text in distinct_instructions(corpus.episodes) if policy.listens else ():
        policy.instructions.check(text)
    return corpus


def first_step(
    name: str, env: gym.Env, inputs: Mapping[str, Field], action: Field, config: ImitationConfig
) -> Episodes:
    """An episode's start. What `act` would refuse on a robot gets no score either."""
    space = env.action_space
    continuous = isinstance(space, gym.spaces.Box) and space.shape == action.shape
    if not (continuous or (isinstance(space, gym.spaces.Discrete) and action.shape in ((), (1,)))):
        raise InputError(f"{name} takes actions from {space}, and the data's have {action.shape}.")
    start = Episodes(env, "validation", (config.seed,))
    for key, value in (seen := matched(start.observation, inputs)).items():
        offered, wanted = np.shape(value), inputs[key]
        if offered != wanted.shape and not (picture_shape(offered) and wanted.is_image):
            raise InputError(
                f"{name} gives {key!r} of shape {offered}, and the data {wanted.shape}."
            )
    Keys(inputs, {}, (), any_aspect=not config.keeps_aspect).batch_of(seen)
    return start
