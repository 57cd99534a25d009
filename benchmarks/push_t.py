"""Parts of Push-T's demonstrations, as data sets of their own."""

import numpy as np

from deadreckon.data import demos


def push_t_parts(episodes, count, seed, folder, fields, fields_of_rest=None):
    """Two files: `count` episodes that the seed picks, and the rest."""
    order = np.random.default_rng([seed, count]).permutation(len(episodes))
    parts = {"first": (order[:count], fields), "rest": (order[count:], fields_of_rest or fields)}
    for name, (numbers, kept) in parts.items():
        chosen = ({field: episodes[n].read(field) for field in kept} for n in numbers)
        demos.write(f"{folder}/{name}.hdf5", chosen, fps=10)
    return [f"{folder}/{name}.hdf5" for name in parts]
