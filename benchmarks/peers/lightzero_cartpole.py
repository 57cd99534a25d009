"""LightZero's MuZero on CartPole-v0 with its shipped config, until it scores 200 on 3 episodes."""

import sys

if __name__ == "__main__":
    import torch
    from lzero.entry import train_muzero
    from zoo.classic_control.cartpole.config import cartpole_muzero_config as shipped

    torch.set_num_threads(1)
    shipped.main_config.policy.cuda = False
    shipped.create_config.env_manager.type = "base"  # In this process, like ours.
    configs = [shipped.main_config, shipped.create_config]
    train_muzero(configs, seed=int(sys.argv[1]), max_env_step=shipped.max_env_step)
