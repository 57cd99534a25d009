"""Acting by search in a planning model."""

from collections.abc import Callable
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from deadreckon import search
from deadreckon.agents.muzero.actions import Draws, actions_for
from deadreckon.agents.muzero.board_model import BoardModel
from deadreckon.agents.muzero.config import MuZeroConfig
from deadreckon.agents.muzero.efficientzero_model import EfficientZeroModel
from deadreckon.agents.muzero.latent_model import LatentModel
from deadreckon.agents.muzero.model import Model
from deadreckon.agents.muzero.own_model import OwnModel
from deadreckon.agents.muzero.stones_model import StonesModel
from deadreckon.envs.step import TimeStep
from deadreckon.games.base import Board
from deadreckon.nn import STATISTICS
from deadreckon.optim.averaging import EMA
from deadreckon.policy.base import Analysis, Export, Policy
from deadreckon.runtime import nested
from deadreckon.runtime.draws import Rng, TensorGenerator, seeded
from deadreckon.runtime.graphs import CUDAGraph
from deadreckon.runtime.nested import Nested
from deadreckon.search.simulation import NotFiniteError
from deadreckon.types import Spec

_NETWORKS: dict[str, Callable[..., Model]] = {
    "mlp": LatentModel,
    "residual": LatentModel,
    "efficientzero": EfficientZeroModel,
    "board": BoardModel,
    "stones": StonesModel,
    "custom": OwnModel,
}


class SearchResult(NamedTuple):
    """A search's result, over the W edges of each root."""

    action: Tensor  # [B, ...], in the model's terms.
    policy: Tensor  # [B, W]
    value: Tensor  # [B]
    candidates: Tensor | None  # [B, W, ...]: the action on each edge, if they were sampled.
    visits: Tensor  # [B, W]
    q: Tensor  # [B, W]
    network_value: Tensor  # [B]: the model's own value of the root.
    prior: Tensor  # [B, ...]: the policy head's output there.


class _Node(NamedTuple):
    """What the search keeps of a state."""

    state: Nested
    value: Tensor


class Planner(Policy):
    config: MuZeroConfig

    def __init__(self, config: MuZeroConfig, spec: Spec) -> None:
        super().__init__(config, spec)
        if spec.get("board") and config.model.declared_layout:
            self.observation_space = Board(-np.inf, np.inf, self.observation_space.shape)
        self.actions, kind = actions_for(self.action_space, config), _NETWORKS[config.model.network]
        self.model: Model = kind(config, spec, self.observation_space, self.actions)
        self.ema = EMA(self.model, config.model.ema, share=STATISTICS) if config.model.ema else None
        if self.ema:
            self.averaged = self.ema.model
        self.discount = config.discount * (-1 if spec["players"] == 2 else 1)
        """Negative where two take turns: what is good for the next to move is bad for this one."""

    @property
    def searched(self) -> Model:
        """The model that searches use: `model`, or its moving average."""
        return self.ema.model if self.ema else self.model

    @property
    def device(self) -> torch.device:
        return self.model.support.centres.device

    @property
    def searches_on_device(self) -> bool:
        return self.config.graphs and self.device.type in ("cuda", "meta")

    def act(
        self, timestep: TimeStep, carry: Nested, rng: Rng, sample: bool = False
    ) -> tuple[Tensor, Nested]:
        """With `sample`, the action is drawn from the search's improved policy."""
        frames, carry = self.frames(timestep, carry)
        plan = self.plan(frames, self.actions.legal(timestep.legal), rng)
        if sample:
            noise = nested.to_device(np.float32(rng.gumbel(size=plan.policy.shape)), self.device)
            edge = (plan.policy.log() + noise).argmax(1)
            plan = plan._replace(action=_edges(plan)[torch.arange(len(edge)), edge])
        return self.actions.to_env(self.shrunk(plan)), carry

    def shrunk(self, plan: SearchResult, kept: Tensor | None = None) -> Tensor:
        """The action to take. The best of a few continuous samples is noisy, so it is shrunk.

        It keeps the share `kept` [B, 1], or else `search.shrink`, of its distance from the mean.
        """
        shrink = self.config.search.shrink
        if self.actions.discrete or shrink == 1:
            return plan.action
        mean = plan.prior[:, : plan.action.shape[1]]
        return mean + (shrink if kept is None else kept) * (plan.action - mean)

    def analyse(self, timestep: TimeStep, carry: Nested, rng: Rng) -> Analysis:
        plan = self.plan(self.frames(timestep, carry)[0], self.actions.legal(timestep.legal), rng)
        taken = [self.shrunk(plan._replace(action=edge)) for edge in _edges(plan).unbind(1)]
        return Analysis(
            action=self.actions.to_env(self.shrunk(plan)),
            value=plan.value,
            actions=torch.stack([*map(self.actions.to_env, taken)], 1),
            probabilities=plan.policy,
            q_values=plan.q.masked_fill(plan.visits == 0, torch.nan),
            visits=plan.visits,
        )

    @torch.no_grad()
    def plan(
        self,
        frames: Nested,
        legal: Tensor | None,
        rng: Rng | None,
        noise: float = 0,
        temperature: float = 0,
    ) -> SearchResult:
        """Search from observations [B, stack, ...], with a mask as `actions.legal` gives it.

        Without `rng`, the random numbers are torch's, and a search on the device never waits.
        """
        if not self.searches_on_device:
            rng = rng or np.random.default_rng(int(torch.randint(2**62, ())))
            return self._search(frames, legal, noise, temperature, rng)
        if rng is None:
            return self._graph(frames, legal, noise, 0.0)
        # Each size needs a graph, so an evaluation's dwindling batch is padded to a power of two.
        count = len(nested.leaves(frames)[0])
        rows = torch.arange(1 << (count - 1).bit_length(), device=self.device).clamp(max=count - 1)
        changing = torch.full((), temperature, device=self.device) if temperature else 0.0
        with seeded(self.device, int(rng.integers(2**62))):
            plan = self._graph(*nested.take((frames, legal), rows), noise, changing)
        if plan.value.isnan().any():
            raise NotFiniteError("The model's output for a state in the search is not finite.")
        return nested.take(plan, slice(count))

    def exports(self, timestep: TimeStep) -> dict[str, Export]:
        """The two inferences, without the search."""
        model, stack, observation = self.searched, self.config.frame_stack, timestep.observation
        if stack > 1:
            observation = nested.apply(
                lambda leaf: torch.stack([leaf.roll(k, 0) for k in range(stack)], 1), observation
            )
        state = model.initial_inference(observation).state
        shape = (len(nested.leaves(state)[0]),)
        action = torch.tensor(self.actions.random(np.random.default_rng(0), shape))

        def initial(observation: Nested) -> dict[str, Nested]:
            value, _, policy_logits, state = model.initial_inference(observation)
            return {"value": value, "policy_logits": policy_logits, "state": state}

        def recurrent(state: Nested, action: Tensor) -> dict[str, Nested]:
            output = model.recurrent_inference(state, action)._asdict()
            return {name.replace("state", "next_state"): each for name, each in output.items()}

        largest = model.support.limit * float(model.scale.unit)
        return {
            "": Export(initial, {"observation": observation}, largest),
            ".recurrent": Export(recurrent, {"state": state, "action": action}, largest),
        }

    @cached_property
    def _graph(self) -> CUDAGraph[SearchResult]:
        return CUDAGraph(self._search, self.device, name="The search")

    @torch.no_grad()
    def _search(
        self,
        frames: Nested,
        legal: Tensor | None,
        noise: float,
        temperature: float | Tensor,
        rng: Rng | None = None,
    ) -> SearchResult:
        """On the host with `rng`, and on the device without."""
        settings, draws = self.config.search, rng or TensorGenerator(self.device)
        root, mask, prior = self._root(frames, legal, draws)
        if compiled := None if rng is None else self.searched.compiled(self.discount):
            root = root._replace(state=self.searched.latent(root.state.state))
        run = partial(search.puct, scaling=settings.scaling, temperature=temperature)
        if settings.rule == "gumbel":
            run = partial(
                search.gumbel,
                considered=settings.considered,
                value_scale=settings.value_scale,
                least_spread=settings.least_spread,
            )
        found = run(
            root,
            compiled or partial(self._step, draws),
            simulations=settings.simulations,
            legal=mask,
            noise=noise,
            rng=rng,
            on_device=rng is None,
        )
        edges = np.s_[:, : found.policy.shape[1] - self.config.model.codes]
        results = (
            found.action,
            found.policy[edges],
            found.value,
            found.visits[edges],
            found.q[edges],
        )
        action, policy, value, visits, q = nested.to_device(results, self.device)
        value, q, network_value = map(self.searched.scale, (value, q, root.value))
        candidates: Nested = root.actions
        return SearchResult(action, policy, value, candidates, visits, q, network_value, prior)

    def _root(
        self, frames: Nested, legal: Nested, rng: Draws
    ) -> tuple[search.Root, Nested, Tensor]:
        """A search's root, in the support's units, with its mask and the policy head's output."""
        value, _, prior, state = self.searched.initial_inference(frames)
        logits, legal, candidates = self.actions.propose(prior, legal, rng)
        if codes := self.config.model.codes:
            ours = logits.new_ones(len(value), logits.shape[1] - codes, dtype=torch.bool)
            ours = ours if legal is None else torch.as_tensor(legal, device=logits.device)
            legal = torch.cat([ours, ours.new_zeros(len(value), codes)], 1)
        value = self.searched.scale.inverse(value)
        return search.Root(logits, value, _Node(state, value), candidates), legal, prior

    def _step(self, rng: Draws, parent: _Node, action: Tensor) -> search.Step:
        value, reward, logits, state = self.searched.recurrent_inference(parent.state, action)
        value, reward = map(self.searched.scale.inverse, (value, reward))
        logits, legal, candidates = self.actions.propose(logits, None, rng)
        node = _Node(state, value)
        step = search.Step(reward, self.discount, logits, value, node, legal, None, candidates)
        if not self.config.model.codes:
            return step
        # The agent's action earns the expected reward and leads to an afterstate. Only chance's
        # move there takes a time step.
        width = self.actions.policy_width
        chance, ours = action < width, torch.arange(logits.shape[1], device=action.device) < width
        discount, legal = torch.where(chance, 1.0, self.discount), ours != chance[:, None]
        # The chance baseline: an outcome's reward cancels how far it falls from the afterstate's
        # value, so that only what the search finds below it changes that value.
        deviation = (self.discount * value - parent.value) * self.config.search.chance_baseline
        reward = torch.where(chance, reward, -deviation)
        return step._replace(reward=reward, discount=discount, legal=legal, chance=chance)


def _edges(plan: SearchResult) -> Tensor:
    """The action on each edge, [B, W, ...]."""
    if plan.candidates is not None:
        return plan.candidates
    return torch.arange(plan.policy.shape[1], device=plan.policy.device).expand_as(plan.policy)
