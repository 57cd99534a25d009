"""Your own agent in a Gymnasium loop: Q-learning that resumes in the middle of its episodes."""

import argparse

import numpy as np
import torch
from torch import nn

import deadreckon as dr

DISCOUNT = 0.9


def learn(q, target, update, replay):
    batch = replay.sample(64)  # Windows of one step.
    state, following = torch.as_tensor(replay.observations(batch.rows)).unbind(1)
    action, reward, terminated = dr.nested.to_device(
        (batch.action, batch.reward[:, 0], batch.terminated), "cpu"
    )
    with torch.no_grad():
        wanted = reward + DISCOUNT * ~terminated * target(following).amax(1)
    loss = nn.functional.mse_loss(q(state).gather(1, action)[:, 0], wanted)
    update(loss)
    dr.soft_update(target, q, tau=0.2)
    return loss


def main(args):
    with dr.Run(args.dir, seed=0) as run, dr.Envs("FrozenLake-v1", 8, seed=0) as envs:
        states, actions = envs.observation_space.n, envs.action_space.n
        q, target = (
            nn.Embedding(states, actions, _weight=torch.zeros(states, actions)) for _ in "qt"
        )
        update = dr.Updater(q, torch.optim.Adam(q.parameters(), lr=0.003))
        replay, rng = dr.Replay(10_000, seed=0), np.random.default_rng(0)
        run.restore(q=q, target=target, update=update, envs=envs, replay=replay, rng=rng)

        for step in run.steps(args.steps, stride=len(envs), save_every=1_000, log_every=1_000):
            greedy = q(torch.as_tensor(envs.observation)).argmax(1).numpy()
            exploring = rng.random(len(envs)) > step / args.steps
            t = envs.step(np.where(exploring, rng.integers(actions, size=len(envs)), greedy))
            replay.add(
                t.observation, t.action, t.reward, t.next_observation, t.terminated, t.truncated
            )
            run.log(loss=learn(q, target, update, replay))
            for episode_return in t.returns:
                run.log(success=episode_return)

        dr.save_model(run.folder / "model.safetensors", q)
    print(dr.read_metrics(args.dir)[-1])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dir", default="runs/own-agent")
    parser.add_argument("--steps", type=int, default=16_000)
    main(parser.parse_args())
