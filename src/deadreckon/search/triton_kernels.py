"""The steps of `tree.py` as Triton kernels. A program owns one root, and its lanes the actions.

`nodes` is [B, N, 10] and `edges` is [B, N, 5, A], with the fields of NODE and EDGE in their order.
All are float32, which counts exactly up to 2**24.

One thread stores what every thread later loads, so a barrier stands between a store and any other
access to its address. Triton's interpreter runs lanes in step, and cannot show a missing one.
"""

# Triton reads annotations as the types of arguments, and has none for "whatever is passed".
# mypy: allow-untyped-defs, allow-incomplete-defs

import triton
import triton.language as tl

from deadreckon.search import tree

VALUE, RAW_VALUE, REWARD, DISCOUNT, VISITS, PARENT, ACTION, CHANCE, LOW, HIGH, NODE_FIELDS = map(
    tl.constexpr, range(len(tree.NODE.descr) + 1)
)
PRIOR, LOGIT, Q, EDGE_VISITS, CHILD, EDGE_FIELDS = map(
    tl.constexpr, range(len(tree.EDGE.descr) + 1)
)
PUCT_SIBLINGS, GUMBEL = tl.constexpr(tree.PUCT_SIBLINGS), tl.constexpr(tree.GUMBEL)
NOT_FINITE, NO_LEGAL_ACTION = tl.constexpr(tree.NOT_FINITE), tl.constexpr(tree.NO_LEGAL_ACTION)
ILLEGAL, INF = tl.constexpr(tree.ILLEGAL), tl.constexpr(float("inf"))
TINY, LOWEST_LOGIT = tl.constexpr(1e-8), tl.constexpr(-1e30)


@triton.jit
def _open_node(node, edges, logits, legal, reward, discount, value, chance, lanes, A):
    """Fill in a new node and its edges from the model's output, and return its status."""
    real = lanes < A
    allowed = tl.load(legal + lanes, real, 0) != 0
    given = tl.where(allowed, tl.load(logits + lanes, real, 0.0), 0.0)
    finite = tl.min((given < INF).to(tl.int32), 0) != 0
    finite = finite & (tl.abs(value) < INF) & (tl.abs(reward) < INF) & (tl.abs(discount) < INF)
    logit = tl.where(allowed, tl.maximum(given, LOWEST_LOGIT), -INF)
    logit -= tl.maximum(tl.max(logit, 0), LOWEST_LOGIT)
    odds = tl.exp(logit)
    total = tl.sum(odds, 0)
    prior = tl.where(allowed, odds / tl.maximum(total, 1.0), ILLEGAL)
    tl.store(edges + PRIOR * A + lanes, prior, real)
    tl.store(edges + LOGIT * A + lanes, logit, real)
    tl.store(node + VALUE, value)
    tl.store(node + RAW_VALUE, value)
    tl.store(node + REWARD, reward)
    tl.store(node + DISCOUNT, discount)
    tl.store(node + VISITS, 1.0)
    tl.store(node + CHANCE, chance)
    stuck = (total == 0) & (discount != 0)
    return tl.where(finite, tl.where(stuck, NO_LEGAL_ACTION, 0), NOT_FINITE)


@triton.jit
def _load_edges(edges, lanes, A):
    """A node's priors, Q values and visits. Lanes beyond the last action are illegal."""
    real = lanes < A
    prior = tl.load(edges + PRIOR * A + lanes, real, ILLEGAL)
    q = tl.load(edges + Q * A + lanes, real, 0.0)
    return prior, q, tl.load(edges + EDGE_VISITS * A + lanes, real, 0.0)


@triton.jit
def _best(score, among, lanes, A):
    """The first action of the highest score. It is in range even if scores are NaN."""
    score = tl.where(among, score, -INF)
    return tl.min(tl.where(among & (score == tl.max(score, 0)), lanes, A), 0) % A


@triton.jit
def _improved_logits(node, edges, weight, least_spread, prior, q, visits, lanes, A):
    """Gumbel's logits plus scaled Q, with a mixed value for unvisited actions."""
    real, seen, most = lanes < A, tl.load(node + VISITS), tl.max(visits, 0)
    mass = tl.where(visits > 0, tl.maximum(prior, 1.2e-38), 0.0)
    mean = tl.sum(mass * q, 0) / tl.maximum(tl.sum(mass, 0), 1.2e-38)
    completed = tl.where(visits > 0, q, (tl.load(node + RAW_VALUE) + (seen - 1) * mean) / seen)
    low = tl.min(tl.where(real, completed, INF), 0)
    high = tl.max(tl.where(real, completed, -INF), 0)
    scale = tl.load(weight + most.to(tl.int32)) / tl.maximum(high - low, tl.load(least_spread))
    return tl.load(edges + LOGIT * A + lanes, real, -INF) + (completed - low) * scale


@triton.jit
def _softmax(logits):
    odds = tl.exp(logits - tl.max(logits, 0))
    return odds / tl.sum(odds, 0)


@triton.jit
def _best_considered(logits, noise, among, lanes, A):
    """Sequential halving's choice at the root: the best by logit, Q and Gumbel noise."""
    score = tl.maximum(logits + tl.load(noise + lanes, lanes < A, 0.0), -1e9)
    return _best(score, among, lanes, A)


@triton.jit
def _choose(
    nodes, edges, index, weight, noise, scheduled, least_spread, lanes, A, RULE: tl.constexpr
):
    """The action to take from node `index`."""
    node, own = nodes + index * NODE_FIELDS, edges + index * EDGE_FIELDS * A
    prior, q, visits = _load_edges(own, lanes, A)
    seen = tl.load(node + VISITS)
    if tl.load(node + CHANCE) != 0:
        # The outcome that is furthest behind its share of the visits.
        action = _best(prior / (2 * visits + 1), prior >= 0, lanes, A)
    elif RULE == GUMBEL:
        logits = _improved_logits(node, own, weight, least_spread, prior, q, visits, lanes, A)
        if index == 0:
            among = (prior >= 0) & (visits == tl.load(scheduled).to(tl.float32))
            action = _best_considered(logits, noise, among, lanes, A)
        else:
            action = _best(_softmax(logits) - visits / seen, prior >= 0, lanes, A)
    else:
        if RULE == PUCT_SIBLINGS:
            value = tl.load(node + VALUE)
            known = tl.where(visits > 0, q, value)
            low, high = tl.minimum(tl.min(known, 0), value), tl.maximum(tl.max(known, 0), value)
        else:
            low, high = tl.load(nodes + LOW), tl.load(nodes + HIGH)
        scaled = tl.where(visits > 0, (q - low) * (1 / tl.maximum(high - low, TINY)), 0.0)
        bonus = tl.load(weight + seen.to(tl.int32)) * prior / (visits + 1)
        action = _best(bonus + scaled, prior >= 0, lanes, A)
    return action


@triton.jit
def _back_up(nodes, edges, new, outcome, A):
    """Attach node `new`, and carry its value to the root."""
    index, below = new, outcome
    low, high = tl.load(nodes + LOW), tl.load(nodes + HIGH)
    while index > 0:
        node = nodes + index * NODE_FIELDS
        above = tl.load(node + PARENT).to(tl.int32)
        parent = nodes + above * NODE_FIELDS
        edge = edges + above * EDGE_FIELDS * A + tl.load(node + ACTION).to(tl.int32)
        reward, discount = tl.load(node + REWARD), tl.load(node + DISCOUNT)
        mean, seen = tl.load(parent + VALUE), tl.load(parent + VISITS)
        before, taken = tl.load(edge + Q * A), tl.load(edge + EDGE_VISITS * A)
        q = reward + discount * below
        # An ending that is evaluated again may pay differently.
        q = tl.where((index == new) & (taken > 0), before + (q - before) / (taken + 1), q)
        outcome = reward + discount * outcome
        below = (mean * seen + outcome) / (seen + 1)
        low, high = tl.minimum(low, q), tl.maximum(high, q)
        tl.debug_barrier()
        tl.store(parent + VALUE, below)
        tl.store(parent + VISITS, seen + 1)
        tl.store(edge + Q * A, q)
        tl.store(edge + EDGE_VISITS * A, taken + 1)
        tl.store(edge + CHILD * A, index.to(tl.float32))
        index = above
    tl.store(nodes + LOW, low)
    tl.store(nodes + HIGH, high)


# No integer is specialised on, so that nothing compiles again for another batch or simulation.
@triton.jit(do_not_specialize=["N", "A"])
def plant(nodes, edges, status, logits, legal, value, N, A, WIDTH: tl.constexpr):
    """Open every root. The tree must start as zeros."""
    b, lanes = tl.program_id(0).to(tl.int64), tl.arange(0, WIDTH)
    nodes += b * N * NODE_FIELDS
    edges += b * N * EDGE_FIELDS * A
    own, zero = tl.load(value + b), tl.zeros((), tl.float32)
    logits += b * A
    legal += b * A
    found = _open_node(nodes, edges, logits, legal, zero, zero + 1, own, zero, lanes, A)
    tl.store(nodes + LOW, own)
    tl.store(nodes + HIGH, own)
    tl.store(status + b, found)


@triton.jit(do_not_specialize=["done", "N", "A"])
def advance(
    nodes, edges, status, parents, actions,
    reward, discount, value, chance, logits, legal, weight, noise, schedule, least_spread,
    done, N, A, RULE: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    """In every tree, finish simulation `done`, if any, and walk down to the next leaf.

    `parents` gets each leaf's parent, as a row of [N * B], and `actions` the edge from it.
    """
    b, lanes = tl.program_id(0).to(tl.int64), tl.arange(0, WIDTH)
    nodes += b * N * NODE_FIELDS
    edges += b * N * EDGE_FIELDS * A
    logits += b * A
    legal += b * A
    if done > 0:
        outcome = tl.load(value + b)
        found = _open_node(
            nodes + done * NODE_FIELDS, edges + done * EDGE_FIELDS * A, logits, legal,
            tl.load(reward + b), tl.load(discount + b), outcome, tl.load(chance + b), lanes, A,
        )  # fmt: skip
        earlier = tl.load(status + b)
        tl.debug_barrier()
        tl.store(status + b, tl.where(earlier != 0, earlier, found))
        _back_up(nodes, edges, done, outcome, A)
    tl.debug_barrier()
    if done + 1 < N:
        noise += b * A
        schedule += b * (N - 1) + done
        index, action, child = (
            tl.zeros((), tl.int32),
            tl.zeros((), tl.int32),
            tl.zeros((), tl.int32),
        )
        while child >= 0:
            index = child
            action = _choose(
                nodes, edges, index, weight, noise, schedule, least_spread, lanes, A, RULE
            )
            child = tl.load(edges + (index * EDGE_FIELDS + CHILD) * A + action).to(tl.int32)
            # Nothing lies beyond the end of an episode, so its last step is evaluated again.
            ended = tl.load(nodes + child * NODE_FIELDS + DISCOUNT) == 0
            child = tl.where((child == 0) | ended, -1, child)
        tl.store(nodes + (done + 1) * NODE_FIELDS + PARENT, index.to(tl.float32))
        tl.store(nodes + (done + 1) * NODE_FIELDS + ACTION, action.to(tl.float32))
        tl.store(parents + b, index.to(tl.int64) * tl.num_programs(0) + b)
        tl.store(actions + b, action.to(tl.int64))


@triton.jit(do_not_specialize=["N", "A"])
def finish_gumbel(
    policy, actions, nodes, edges, weight, noise, least_spread, N, A, WIDTH: tl.constexpr
):
    """Fill `policy` [B, A] with the improved policy, and `actions` with halving's survivor."""
    b, lanes = tl.program_id(0).to(tl.int64), tl.arange(0, WIDTH)
    nodes += b * N * NODE_FIELDS
    edges += b * N * EDGE_FIELDS * A
    prior, q, visits = _load_edges(edges, lanes, A)
    logits = _improved_logits(nodes, edges, weight, least_spread, prior, q, visits, lanes, A)
    among = (prior >= 0) & (visits == tl.max(visits, 0))
    tl.store(actions + b, _best_considered(logits, noise + b * A, among, lanes, A).to(tl.int64))
    tl.store(policy + b * A + lanes, _softmax(logits), lanes < A)
