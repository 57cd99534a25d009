"""rejax on a task of the suite. It trains in gymnax's copy, and is scored in Gymnasium's.

The settings are those of its own configs/gymnax.
"""

import jax
import rejax
from watch import Watch

PPO = {"num_envs": 5, "num_steps": 100, "num_epochs": 5, "num_minibatches": 5}
PPO |= {"learning_rate": 7.5e-4, "max_grad_norm": 0.5, "agent_kwargs": {"activation": "tanh"}}
DQN = {"agent": "DuelingQNetwork", "agent_kwargs": {"activation": "swish"}, "num_envs": 10}
DQN |= {"batch_size": 100, "max_grad_norm": 10, "learning_rate": 1e-3, "num_epochs": 5}
DQN |= {"buffer_size": 10_000, "fill_buffer": 1000, "exploration_fraction": 0.5, "eps_end": 0.05}
COPYING, SWISH = {"target_update_freq": 200}, {"agent_kwargs": {"activation": "swish"}}
SETTINGS = {
    "CartPole-v1": {
        "PPO": PPO,
        "DQN": DQN | {"buffer_size": 50_000, "fill_buffer": 5000, "polyak": 0.98},
    },
    "Acrobot-v1": {"PPO": PPO | {"normalize_observations": True}, "DQN": DQN | COPYING},
    "MountainCar-v0": {
        "PPO": PPO | {"num_envs": 10, "num_steps": 20, "learning_rate": 2.5e-4, "gae_lambda": 0.98},
        "DQN": (DQN | COPYING | {"num_envs": 5, "learning_rate": 5e-3, "gamma": 1.0})
        | {"agent_kwargs": {"activation": "tanh"}},
    },
    "Pendulum-v1": {
        "PPO": (PPO | SWISH | {"num_envs": 100, "num_epochs": 10, "num_minibatches": 10})
        | {"learning_rate": 1e-3, "max_grad_norm": 10, "gamma": 0.995, "ent_coef": 0.0}
        | {"normalize_observations": True, "total_timesteps": 150_000},
        "SAC": (SWISH | {"num_envs": 1, "buffer_size": 10_000, "fill_buffer": 256, "polyak": 0.98})
        | {"batch_size": 256, "learning_rate": 0.01, "num_epochs": 1, "total_timesteps": 10_000}
        | {"normalize_observations": True},
    },
}

watch = Watch()
name, kind, seed = (watch.task[key] for key in ("env", "agent", "seed"))
settings = {"total_timesteps": 100_000, **SETTINGS[name][kind]}
agent = getattr(rejax, kind).create(env=name, **settings)
state, iterations = agent.init_state(jax.random.PRNGKey(seed)), 1 if kind == "PPO" else 100
train = jax.jit(
    lambda s: jax.lax.fori_loop(0, iterations, lambda _, s: agent.train_iteration(s), s)
)


@jax.jit
def greedy(state, seen):
    """Its own `make_act` samples, which would hold it to a harder rule than the others."""
    if agent.normalize_observations:
        seen = agent.normalize_obs(state.obs_rms_state, seen)
    if kind == "DQN":
        return agent.agent.apply(state.q_ts.params, seen).argmax(1)
    found = agent.actor.apply(state.actor_ts.params, seen, method="_action_dist")
    if kind == "PPO":
        return found.mode()
    return agent.action_space.high * jax.numpy.tanh(found.mode())


while state.global_step < agent.total_timesteps:
    state = jax.block_until_ready(train(state))
    watch(lambda seen, state=state: greedy(state, seen), state.global_step)
watch(lambda seen: greedy(state, seen), state.global_step, is_last=True)
