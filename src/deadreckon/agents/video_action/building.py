"""A new policy that fits a corpus: untrained, or continuing from a pretrained one."""

from collections.abc import Sequence

import numpy as np

from deadreckon.agents.video_action.config import VideoActionConfig
from deadreckon.agents.video_action.corpus import Corpus
from deadreckon.agents.video_action.examples import Examples
from deadreckon.agents.video_action.policy import WorldPolicy
from deadreckon.agents.video_action.pretrained import continue_from, read_earlier
from deadreckon.data.demos import Episode, Field, Windows
from deadreckon.envs.episodes import Episodes
from deadreckon.envs.making import make_env
from deadreckon.errors import InputError
from deadreckon.imitation import datasets
from deadreckon.imitation.examples import distinct_instructions
from deadreckon.imitation.policy import describe, describe_live
from deadreckon.nn import instructions
from deadreckon.runtime import nested
from deadreckon.types import Record

_SAMPLE = 256  # Windows that the statistics of change are taken from.


def build_policy(config: VideoActionConfig, corpus: Corpus) -> tuple[WorldPolicy, Record]:
    """The policy, and the spec from which it can be built again."""
    earlier = read_earlier(config, config.pretrained) if config.pretrained else None
    action, instructed = corpus.action or Field((1,), "float32"), True
    observations, actions = datasets.spaces_for(corpus.inputs, action, {})
    starts = []
    if config.task:
        with make_env(config.task) as env:
            observations, actions = datasets.spaces_for(corpus.inputs, action, {config.task: env})
            first = Episodes(env, "validation", (config.seed,))
            instructed, starts = bool(first.instruction), [first]
    before = earlier.spec["instructions"] if earlier else {}
    # Only training's words count: any other would have weights that nothing has trained.
    language = instructions.describe(
        config.model.language, distinct_instructions(corpus.train), before
    )
    labelled = [episode for episode in corpus.episodes if datasets.recorded(episode, "action")]
    spec = describe(observations, actions, corpus.inputs) | {
        "acts": corpus.action is not None,
        "instructions": {**language, "known": distinct_instructions(corpus.episodes)},
        "tasks": [text for text in distinct_instructions(labelled or corpus.episodes) if text],
    }
    spec |= describe_live(corpus.train, corpus.inputs, starts if config.data else [])
    policy = WorldPolicy(config, spec)
    if policy.needs_instruction and not instructed:
        raise InputError(
            f"The demonstrations have several instructions, and {config.task} gives none. Have "
            "its reset return info['instruction'], or add --model.language none."
        )
    policy.fit(corpus.train)
    _mark_relative_actions(policy, corpus.train)
    if earlier:
        continue_from(earlier.module, policy, str(config.pretrained))
    return policy, spec


def measure_motion(policy: WorldPolicy, examples: Examples) -> float:
    """The mean squared change of the frames, as they are diffused."""
    example = nested.to_device(examples[_spread(np.arange(len(examples)))], policy.device)
    now, future = map(policy.framing.centred, (example.present.observation, example.future))
    change = policy.encode_frames(future) - policy.encode_newest(now)
    return max(float(change.square().mean()), 1e-5)


def _mark_relative_actions(policy: WorldPolicy, episodes: Sequence[Episode]) -> None:
    """Mark the action dimensions that track the state, to be diffused relative to it."""
    if not (policy.anchor and policy.acts):
        return
    labelled = [episode for episode in episodes if datasets.recorded(episode, "action")]
    offsets = {policy.anchor: range(1), "action": range(policy.config.chunk)}
    windows = Windows(labelled, offsets, memory=0)
    values, valid, _, _ = nested.to_device(windows[_spread(np.arange(len(windows)))], "cpu")
    actions, held = (policy.action_normaliser(values[name]) for name in ("action", policy.anchor))
    by_state = (actions - held)[valid["action"]].square().mean(0)
    by_mean = actions[valid["action"]].square().mean(0)
    policy.follows_state.copy_(by_state < by_mean / 2)


def _spread(indices: np.ndarray) -> np.ndarray:
    return indices[:: 1 + len(indices) // _SAMPLE]
