"""Writes mctx_answers.json. From tests/, where mctx is installed: python -m search.record_mctx"""

import json
from pathlib import Path

import jax
import mctx
import numpy as np

from support.table_models import CASES, ROOTS, tables


def answer(case):
    t = {name: jax.numpy.asarray(table) for name, table in tables(**case).items()}

    def step(params, key, action, state):
        after = t["next"][state, action]
        edge = {name: t[name][state, action] for name in ("reward", "discount")}
        node = {"prior_logits": t["logits"][after], "value": t["value"][after]}
        return mctx.RecurrentFnOutput(**edge, **node), after

    states = jax.numpy.arange(ROOTS)
    root = mctx.RootFnOutput(
        prior_logits=t["logits"][states], value=t["value"][states], embedding=states
    )
    arguments = (), jax.random.key(0), root, step, case["simulations"], ~t["legal"]
    if case["rule"] == "puct":
        found = mctx.muzero_policy(*arguments, dirichlet_fraction=0.0)
    else:
        found = mctx.gumbel_muzero_policy(*arguments, gumbel_scale=0.0)
    summary = found.search_tree.summary()
    return {
        "action": found.action.tolist() if case["rule"] == "gumbel" else None,
        "visits": np.array(summary.visit_counts, int).tolist(),
        "policy": np.array(found.action_weights, float).round(6).tolist(),
        "value": np.array(summary.value, float).round(6).tolist(),
    }


lines = ",\n".join(json.dumps(answer(case)) for case in CASES)
Path(__file__).with_name("mctx_answers.json").write_text(f"[\n{lines}\n]\n")
