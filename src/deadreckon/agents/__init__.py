"""The agents, and the names from which one is made.

For a loss of your own, subclass an agent and pass it to `train_agent` as `learner=`.
"""

import importlib
from typing import TYPE_CHECKING

_HOMES = {
    "agents.alphazero.agent": ["AlphaZero"],
    "agents.dqn.agent": ["DQN"],
    "agents.iql.agent": ["IQL"],
    "agents.lifelong.agent": ["Lifelong"],
    "agents.muzero.agent": ["MuZero"],
    "agents.muzero.model": ["NetworkOutput"],
    "agents.ppo.agent": ["PPO"],
    "agents.q_chunking.agent": ["QChunking"],
    "agents.sac.agent": ["SAC"],
    "agents.sac.xqc": ["XQC"],
    "imitation.agent": ["Cloning"],
    "policy.base": ["Analysis", "Policy"],
    "replay.transitions": ["Transitions"],
    "train.agent": ["Agent", "Decision", "Loss", "OffPolicyAgent"],
    "train.offline": ["OfflineTrainer"],
    "train.trainer": ["Outcome", "Trainer"],
}
_HOME_OF = {name: home for home, names in _HOMES.items() for name in names}

__all__ = sorted(_HOME_OF)

if TYPE_CHECKING:
    from deadreckon.agents.alphazero.agent import AlphaZero
    from deadreckon.agents.dqn.agent import DQN
    from deadreckon.agents.iql.agent import IQL
    from deadreckon.agents.lifelong.agent import Lifelong
    from deadreckon.agents.muzero.agent import MuZero
    from deadreckon.agents.muzero.model import NetworkOutput
    from deadreckon.agents.ppo.agent import PPO
    from deadreckon.agents.q_chunking.agent import QChunking
    from deadreckon.agents.sac.agent import SAC
    from deadreckon.agents.sac.xqc import XQC
    from deadreckon.imitation.agent import Cloning
    from deadreckon.policy.base import Analysis, Policy
    from deadreckon.replay.transitions import Transitions
    from deadreckon.train.agent import Agent, Decision, Loss, OffPolicyAgent
    from deadreckon.train.offline import OfflineTrainer
    from deadreckon.train.trainer import Outcome, Trainer
else:

    def __getattr__(name: str) -> object:
        if name not in _HOME_OF:  # Imported on first use, so that `deadreckon list` needs no torch.
            raise AttributeError(f"module 'deadreckon.agents' has no attribute {name!r}")
        return getattr(importlib.import_module(f"deadreckon.{_HOME_OF[name]}"), name)
