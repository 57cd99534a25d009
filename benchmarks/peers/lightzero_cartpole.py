"""LightZero's MuZero on CartPole-v0 with its shipped config, until an evaluation is good enough.

Arguments: an evaluation's episodes, the updates between evaluations, the score to reach, the
CPU-seconds after which it gives up, and the seed.
"""

import os
import signal
import sys


def give_up(*_):
    os.write(1, b"Stopped at the limit.\n")
    os._exit(0)


if __name__ == "__main__":
    episodes, updates, solved, limit, seed = map(int, sys.argv[1:])
    signal.signal(signal.SIGPROF, give_up)
    signal.setitimer(signal.ITIMER_PROF, limit)

    import torch
    from lzero.entry import train_muzero
    from zoo.classic_control.cartpole.config import cartpole_muzero_config as shipped

    torch.set_num_threads(1)
    config = shipped.main_config
    config.policy.update(cuda=False, eval_freq=updates, evaluator_env_num=episodes)
    config.env.update(stop_value=solved, evaluator_env_num=episodes, n_evaluator_episode=episodes)
    shipped.create_config.env_manager.type = "base"  # In this process, like ours.
    train_muzero([config, shipped.create_config], seed=seed, max_env_step=shipped.max_env_step)
