"""A new policy that fits a corpus: untrained, or continuing from a pretrained one."""

import logging
from pathlib import Path
from typing import Any

import numpy as np

from deadreckon.agents.video_action.config import VideoActionConfig
from deadreckon.agents.video_action.corpus import Corpus, recorded
from deadreckon.agents.video_action.examples import Examples, instruction_of
from deadreckon.agents.video_action.network import Network
from deadreckon.agents.video_action.policy import WorldPolicy
from deadreckon.agents.video_action.recipes import VIDEO_ACTION
from deadreckon.data.demos import Episode, Field
from deadreckon.envs import spaces
from deadreckon.envs.making import make_env
from deadreckon.errors import InputError
from deadreckon.imitation import datasets
from deadreckon.models import instructions
from deadreckon.policy.saved import read_pretrained
from deadreckon.runtime import nested
from deadreckon.runtime.modules import check_fit

_SAMPLE = 256  # Windows that the statistics of change are taken from.
_log = logging.getLogger("deadreckon")


def build_policy(config: VideoActionConfig, corpus: Corpus) -> tuple[WorldPolicy, dict[str, Any]]:
    """The policy, and the spec from which it can be built again."""
    earlier = config.pretrained and read_pretrained(
        Path(config.pretrained), "video-action", VIDEO_ACTION
    )
    action = corpus.action or Field((1,), "float32")
    observations, actions = datasets.space_of(corpus.inputs), datasets.box_of(action)
    if config.task:
        with make_env(config.task) as env:
            datasets.check_env(config.task, env, corpus.inputs, action)
            telling = env.reset(seed=0)[1].get("instruction")
            observations, actions = env.observation_space, env.action_space  # type: ignore[assignment]
    before = earlier.spec["instructions"] if earlier else {}
    # Only training's words count: any other would have weights that nothing has trained.
    language = instructions.describe(config.model.language, _told(corpus.train), before)
    acting = [episode for episode in corpus.everything if recorded(episode, "action")]
    spec = {
        "observation_space": spaces.describe(observations),
        "action_space": spaces.describe(actions),
        "acts": corpus.action is not None,
        "inputs": {name: [list(field.shape), field.dtype] for name, field in corpus.inputs.items()},
        "instructions": {**language, "known": _told(corpus.everything)},
        "tasks": [text for text in _told(acting or corpus.everything) if text],
    }
    policy = WorldPolicy(config, spec)
    policy.instructions.fit()
    if config.task and not telling:
        _check_needs_no_instruction(policy, config.task)
    normaliser: Any
    for name, normaliser in zip(policy.state, policy.normalisers, strict=True):
        normaliser.fit([episode for episode in corpus.train if recorded(episode, name)], name)
    if policy.acts:
        policy.action_normaliser.fit(corpus.train, "action")
    if earlier:
        _continue_from(earlier.module.network, policy.network, str(config.pretrained))
    return policy, spec


def fit_change(policy: WorldPolicy, examples: Examples) -> float:
    """Mark the actions that follow the state, and return the frames' mean squared change."""
    if policy.anchor and policy.acts:
        example = nested.to_device(examples[_spread(np.flatnonzero(examples.labelled))], "cpu")
        actions = policy.action_normaliser(example.actions)
        held = policy.action_normaliser(example.present.seen[policy.anchor][:, -1:])
        by_state, by_mean = (
            gap[example.acted].square().mean(0) for gap in (actions - held, actions)
        )
        policy.follows_state.copy_(by_state < by_mean / 2)
    example = nested.to_device(examples[_spread(np.arange(len(examples)))], "cpu")
    change = policy.encode_frame(example.present, example.future)
    return max(float(change.square().mean()), 1e-5)


def _check_needs_no_instruction(policy: WorldPolicy, env: str) -> None:
    try:
        policy.told(None, 1)
    except InputError:
        raise InputError(
            f"The demonstrations have several instructions, and {env} gives none. Have its reset "
            "return info['instruction'], or add --model.language none."
        ) from None


def _told(episodes: list[Episode]) -> list[str]:
    return list(dict.fromkeys(map(instruction_of, episodes)))


def _spread(indices: np.ndarray) -> np.ndarray:
    return indices[:: 1 + len(indices) // _SAMPLE]


def _continue_from(old: Network, new: Network, source: str) -> None:
    """Another robot has other actions, state or cameras, and the layers for those start afresh."""
    theirs, ours = old.state_dict(), new.state_dict()
    misfits = {
        key.partition(".")[0]
        for key in ours
        if key in theirs and ours[key].shape != theirs[key].shape
    }
    fresh = [part for part in Network.BOUND_TO_DATA if part in misfits]
    weights = theirs | {key: value for key, value in ours.items() if key.partition(".")[0] in fresh}
    check_fit(ours, weights, f"The model in {source} differs in size, history or chunk")
    new.load_state_dict(weights)
    if fresh:
        _log.warning("The data differs from that of %s, so these start afresh: %s.", source, fresh)
