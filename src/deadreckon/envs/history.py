"""Frame stacking as a policy's memory, so that environments and replay hold single frames."""

import numpy as np

from deadreckon.envs.batch import TimeStep
from deadreckon.runtime import nested
from deadreckon.runtime.nested import Nested


def recent_observations(timestep: TimeStep, memory: Nested, stack: int) -> Nested:
    """The last `stack` observations of each episode, oldest first: [B, stack, ...].

    The result is also the `memory` for the next call, which is None on the first. An episode's
    first observation repeats to fill the stack, as in `Replay.observations`.
    """

    def extend(newest: np.ndarray, earlier: np.ndarray | None = None) -> np.ndarray:
        frames = np.repeat(newest[:, None], stack, axis=1)
        if earlier is not None and stack > 1:
            frames[~timestep.first, :-1] = earlier[~timestep.first, 1:]
        return frames

    return nested.apply(extend, timestep.observation, *([] if memory is None else [memory]))
