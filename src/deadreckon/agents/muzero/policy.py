"""Acting by search in a planning model."""

from collections.abc import Callable
from functools import cached_property, partial
from typing import Generic, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from deadreckon import search
from deadreckon.agents.muzero.actions import Draws, actions_for
from deadreckon.agents.muzero.board_model import BoardModel
from deadreckon.agents.muzero.config import MuZeroConfig
from deadreckon.agents.muzero.efficientzero_model import EfficientZeroModel
from deadreckon.agents.muzero.latent_model import LatentModel
from deadreckon.agents.muzero.model import Model
from deadreckon.agents.muzero.own_model import OwnModel
from deadreckon.agents.muzero.stones_model import StonesModel
from deadreckon.envs.batch import TimeStep
from deadreckon.envs.history import recent_observations
from deadreckon.games.base import Board
from deadreckon.models.normalisers import STATISTICS
from deadreckon.optim.averaging import EMA
from deadreckon.policy.actor import Analysis
from deadreckon.policy.export import Graph
from deadreckon.runtime import nested
from deadreckon.runtime.draws import TensorGenerator, seeded
from deadreckon.runtime.graphs import CUDAGraph
from deadreckon.runtime.nested import Nested
from deadreckon.search.simulation import NotFiniteError
from deadreckon.train.environment import spaces_of
from deadreckon.types import Spec

A = TypeVar("A", np.ndarray, Tensor)
F = TypeVar("F", search.Found, search.FoundOnDevice)

_NETWORKS: dict[str, Callable[..., Model]] = {
    "latent": LatentModel,
    "efficientzero": EfficientZeroModel,
    "board": BoardModel,
    "stones": StonesModel,
}


class Plan(NamedTuple, Generic[A]):
    """A search's result, over the W edges of each root."""

    action: A  # [B, ...], in the model's terms.
    policy: A  # [B, W]
    value: A  # [B]
    candidates: A | None  # [B, W, ...]: the action on each edge, if they were sampled.
    visits: A  # [B, W]
    q: A  # [B, W]
    network_value: A  # [B]: the model's own value of the root.
    prior: A  # [B, ...]: the policy head's output there.


class _Node(NamedTuple):
    """What the search keeps of a state."""

    state: Nested
    value: Tensor


class Planner(nn.Module):
    def __init__(self, config: MuZeroConfig, spec: Spec) -> None:
        super().__init__()
        self.observation_space, actions = spaces_of(spec)
        if spec.get("board"):
            self.observation_space = Board(-np.inf, np.inf, self.observation_space.shape)
        self._config = config
        self.actions = actions_for(actions, config)
        kind = OwnModel if config.model.factory else _NETWORKS[config.network]
        self.model: Model = kind(config, self.observation_space, self.actions)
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
        return self._config.graphs and self.device.type in ("cuda", "meta")

    def act(
        self, timestep: TimeStep, memory: Nested, rng: np.random.Generator
    ) -> tuple[np.ndarray, Nested]:
        frames = recent_observations(timestep, memory, self._config.frame_stack)
        plan = self.plan(frames, self.actions.legal(timestep.legal), rng)
        return self.actions.to_env(self.shrunk(plan)), frames

    def shrunk(self, plan: Plan[np.ndarray], kept: np.ndarray | None = None) -> np.ndarray:
        """The action to take. The best of a few continuous samples is noisy, so it is shrunk.

        It keeps the share `kept` [B, 1], or else `search.shrink`, of its distance from the mean.
        """
        shrink = self._config.search.shrink
        if self.actions.discrete or shrink == 1:
            return plan.action
        mean = plan.prior[:, : plan.action.shape[1]]
        return mean + np.asarray(shrink if kept is None else kept, np.float32) * (
            plan.action - mean
        )

    def analyse(self, timestep: TimeStep, memory: Nested, rng: np.random.Generator) -> Analysis:
        frames = recent_observations(timestep, memory, self._config.frame_stack)
        plan = self.plan(frames, self.actions.legal(timestep.legal), rng)
        edges = np.indices(plan.policy.shape)[1] if plan.candidates is None else plan.candidates
        taken = [self.shrunk(plan._replace(action=edge)) for edge in edges.swapaxes(0, 1)]
        return Analysis(
            action=self.actions.to_env(self.shrunk(plan)),
            value=plan.value,
            actions=np.stack([*map(self.actions.to_env, taken)], axis=1),
            probabilities=plan.policy,
            q_values=np.where(plan.visits > 0, plan.q, np.nan),
            visits=plan.visits,
        )

    @torch.no_grad()
    def plan(
        self,
        frames: Nested,
        legal: np.ndarray | None,
        rng: np.random.Generator,
        noise: float = 0,
        temperature: float = 0,
    ) -> Plan[np.ndarray]:
        """Search from observations [B, stack, ...], with a mask as `actions.legal` gives it."""
        if self.searches_on_device:
            return self._plan_through_device(frames, legal, rng, noise, temperature)
        root, mask, prior = self._root(nested.to_device(frames, self.device), legal, rng)
        if compiled := self.searched.compiled(self.discount):
            root = root._replace(state=self.searched.latent(root.state.state))
        run = self._rule(search.puct, search.gumbel, temperature)
        found = run(root, compiled or partial(self._step, rng), legal=mask, noise=noise, rng=rng)
        return self._plan(found, *nested.to_numpy((root.actions, root.value, prior)))

    def plan_in_tensors(self, frames: Nested, legal: Tensor | None, noise: float) -> Plan[Tensor]:
        """`plan` with torch's random numbers. If it `searches_on_device`, it never waits."""
        if self.searches_on_device:
            return self._graph(frames, legal, noise, 0.0)
        rng = np.random.default_rng(int(torch.randint(2**62, ())))
        return nested.to_device(self.plan(frames, nested.to_numpy(legal), rng, noise), self.device)

    def graphs(self, observation: Nested) -> dict[str, Graph]:
        """The two inferences, for export. `observation` is a batch to trace and check them on."""
        model, stack = self.searched, self._config.frame_stack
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

        return {
            "": Graph(initial, {"observation": observation}),
            ".recurrent": Graph(recurrent, {"state": state, "action": action}),
        }

    @cached_property
    def _graph(self) -> CUDAGraph[Plan[Tensor]]:
        return CUDAGraph(self._search_on_device, self.device, name="The search")

    @torch.no_grad()
    def _search_on_device(
        self, frames: Nested, legal: Tensor | None, noise: float, temperature: float | Tensor
    ) -> Plan[Tensor]:
        rng = TensorGenerator(self.device)
        root, mask, prior = self._root(frames, legal, rng)
        run = self._rule(search.puct_on_device, search.gumbel_on_device, temperature)
        found = run(root, partial(self._step, rng), legal=mask, noise=noise)
        return self._plan(found, root.actions, root.value, prior)

    def _plan_through_device(
        self,
        frames: Nested,
        legal: np.ndarray | None,
        rng: np.random.Generator,
        noise: float,
        temperature: float,
    ) -> Plan[np.ndarray]:
        # Each size needs a graph, so an evaluation's dwindling batch is padded to a power of two.
        count = len(nested.leaves(frames)[0])
        rows = np.arange(1 << (count - 1).bit_length()).clip(max=count - 1)
        inputs = nested.to_device(nested.take((frames, legal), rows), self.device)
        changing = torch.full((), temperature, device=self.device) if temperature else 0.0
        with seeded(self.device, int(rng.integers(2**62))):
            found = self._graph(*inputs, noise, changing)
        plan = nested.take(nested.to_numpy(found), slice(count))
        if np.isnan(plan.value).any():
            raise NotFiniteError("The model's output for a state in the search is not finite.")
        return plan

    def _root(
        self, frames: Nested, legal: Nested, rng: Draws
    ) -> tuple[search.Root, Nested, Tensor]:
        """A search's root, in the support's units, with its mask and the policy head's output."""
        value, _, prior, state = self.searched.initial_inference(frames)
        logits, legal, candidates = self.actions.propose(prior, legal, rng)
        if codes := self._config.model.codes:
            ours = logits.new_ones(len(value), logits.shape[1] - codes, dtype=torch.bool)
            ours = ours if legal is None else torch.as_tensor(legal, device=logits.device)
            legal = torch.cat([ours, ours.new_zeros(len(value), codes)], 1)
        value = self.searched.scale.inverse(value)
        return search.Root(logits, value, _Node(state, value), candidates), legal, prior

    def _rule(
        self, puct: Callable[..., F], gumbel: Callable[..., F], temperature: float | Tensor
    ) -> Callable[..., F]:
        """The search that the settings choose, with those settings."""
        settings = self._config.search
        run = partial(puct, scaling=settings.scaling, temperature=temperature)
        if settings.rule == "gumbel":
            run = partial(
                gumbel,
                considered=settings.considered,
                value_scale=settings.value_scale,
                least_spread=settings.least_spread,
            )
        return partial(run, simulations=settings.simulations)

    def _plan(self, found: F, candidates: Nested, network_value: Nested, prior: Nested) -> Plan:
        width = found.policy.shape[1] - self._config.model.codes
        policy, visits, q = (each[:, :width] for each in (found.policy, found.visits, found.q))
        scale = self.searched.scale
        unit: Nested = scale.unit if isinstance(q, Tensor) else scale.unit.numpy(force=True)
        value, q, network_value = found.value * unit, q * unit, network_value * unit
        return Plan(found.action, policy, value, candidates, visits, q, network_value, prior)

    def _step(self, rng: Draws, parent: _Node, action: Tensor) -> search.Step:
        value, reward, logits, state = self.searched.recurrent_inference(parent.state, action)
        value, reward = map(self.searched.scale.inverse, (value, reward))
        logits, legal, candidates = self.actions.propose(logits, None, rng)
        node = _Node(state, value)
        step = search.Step(reward, self.discount, logits, value, node, legal, None, candidates)
        if not self._config.model.codes:
            return step
        # The agent's action earns the expected reward and leads to an afterstate. Only chance's
        # move there takes a time step.
        width = self.actions.policy_width
        chance, ours = action < width, torch.arange(logits.shape[1], device=action.device) < width
        discount, legal = torch.where(chance, 1.0, self.discount), ours != chance[:, None]
        # The chance baseline: an outcome's reward cancels how far it falls from the afterstate's
        # value, so that only what the search finds below it changes that value.
        deviation = (self.discount * value - parent.value) * self._config.search.chance_baseline
        reward = torch.where(chance, reward, -deviation)
        return step._replace(reward=reward, discount=discount, legal=legal, chance=chance)
