"""rejax's PPO on its own CartPole. It takes settings as JSON.

For each line on standard input, it makes `rollouts` iterations, and prints their CPU-seconds. With
"stop_at", it instead trains until 128 greedy episodes average that, and prints its steps, or null.
"""

import json
import sys
import time

import jax
import rejax

settings = json.loads(sys.argv[1])
rollouts, goal, seed = settings.pop("rollouts"), settings.pop("stop_at", None), settings.pop("seed")
most = settings.pop("steps", 0)
agent = rejax.PPO.create(env="CartPole-v1", **settings)
state = agent.init_state(jax.random.PRNGKey(seed))
train = jax.jit(lambda s: jax.lax.fori_loop(0, rollouts, lambda _, s: agent.train_iteration(s), s))

if goal is None:
    for _ in sys.stdin:
        began = time.process_time()
        state = jax.block_until_ready(train(state))
        print(time.process_time() - began, flush=True)
else:
    score = jax.jit(lambda s: agent.eval_callback(agent, s, s.rng)[1].mean())
    while state.global_step < most and not (solved := score(state := train(state)) >= goal):
        pass
    print(json.dumps(int(state.global_step) if solved else None))
