"""mctx's two searches, compiled whole by JAX together with the shared network."""

import functools

import jax
import mctx
import search_cases as cases
from jax import numpy as jnp


def scalar(logits):
    scaled = jax.nn.softmax(logits) @ cases.centres()
    root = 2 * scaled / (1.002 + jnp.sqrt(1.002**2 + 0.004 * jnp.abs(scaled)))
    return root * (jnp.abs(root) + 2)


def step(weights, key, action, state):
    layers, embedding = weights

    def layer(name, x):
        return x @ layers[name][0].T + layers[name][1]

    hidden = jax.nn.relu(layer("inward", state) + embedding[action])
    state = jax.nn.standardize(state + layer("outward", hidden))
    thirds = jnp.split(jax.nn.relu(layer("trunk", state)), 3, axis=-1)
    reward, value, policy = map(layer, ["reward", "value", "policy"], thirds)
    discount = jnp.full(len(state), cases.DISCOUNT)
    output = {"reward": scalar(reward), "value": scalar(value), "prior_logits": policy}
    return mctx.RecurrentFnOutput(discount=discount, **output), state


def prepare(kind, actions, count):
    latent, _, values, logits = map(jnp.asarray, cases.outputs(actions, count))
    root = mctx.RootFnOutput(prior_logits=logits[0], value=values[0], embedding=latent)
    policy = {
        "puct": functools.partial(mctx.muzero_policy, dirichlet_fraction=0.0),
        "gumbel": functools.partial(mctx.gumbel_muzero_policy, gumbel_scale=0.0),
    }[kind]
    search = jax.jit(lambda *inputs: policy(*inputs, step, cases.SIMULATIONS).action_weights)
    inputs = jax.device_put(cases.weights(actions)), jax.random.key(0), root
    return lambda: search(*inputs).block_until_ready()


cases.serve(prepare)
