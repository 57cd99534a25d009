"""The agents. For a loss of your own, subclass one and pass it to `train_agent` as `learner=`."""

import importlib
from typing import TYPE_CHECKING

__all__ = ["DQN", "PPO", "SAC", "AlphaZero", "Cloning", "Loss", "MuZero", "NetworkOutput"]

if TYPE_CHECKING:
    from deadreckon.agents.alphazero.agent import AlphaZero
    from deadreckon.agents.cloning.agent import Cloning
    from deadreckon.agents.muzero.agent import MuZero
    from deadreckon.agents.muzero.model import NetworkOutput
    from deadreckon.agents.offpolicy.dqn import DQN
    from deadreckon.agents.offpolicy.sac import SAC
    from deadreckon.agents.ppo.agent import PPO
    from deadreckon.train.loss import Loss
else:
    _HOMES = {
        "DQN": "agents.offpolicy.dqn",
        "PPO": "agents.ppo.agent",
        "SAC": "agents.offpolicy.sac",
        "AlphaZero": "agents.alphazero.agent",
        "Cloning": "agents.cloning.agent",
        "Loss": "train.loss",
        "MuZero": "agents.muzero.agent",
        "NetworkOutput": "agents.muzero.model",
    }

    def __getattr__(name: str) -> object:
        if name not in _HOMES:  # Imported on first use, so that `deadreckon list` needs no torch.
            raise AttributeError(f"module 'deadreckon.agents' has no attribute {name!r}")
        return getattr(importlib.import_module(f"deadreckon.{_HOMES[name]}"), name)
