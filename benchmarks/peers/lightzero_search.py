"""LightZero's C++ tree, alone and inside its own search loop with the shared network."""

import types

import search_cases as cases
import torch
from lzero.mcts import MuZeroMCTSCtree
from lzero.mcts.ctree.ctree_muzero import mz_tree
from torch.nn import functional


class Network(torch.nn.Module):
    def __init__(self, actions):
        super().__init__()
        layers, embedding = cases.weights(actions)
        self.layers = {name: [*map(torch.from_numpy, pair)] for name, pair in layers.items()}
        self.embedding = torch.from_numpy(embedding)

    def apply_layer(self, name, x):
        return functional.linear(x, *self.layers[name])

    def recurrent_inference(self, state, action):
        hidden = (self.apply_layer("inward", state) + self.embedding[action]).relu()
        state = functional.layer_norm(state + self.apply_layer("outward", hidden), [cases.LATENT])
        thirds = self.apply_layer("trunk", state).relu().chunk(3, dim=-1)
        reward, value, policy = map(self.apply_layer, ["reward", "value", "policy"], thirds)
        return types.SimpleNamespace(
            latent_state=state, reward=reward, value=value, policy_logits=policy
        )


def prepare(kind, actions, count):
    latent, *tables = cases.outputs(actions, count)
    rewards, values, logits = (table.tolist() for table in tables)
    legal, players = [list(range(actions))] * count, [-1] * count

    def planted():
        roots = mz_tree.Roots(count, legal)
        roots.prepare_no_noise([0.0] * count, logits[0], players)
        return roots

    def tree_alone():
        roots, ranges = planted(), mz_tree.MinMaxStatsList(count)
        ranges.set_delta(0.01)
        for n in range(1, cases.SIMULATIONS + 1):
            paths = mz_tree.ResultsWrapper(num=count)
            mz_tree.batch_traverse(roots, 19652, 1.25, cases.DISCOUNT, ranges, paths, players)
            leaf = rewards[n], values[n], logits[n]
            mz_tree.batch_backpropagate(n, cases.DISCOUNT, *leaf, ranges, paths, players)
        return roots.get_distributions()

    if kind == "tree":
        return tree_alone
    config = MuZeroMCTSCtree.default_config()
    config.update(num_simulations=cases.SIMULATIONS, discount_factor=cases.DISCOUNT, device="cpu")
    config.update(env_type="not_board_games")
    config.model = {"support_scale": cases.LIMIT, "categorical_distribution": True}
    mcts, network = MuZeroMCTSCtree(config), Network(actions)
    # The same bins as the other contenders, so that all search over the same values.
    mcts.inverse_scalar_transform_handle.value_support = torch.from_numpy(cases.centres())[None]
    return lambda: mcts.search(planted(), network, latent, players)


torch.set_num_threads(1)
cases.serve(prepare)
