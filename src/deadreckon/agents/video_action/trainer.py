"""A run of video-action: demonstrations and plain video, and a score for each of the four uses."""

import dataclasses
import logging
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from statistics import fmean

import numpy as np

from deadreckon import viz
from deadreckon.agents.video_action import videos
from deadreckon.agents.video_action.config import VideoActionConfig
from deadreckon.agents.video_action.labelling import with_actions
from deadreckon.agents.video_action.policy import WorldPolicy
from deadreckon.compat.demonstrations import as_known
from deadreckon.data.demos import Demonstrations, Episode
from deadreckon.data.demos.episodes import fields_of
from deadreckon.data.demos.gathering import expert_demonstrations, read_all
from deadreckon.data.demos.renaming import applicable, renamed
from deadreckon.data.demos.splits import digest
from deadreckon.envs.episodes import Split
from deadreckon.errors import InputError
from deadreckon.imitation import evaluation, world
from deadreckon.imitation.corpus import Corpus, Task, load_corpus, maker_for
from deadreckon.imitation.evaluation import Scores
from deadreckon.imitation.examples import ChunkExamples, Draws, Examples
from deadreckon.imitation.trainer import ImitationTrainer
from deadreckon.nn.vae import SameVae
from deadreckon.run.media import Video
from deadreckon.runtime import nested
from deadreckon.runtime.seeds import generator
from deadreckon.types import Record, Spec, StateDict
from deadreckon.wording import BASELINES

_WINDOWS = {"validation": 64, "test": 1_024}
_BATCH, _VIDEO_STEPS, _VIDEO_SIDE = 32, 200, 128
_log = logging.getLogger("deadreckon")


class VideoActionTrainer(ImitationTrainer):
    config: VideoActionConfig
    policy: WorldPolicy
    policy_kind = WorldPolicy

    @classmethod
    def load(cls, config: VideoActionConfig, earlier: Spec | None) -> Corpus:
        """Episodes with actions are held out if there are any. Then all video goes to training."""
        maker, episodes, plain = maker_for(config), read_all(config.data), read_all(config.videos)
        if maker and not config.data:
            usual = 80 if config.subject.startswith("MetaWorld/") else 600
            episodes = [*expert_demonstrations(maker, config.demonstrations or usual)]
        if labelled := [episode for episode in episodes if episode.has_actions]:
            episodes, plain = labelled, [e for e in episodes if not e.has_actions] + plain
        fps = config.fps or videos.usual_rate(episodes) or videos.usual_rate(plain)
        if config.fps and not videos.usual_rate(episodes):
            source = episodes[0].source
            _log.warning("%s does not give its frame rate, and is left as it is.", source)
        theirs = applicable(config.rename, fields_of(plain))
        ours = applicable(config.rename, fields_of(episodes))
        rename = tuple(text for text in config.rename if text in ours or text not in theirs)
        own = dataclasses.replace(config, rename=rename)
        corpus = load_corpus(own, videos.at_rate(episodes, fps), maker, earlier)
        _check_usable(corpus)
        corpus.add_task(config.subject, maker, corpus.episodes, always_hold_out=True)
        (task,) = corpus.tasks
        plain = videos.without_overlap(as_known(config, plain), task.episodes)
        if corpus.digests and (held_out := {*map(corpus.digest, [*task.validation, *task.test])}):
            plain = [e for e in plain if not e.has_actions or digest(e) not in held_out]
        plain = renamed(plain, applicable(corpus.renames + theirs, fields_of(plain)))
        plain = [videos.conformed(each, corpus.inputs, config.keeps_aspect) for each in plain]
        Demonstrations("", plain).check()
        corpus.tasks = [dataclasses.replace(task, train=[*task.train, *videos.at_rate(plain, fps)])]
        return corpus

    def examples(self, policy: WorldPolicy) -> Examples:
        episodes, updates = self.corpus.train, self.config.labelling
        if updates and len({each.has_actions for each in episodes}) == 2:
            episodes = with_actions(policy, episodes, updates)
        return Examples(policy, episodes, training=True)

    def draws(self, examples: Examples, size: int) -> Draws:
        """Plain video has its share however much of it there is."""
        shown = sum(len(each) for each in self.corpus.train if each.has_actions)
        if shown in (0, len(examples)):
            return super().draws(examples, size)
        share = self.config.video_share
        shares = {(0, shown): 1 - share, (shown, len(examples)): share}
        return Draws(self.config, examples, size, shares)

    def parts(self) -> StateDict:
        return super().parts() | ({"vae": SameVae(self.policy.vae)} if self.policy.vae else {})

    @classmethod
    def score(cls, policy: WorldPolicy, task: Task, split: Split, count: int, seed: int) -> Scores:
        if not task.env:
            episodes, of = task.scored(split)
            return _errors(policy, episodes, split, seed, of)
        scores = super().score(policy, task, split, count, seed)
        if not (held_out := getattr(task, split)):
            return scores
        errors = _errors(policy, held_out, split, seed, "").metrics
        return dataclasses.replace(scores, metrics=errors | scores.metrics)

    @classmethod
    def media(cls, policy: WorldPolicy, task: Task, seed: int) -> dict[str, Callable[[], object]]:
        media = super().media(policy, task, seed) if policy.spec["acts"] else {}
        if task.test:
            media["predictions"] = partial(_film, policy, task.test[0], seed)
        return media


def _check_usable(corpus: Corpus) -> None:
    config, source, action = corpus.config, corpus.episodes[0].source, corpus.action
    if not any(field.is_image for field in corpus.inputs.values()):
        advice = " Add -pixels to the task's name." if config.subject.startswith("MetaW") else ""
        raise InputError(
            f"video-action needs a camera, and {source} gives only {[*corpus.inputs]}.{advice}"
        )
    if action and not action.dtype.startswith("float"):
        raise InputError(f"video-action needs continuous actions, and {source} has {action.dtype}.")
    if config.env and not action:
        raise InputError(f"{source} has no actions, so nothing could act in {config.env}.")
    if not action and min(map(len, corpus.episodes)) <= config.chunk_length:
        corpus.episodes = [each for each in corpus.episodes if len(each) > config.chunk_length]
        if not corpus.episodes:
            raise InputError(f"The videos end within a chunk of {config.chunk_length} steps.")


def _errors(
    policy: WorldPolicy, episodes: Sequence[Episode], split: Split, seed: int, of: str
) -> Scores:
    """The policy's or, without actions, its video's. The other uses join the metrics."""
    found = _errors_of_uses(policy, episodes, _WINDOWS[split], seed)
    uses: Record = defaultdict(dict)
    for (kind, use), values in found.items():
        uses[kind][use] = fmean(values)
    if split == "test":
        uses["parameters"] = sum(each.numel() for each in policy.network.parameters())
    if not policy.spec["acts"]:
        if not found:
            raise InputError(f"The videos end within a chunk of {policy.chunks.shape[0]} steps.")
        return Scores(found["frame_error", "video_prediction"], "frame error", of, dict(uses))
    scores = evaluation.action_errors(policy, episodes, split, seed, of)
    uses["action_error"] |= {
        "policy": fmean(scores.values),
        "mean_action": scores.metrics[BASELINES["mean_chunk"]],
        "held_state": scores.metrics[BASELINES["holding_still"]],
    }
    return dataclasses.replace(scores, metrics=scores.metrics | uses)


def _errors_of_uses(
    policy: WorldPolicy, episodes: Sequence[Episode], windows: int, seed: int
) -> dict[tuple[str, str], list[float]]:
    """Mean squared errors, one for each episode. Pixels run from 0 to 1."""
    rng, chunk = generator(seed, "uses"), policy.chunks.shape[0]
    episodes = [each for each in episodes if len(each) > chunk]
    if not episodes:
        return {}
    examples, most = Examples(policy, episodes), windows // len(episodes)
    own = [evaluation.scored_steps(episode, chunk + 1, most) for episode in episodes]
    # Shuffled, because wrong_actions gives each window the actions of its neighbour.
    order = rng.permutation(sum(map(len, own)))
    numbers = np.repeat(np.arange(len(own)), [*map(len, own)])[order]
    steps = examples.windows.starts[numbers] + np.concatenate(own)[order]
    parts = [dict(_uses(policy, *batch, rng)) for batch in examples.batches(steps, _BATCH)]
    errors = nested.concatenate(parts)
    return {
        use: [float(each[numbers == number].mean()) for number in range(len(own))]
        for use, each in errors.items()
    }


def _uses(
    policy: WorldPolicy, batch: ChunkExamples, texts: list[str], rng: np.random.Generator
) -> Iterator[tuple[tuple[str, str], np.ndarray]]:
    present = batch.observation, texts, rng
    given: Record = {"video_prediction": None}
    if policy.spec["acts"]:
        given |= {"forward_dynamics": batch.actions, "wrong_actions": np.roll(batch.actions, 1, 0)}
        chunks = policy.chunks.as_actions(world.inverse_dynamics(policy, *present, batch.future))
        yield ("action_error", "inverse_dynamics"), np.square(chunks - batch.actions)
    frames = {use: world.predict_frames(policy, *present, each) for use, each in given.items()}
    frames["last_frame"] = {name: batch.observation[name][:, -1] for name in policy.views}
    for use, frame in frames.items():
        gaps = (frame[camera] / 255 - batch.future[camera] / 255 for camera in policy.views)
        by_camera = [np.square(gap).mean((1, 2, 3)) for gap in gaps]
        yield ("frame_error", use), np.stack(by_camera, axis=1)


def _film(policy: WorldPolicy, episode: Episode, seed: int) -> Video:
    """For each camera a row: the true future, video prediction, and forward dynamics."""
    examples, rng, parts = Examples(policy, [episode]), generator(seed, "film"), []
    steps = np.arange(max(1, len(episode) - policy.chunks.shape[0]))[:_VIDEO_STEPS]
    for batch, texts in examples.batches(steps, _BATCH):
        predict = partial(world.predict_frames, policy, batch.observation, texts, rng)
        given = [None, batch.actions] if policy.spec["acts"] else [None]
        parts.append([batch.future, *map(predict, given)])
    columns, zoom = nested.concatenate(parts), max(1, _VIDEO_SIDE // policy.config.shape.image_size)
    clips = [c[name].repeat(zoom, 1).repeat(zoom, 2) for name in policy.views for c in columns]
    return Video(viz.video_grid(clips, columns=len(columns)), episode.fps or 10)
