"""Generated procedures, for trying things out. Results on them say nothing about real video."""

import numpy as np

from deadreckon.data.procedures.videos import LabelledVideo, Procedures, Segment

# Each task is a list of stages. The steps of a stage come in any order, mostly the one given.
_TASKS = {
    "make tea": [
        ["boil water"],
        ["add tea bag", "pour water"],
        ["add milk", "add sugar"],
        ["stir"],
    ],
    "make pancakes": [["add flour", "add milk", "add sugar"], ["stir"], ["fry"], ["serve"]],
    "make noodles": [["boil water"], ["add noodles", "add salt"], ["stir"], ["drain"], ["serve"]],
}
_WIDTH, _NOISE, _SWAP, _SKIP = 16, 1.8, 0.2, 0.1


def synthetic(videos: int = 300) -> Procedures:
    """Three kitchen tasks. A feature row is a vector for the step, one for the task, and noise."""
    rng = np.random.default_rng(0)
    actions = sorted({name for task in _TASKS.values() for stage in task for name in stage})
    looks, scenes = (rng.normal(size=(len(names), _WIDTH)) for names in (actions, _TASKS))
    made = []
    for number in range(videos):
        task = number % len(_TASKS)
        done = [
            actions.index(name)
            for stage in list(_TASKS.values())[task]
            for name in (rng.permutation(stage) if rng.random() < _SWAP else stage)
            if len(stage) == 1 or rng.random() > _SKIP
        ]
        lengths = rng.integers(4, 9, len(done))
        rows = np.repeat(looks[done], lengths, axis=0) + scenes[task] / 2
        rows += rng.normal(scale=_NOISE, size=rows.shape)
        steps = tuple(
            Segment(action, float(end - length), float(end - 1), "the synthetic data")
            for action, length, end in zip(done, lengths, lengths.cumsum(), strict=True)
        )
        made.append(LabelledVideo(f"synthetic-{number:03}", task, None, steps, rows.copy))
    return Procedures("synthetic", tuple(actions), tuple(_TASKS), tuple(made))
