"""Acting by search in a planning model."""

from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from deadreckon import search
from deadreckon.agents.muzero.actions import actions_for
from deadreckon.agents.muzero.config import MuZeroConfig
from deadreckon.agents.muzero.latent_model import LatentModel
from deadreckon.agents.muzero.model import Model
from deadreckon.agents.muzero.own_model import OwnModel
from deadreckon.envs.batch import TimeStep
from deadreckon.envs.history import recent_observations
from deadreckon.policy.actor import Analysis
from deadreckon.policy.export import Graph
from deadreckon.runtime import nested
from deadreckon.runtime.nested import Nested
from deadreckon.train.environment import spaces_of
from deadreckon.types import Spec


class Plan(NamedTuple):
    """A search's result, over the W edges of each root."""

    action: np.ndarray  # [B, ...], in the model's terms.
    policy: np.ndarray  # [B, W]
    value: np.ndarray  # [B]
    candidates: np.ndarray | None  # [B, W, ...]: the action on each edge, if they were sampled.
    visits: np.ndarray  # [B, W]
    q: np.ndarray  # [B, W]


class Planner(nn.Module):
    def __init__(self, config: MuZeroConfig, spec: Spec) -> None:
        super().__init__()
        observations, actions = spaces_of(spec)
        self._config = config
        self.actions = actions_for(actions, config)
        kind = OwnModel if config.model.factory else LatentModel
        self.model: Model = kind(config, observations, self.actions)
        self.discount = config.discount * (-1 if spec["players"] == 2 else 1)
        """Negative where two take turns: what is good for the next to move is bad for this one."""

    def act(
        self, timestep: TimeStep, memory: Nested, rng: np.random.Generator
    ) -> tuple[np.ndarray, Nested]:
        frames = recent_observations(timestep, memory, self._config.frame_stack)
        plan = self.plan(frames, self.actions.legal(timestep.legal), rng)
        return self.actions.to_env(plan.action), frames

    def analyse(self, timestep: TimeStep, memory: Nested, rng: np.random.Generator) -> Analysis:
        frames = recent_observations(timestep, memory, self._config.frame_stack)
        plan = self.plan(frames, self.actions.legal(timestep.legal), rng)
        edges = np.indices(plan.policy.shape)[1] if plan.candidates is None else plan.candidates
        return Analysis(
            action=self.actions.to_env(plan.action),
            value=plan.value,
            actions=np.stack([*map(self.actions.to_env, edges)]),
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
    ) -> Plan:
        """Search from observations [B, stack, ...], with a mask as `actions.legal` gives it."""
        settings, codes, model = self._config.search, self._config.model.codes, self.model
        device = model.support.centres.device
        value, _, logits, state = model.initial_inference(nested.to_device(frames, device))
        logits, legal, candidates = self.actions.propose(logits, legal, rng)
        width = logits.shape[1] - codes
        if codes:
            legal = np.ones((len(value), width), bool) if legal is None else legal
            legal = np.concatenate([legal, np.zeros((len(value), codes), bool)], axis=1)
        compiled = model.compiled(self.discount)
        step = compiled or partial(self._step, rng)
        run = partial(search.puct, scaling=settings.scaling, temperature=temperature)
        if settings.rule == "gumbel":
            run = partial(
                search.gumbel, considered=settings.considered, value_scale=settings.value_scale
            )
        root = search.Root(logits, value, model.latent(state) if compiled else state, candidates)
        found = run(root, step, simulations=settings.simulations, legal=legal, noise=noise, rng=rng)
        policy, visits, q = (each[:, :width] for each in (found.policy, found.visits, found.q))
        return Plan(found.action, policy, found.value, nested.to_numpy(candidates), visits, q)

    def graphs(self, observation: Nested) -> dict[str, Graph]:
        """The two inferences, for export. `observation` is a batch to trace and check them on."""
        model, stack = self.model, self._config.frame_stack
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

    def _step(self, rng: np.random.Generator, state: Nested, action: Tensor) -> search.Step:
        value, reward, logits, state = self.model.recurrent_inference(state, action)
        logits, legal, candidates = self.actions.propose(logits, None, rng)
        step = search.Step(reward, self.discount, logits, value, state, legal, None, candidates)
        if not self._config.model.codes:
            return step
        # The agent's action earns the expected reward and leads to an afterstate. Only chance's
        # move there takes a time step.
        width = self.actions.policy_width
        chance, ours = action < width, torch.arange(logits.shape[1], device=action.device) < width
        discount, legal = torch.where(chance, 1.0, self.discount), ours != chance[:, None]
        return step._replace(reward=reward * chance, discount=discount, legal=legal, chance=chance)
