"""Record a policy's rollouts while someone corrects it, and fine-tune it on the corrections.

    python examples/corrections.py

The built-in task's scripted expert stands in for the person. On a robot, `helper` would read a
leader arm, and `takes_over` a button.
"""

import argparse
from pathlib import Path

import gymnasium as gym
import numpy as np

import deadreckon as dr

TASK = "deadreckon/PickAndPlace"


def takes_over(wanted, action):
    return np.abs(wanted - action).max() > 0.7


def rollouts(env, policy, seeds):
    """Episodes in which the policy acts, except where the helper takes over."""
    helper = env.unwrapped.expert_action
    for seed in seeds:
        (observation, _), steps, ended = env.reset(seed=seed), [], False
        if policy:
            policy.reset()
        while not ended:
            wanted = helper()
            action = policy.act(observation) if policy else wanted
            if intervention := takes_over(wanted, action):
                action = wanted
                policy.reset()  # The rest of its chunk no longer applies.
            steps.append({**observation, "action": action, "intervention": intervention})
            observation, _, terminated, truncated, _ = env.step(action)
            ended = terminated or truncated
        yield dr.nested.stack(steps)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dir", type=Path, default=Path("runs/corrections"))
    parser.add_argument("--steps", type=int, default=1_500)
    parser.add_argument("--episodes", type=int, default=100)
    options = parser.parse_args()
    shown, corrected = options.dir / "shown.hdf5", options.dir / "corrected.hdf5"
    common = {"env": TASK, "steps": options.steps, "test_episodes": options.episodes}
    env = gym.make(TASK)

    dr.demos.write(shown, rollouts(env, None, range(20)))
    first = dr.train_agent("diffusion-policy", folder=options.dir / "first", data=shown, **common)

    dr.demos.write(corrected, rollouts(env, first.policy, range(20, 20 + options.episodes)))
    second = dr.train_agent(
        "diffusion-policy",
        folder=options.dir / "second",
        pretrained=first.folder,
        data=[shown, corrected],
        weight=["intervention=3"],
        **common,
    )
    print(f"Success: {first.score:.0%} before the corrections, and {second.score:.0%} after.")


if __name__ == "__main__":
    main()
