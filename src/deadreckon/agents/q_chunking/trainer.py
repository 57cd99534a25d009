"""Q-chunking's trainer: it practises in an environment, or learns from recorded rollouts."""

import contextlib
import dataclasses
import logging
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import torch

from deadreckon import fingerprints
from deadreckon.agents.q_chunking.agent import QChunking
from deadreckon.agents.q_chunking.experience import Practice, are_labelled, rollouts
from deadreckon.agents.q_chunking.policy import BestOfN
from deadreckon.agents.q_chunking.recipe import QChunkingConfig
from deadreckon.data.demos import Episode
from deadreckon.data.demos.endings import check_rewards, flags, successes
from deadreckon.envs.vector import Envs
from deadreckon.errors import InputError
from deadreckon.imitation.corpus import Corpus, Task, maker_for
from deadreckon.imitation.fitting import fit_to_env, read_for
from deadreckon.imitation.pretrained import resumed_run
from deadreckon.imitation.trainer import ImitationTrainer
from deadreckon.nn.normalisers import ReturnNormaliser
from deadreckon.nn.precision import fastest_products
from deadreckon.policy.saved import SavedPolicy, fill, find_policy, read_weights
from deadreckon.replay.buffer import Replay
from deadreckon.replay.source import ReplaySource
from deadreckon.runtime import nested, ranks
from deadreckon.runtime.seeds import generator
from deadreckon.train.building import build_agent
from deadreckon.train.episodes import run_episodes
from deadreckon.train.fingerprint import check_data
from deadreckon.train.learning import Learning
from deadreckon.train.logs import Bounds
from deadreckon.train.trainer import Outcome, estimated, revalidation_seed
from deadreckon.types import Spec, StateDict, Values

_TRIALS = 20
_log = logging.getLogger("deadreckon")


class PracticeTrainer(Learning):
    """Steps are environment steps, or with data are updates."""

    def __init__(self, config: QChunkingConfig, device: torch.device) -> None:
        super().__init__(config.graphs, device)
        self.config, self.total, self.stride = config, config.steps, config.stride
        self._task, self._closing = Task(config.subject, maker_for(config)), contextlib.ExitStack()
        self.keeps_best, (weights, spec) = bool(self._task.env), _starting_point(config, device)
        self.policy = BestOfN(config, {"by_success": True, **spec}).eval()
        fill(self.policy, weights, spec, f"The network of {config.pretrained} does not fit")
        self.policy.to(device).require_actions()
        if self._task.env:
            with self._task.env.make() as env:
                fit_to_env(self.policy, self._task.name, env)
        corpus = _read(self.policy) if config.data else None
        self._choose_reward(corpus.episodes if corpus else ())
        self.spec = {name: fact for name, fact in self.policy.spec.items() if name != "untrained"}
        self.spec |= {"scored_steps": self.policy.critics.steps}
        self.agent = build_agent(QChunking, self.policy, config, device)
        self._returns = ReturnNormaliser(self.agent.discount, self.policy.scale)
        if corpus:
            self.source = _source(self.policy, corpus.episodes, self.agent.discount)
            self.fingerprint = _fingerprint(corpus)
            for episode in self.source.host.episodes() if "by_success" not in spec else ():
                self._returns.update_with_episode(episode.reward)
            return
        assert self._task.env
        if not config.updates_by(config.steps):
            _log.warning("Nothing will be learned: the warm-up takes %d steps.", config.warmup)
        envs = Envs(self._task.env, config.envs, seed=config.seed, workers=config.workers)
        self._envs = self._closing.enter_context(envs)
        rng = generator(config.seed, "explore", ranks.rank())
        self._practice = Practice(self.policy, envs, rng, self.agent.discount)
        self.source = ReplaySource(Replay(config.replay_size, seed=config.seed), device)

    @property
    def envs(self) -> Envs:
        return super().envs if self.config.data else self._envs

    def parts(self) -> StateDict:
        parts = self.agent.parts()
        if self.config.data:
            return parts | self.source.parts()
        parts |= {"features": self.source.host}  # Not "replay", which others would read as logs.
        acting = {"envs": self._envs, "collector": self._practice.collector}
        return parts | acting | {"returns": self._returns}

    def advance(self, step: int) -> Values:
        config, values = self.config, dict[str, object]()
        with fastest_products(config.precision, self.agent.device):
            if not config.data:
                taken, logged = self._practice.step()
                values |= logged
                self.source.add(taken)
                if not self.policy.by_success:
                    self._returns.update(taken.reward, taken.terminated)
            values |= self._learn(config.updates_by(step) - config.updates_by(step - self.stride))
        return values

    def validate(self) -> Values:
        if not self._task.env:
            return {"score": _estimate(self.policy, self.source).score}
        found = self._played(self.config.eval_episodes, self.config.seed)
        return {"score": found.score, **found.metrics}

    def revalidate(self) -> Outcome | None:
        return self._played(2 * self.config.eval_episodes, revalidation_seed(self.config.seed))

    def test(self, folder: Path) -> Outcome:
        config = self.config
        if not self._task.env:
            return _estimate(self.policy, self.source)
        outcome = ImitationTrainer.final(self.policy, [self._task], None, config.seed, config.video)
        if self.policy.by_success and not any(e.reward.any() for e in self.source.host.episodes()):
            return outcome.warning(
                "No episode in replay succeeded, so practice had nothing to learn from. Start from "
                "a policy that sometimes does."
            )
        return outcome

    def close(self) -> None:
        self._closing.close()

    def _played(self, count: int, seed: int) -> Outcome:
        return ImitationTrainer.score(self.policy, self._task, "validation", count, seed).outcome()

    def _choose_reward(self, episodes: Sequence[Episode]) -> None:
        """Success where it is reported, as a reward at each step may pay for never finishing."""
        policy, config = self.policy, self.config
        by_success = config.reward == "success" or (
            config.reward == "auto" and self._is_reported(episodes)
        )
        if episodes and config.reward != "environment":
            if (is_labelled := are_labelled(episodes)) < by_success:
                raise InputError(
                    f"{self._task.name} reports success, and {episodes[0].source} has no success "
                    "labels. Record the rollouts with deadreckon data collect --failures."
                )
            by_success = is_labelled
        elif episodes:
            check_rewards(episodes, is_alone=True)
        if "untrained" not in policy.spec and by_success != policy.by_success:
            had, has = ("success", "rewards")[:: 1 if policy.by_success else -1]
            raise InputError(f"{config.pretrained} learned from {had}, and here are only {has}.")
        policy.by_success = policy.spec["by_success"] = by_success
        _log.warning("It learns from %s.", "success" if by_success else "the rewards")

    def _is_reported(self, episodes: Sequence[Episode]) -> bool:
        """Some environments speak of success only when there is one, which takes trials to see."""
        config, env = self.config, self._task.env
        if not env or any(each is not None for each in successes(episodes)):
            return bool(episodes)
        play = partial(run_episodes, self.policy, env, split="validation", seed=config.seed)
        trials = (
            play(count, limit=config.episode_limit, copies=config.envs) for count in (1, _TRIALS)
        )
        return any(trial.reports_success for trial in trials)


def _starting_point(config: QChunkingConfig, device: torch.device) -> tuple[StateDict, Spec]:
    """The weights and the spec of the policy to improve. On a resume, the run has its own."""
    if config.pretrained:
        weights, spec = read_weights(*find_policy(resumed_run(config) or Path(config.pretrained)))
    else:
        untrained = dataclasses.replace(config, lr_updates=1, learner=None)
        with contextlib.closing(ImitationTrainer(untrained, device)) as imitation:
            weights, spec = imitation.policy.state_dict(), imitation.spec
    return weights, spec if "by_success" in spec else {
        **spec,
        "untrained": ["critics.", "scale.", "maturity"],
    }


def _read(policy: BestOfN) -> Corpus:
    corpus, bounds = read_for(policy, policy.config), Bounds(policy.chunks.space)
    for episode in corpus.episodes:
        bounds.fitted(episode)
    bounds.check(corpus.episodes[0].source)
    corpus.tasks.append(Task(policy.config.subject, None, corpus.episodes))
    return corpus


def _fingerprint(corpus: Corpus) -> dict[str, object]:
    """Features round differently on another processor, so it is of the data as it was read."""
    outcomes = (
        (each.ending, flags(each, "success"), "reward" in each.columns and each.read("reward"))
        for each in corpus.episodes
    )
    return {**corpus.fingerprint, "outcomes": fingerprints.hashed(nested.leaves([*outcomes]))}


def _source(policy: BestOfN, episodes: Sequence[Episode], discount: float) -> ReplaySource:
    rows = sum(len(each) + 1 for each in episodes)
    replay = Replay.of_episodes(rollouts(policy, episodes, discount), rows, policy.config.seed)
    return ReplaySource(replay, policy.device)


@torch.no_grad()
def _estimate(policy: BestOfN, source: ReplaySource) -> Outcome:
    seen = source.observations(torch.as_tensor(source.host.starts()))["features"][:, 0]
    values = policy.value(policy.critics.state(seen))
    return estimated(values, "success" if policy.by_success else "return")


def evaluate_saved(
    saved: SavedPolicy, *, episodes: int | None, seed: int | None, video: bool
) -> Outcome:
    policy, config = saved.module.requires_grad_(False), saved.config
    if config.task or "data" in saved.changed:
        return ImitationTrainer.evaluate_saved(saved, episodes=episodes, seed=seed, video=video)
    check_data(saved, _fingerprint(corpus := _read(policy)))
    return _estimate(policy, _source(policy, corpus.episodes, config.discount))
