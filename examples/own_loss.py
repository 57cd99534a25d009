"""A term of your own in an agent's loss, with a module of its own: DQN that also predicts rewards.

Or, from this folder: deadreckon train dqn --learner own_loss:RewardPredicting
"""

from torch import nn

import deadreckon as dr


class RewardPredicting(dr.agents.DQN):
    def __init__(self, policy, config):
        super().__init__(policy, config)
        # Whatever module is added here is trained, saved and resumed with the rest.
        self.reward_head = nn.Linear(config.hidden[-1], policy.values[-1].out_features)

    def loss(self, batch):
        hidden = self.policy.values[:-1](batch.observation)
        predicted = self.reward_head(hidden).gather(1, batch.action).mean(1)
        error = nn.functional.mse_loss(predicted, batch.reward)
        return super().loss(batch).plus(reward=0.1 * error)  # It is logged as loss/reward.


if __name__ == "__main__":
    result = dr.train_agent("dqn", learner=RewardPredicting, folder="runs/rewards")
    print(result.score)
