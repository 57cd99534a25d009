"""What a stored policy answers to stored inputs, through the public API alone."""

import numpy as np

import deadreckon as dr

TOLERANCE = 1e-3
_EPISODE = 4  # Inputs between resets, so that frame stacks and action chunks take part.


def outputs(policy, inputs):
    """A row of numbers for each row of `inputs`, which are arrays by name."""
    policy = policy[policy.agents[0]] if hasattr(policy, "agents") else policy
    rows = [dict(zip(inputs, row, strict=True)) for row in zip(*inputs.values(), strict=True)]
    if "goal" in inputs:
        return np.array([_plan(policy, **row) for row in rows])
    if "moves" in inputs:
        return np.array([_judge(policy, **row) for row in rows])
    return np.array([_act(policy, number, **row) for number, row in enumerate(rows)], float)


def agreeing(these, those, tolerance=TOLERANCE):
    """A flag for each row."""
    return (np.abs(these - those) <= tolerance).all(axis=1)


def read_recording(stored):
    """A run's inputs, their outputs, and flags for the outputs that rounding cannot change."""
    with np.load(stored.with_name(f"{stored.name}.npz")) as file:
        inputs = dict(file)
    return inputs, inputs.pop("outputs"), inputs.pop("robust")


def _plan(policy, start, goal):
    prediction = policy.plan(start, goal, top=2)
    steps = [policy.actions.index(step) for plan in prediction.plans for step in plan.steps]
    return [*steps, *(plan.probability for plan in prediction.plans), prediction.task_probability]


def _judge(policy, moves):
    """Each move is a share of the way through the legal ones."""
    game, state = policy.game, policy.game.start()
    for share in moves:
        legal = game.legal(state)
        after = game.step(state, legal[int(share * len(legal))])
        state = after if game.result(after) is None else state
    found = policy.analyse(state)
    return [found.action, found.value / (1000 if abs(found.value) > 1 else 1)]  # Of a puzzle.


def _act(policy, number, /, legal=None, instruction=None, **fields):
    if number % _EPISODE == 0:
        policy.reset()
    observation = fields["observation"] if [*fields] == ["observation"] else fields
    told = None if instruction is None else str(instruction)
    action = policy.act(observation, legal=legal, instruction=told)
    action = np.hstack([np.ravel(part) for part in dr.nested.leaves(action)])
    if not hasattr(policy, "predict_video"):
        return action
    (frame,) = policy.predict_video(observation, instruction=told).values()
    return [*action, *frame.mean(axis=(0, 1)) / 255]
