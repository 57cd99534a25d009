"""A new policy that fits a corpus: untrained, or continuing from a pretrained one."""

import logging
from pathlib import Path

import numpy as np

from deadreckon.agents.video_action.config import VideoActionConfig
from deadreckon.agents.video_action.corpus import Corpus
from deadreckon.agents.video_action.examples import Examples
from deadreckon.agents.video_action.network import Network
from deadreckon.agents.video_action.policy import WorldPolicy
from deadreckon.agents.video_action.recipes import VIDEO_ACTION
from deadreckon.data.demos import Field
from deadreckon.envs.episodes import Episodes
from deadreckon.envs.making import make_env
from deadreckon.errors import InputError
from deadreckon.imitation import datasets
from deadreckon.imitation.examples import distinct_instructions
from deadreckon.imitation.policy import describe, describe_live
from deadreckon.models import instructions
from deadreckon.policy.saved import read_pretrained
from deadreckon.runtime import nested
from deadreckon.runtime.modules import check_fit
from deadreckon.types import Record

_SAMPLE = 256  # Windows that the statistics of change are taken from.
_log = logging.getLogger("deadreckon")


def build_policy(config: VideoActionConfig, corpus: Corpus) -> tuple[WorldPolicy, Record]:
    """The policy, and the spec from which it can be built again."""
    earlier = None
    if config.pretrained:
        earlier = read_pretrained(Path(config.pretrained), "video-action", VIDEO_ACTION)
    action, instructed = corpus.action or Field((1,), "float32"), True
    observations, actions = datasets.spaces_for(corpus.inputs, action, {})
    starts = []
    if config.task:
        with make_env(config.task) as env:
            observations, actions = datasets.spaces_for(corpus.inputs, action, {config.task: env})
            first = Episodes(env, "validation", (config.seed,))
            instructed, starts = bool(first.instruction), [first.observation]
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
    if earlier:
        _continue_from(earlier.module.network, policy.network, str(config.pretrained))
    return policy, spec


def fit_change(policy: WorldPolicy, examples: Examples) -> float:
    """Mark the actions that follow the state, and return the frames' mean squared change."""
    if policy.anchor and policy.acts:
        example = nested.to_device(examples[_spread(np.flatnonzero(examples.labelled))], "cpu")
        actions = policy.action_normaliser(example.actions)
        held = policy.action_normaliser(example.present.observation[policy.anchor][:, -1:])
        by_state = (actions - held)[example.has_action].square().mean(0)
        by_mean = actions[example.has_action].square().mean(0)
        policy.follows_state.copy_(by_state < by_mean / 2)
    example = nested.to_device(examples[_spread(np.arange(len(examples)))], "cpu")
    change = policy.encode_frame(example.present, example.future)
    return max(float(change.square().mean()), 1e-5)


def _spread(indices: np.ndarray) -> np.ndarray:
    return indices[:: 1 + len(indices) // _SAMPLE]


def _continue_from(old: Network, new: Network, source: str) -> None:
    """Another robot has other actions, state or cameras, and the layers for those start afresh."""
    theirs, ours = old.state_dict(), new.state_dict()
    part = {key: key.partition(".")[0] for key in ours}
    misfits = {part[key] for key in ours.keys() & theirs if ours[key].shape != theirs[key].shape}
    fresh = [name for name in Network.BOUND_TO_DATA if name in misfits]
    weights = theirs | {key: value for key, value in ours.items() if part[key] in fresh}
    check_fit(ours, weights, f"The model in {source} differs in size, history or chunk")
    new.load_state_dict(weights)
    if fresh:
        _log.warning("The data differs from that of %s, so these start afresh: %s.", source, fresh)
