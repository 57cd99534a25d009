"""The replay in a run's newest checkpoint, as episodes."""

from pathlib import Path

import numpy as np

from deadreckon.data.demos.episodes import Demonstrations
from deadreckon.data.demos.views import in_memory
from deadreckon.envs.experts import named_fields
from deadreckon.errors import InputError
from deadreckon.replay.buffer import Replay
from deadreckon.run.checkpoints import read_part
from deadreckon.run.folder import checkpoint_steps
from deadreckon.runtime import nested
from deadreckon.runtime.nested import Nested


def recognises(folder: Path) -> bool:
    return (folder / "provenance.json").is_file() and bool(checkpoint_steps(folder))


def read_replay(run: Path) -> Demonstrations:
    """Unlike the other formats, it is read into memory."""
    try:
        state = read_part(run, "replay")
    except InputError as error:
        why = "Its agent keeps none." if str(error).startswith("Unknown part") else error
        advice = "To record its policy instead, use deadreckon data collect."
        raise InputError(f"The run in {run} has no replay to read. {why} {advice}") from None
    (replay := Replay(state["capacity"])).load_state_dict(state)
    episodes = []
    for states, action, reward, terminated, notes in replay.episodes():
        fields = named_fields(states)
        recorded: dict[str, Nested] = nested.take(fields, np.s_[:-1])
        recorded |= {"action": action, "reward": reward, "final": nested.take(fields, -1)}
        recorded |= {"terminated": terminated, "truncated": not terminated}
        if action.ndim == 1 and "next_illegal" in notes:  # No first state's mask is kept.
            illegal = notes["next_illegal"]
            recorded["legal"] = ~np.concatenate([np.zeros_like(illegal[:1]), illegal[:-1]])
        episodes.append(recorded)
    if all(each["legal"].all() for each in episodes if "legal" in each):
        episodes = [{k: v for k, v in each.items() if k != "legal"} for each in episodes]
    found = [in_memory(str(run), str(number), each, None) for number, each in enumerate(episodes)]
    return Demonstrations("replay", found)
