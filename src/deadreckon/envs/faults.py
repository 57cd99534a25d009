"""What to say when an environment raises, or returns what it should not."""

import traceback
from pathlib import Path

from deadreckon.errors import RunError

_RETURNS = {
    "reset": ("observation", "info"),
    "step": ("observation", "reward", "terminated", "truncated", "info"),
}


def blame(error: Exception, method: str = "") -> RunError:
    """What an environment's `method` raised, with the line that raised it."""
    if method in _RETURNS and (
        "values to unpack (expected" in str(error)
        or "cannot unpack non-iterable" in str(error)
        or (method == "reset" and "unexpected keyword argument" in str(error))
    ):
        call = "reset(seed=, options=)" if method == "reset" else "step(action)"
        return at_fault(
            f"It seems to have Gym's old interface ({error}). In Gymnasium, {call} returns "
            f"({', '.join(_RETURNS[method])})."
        )
    place = traceback.extract_tb(error.__traceback__)[-1]
    what = f"{type(error).__name__}: {error}".rstrip(": .")
    ours = Path(place.filename).is_relative_to(Path(__file__).parent)
    where = "" if ours else f" ({place.filename}, line {place.lineno})"
    return RunError(f"The environment raised {what}{where}.")


def at_fault(how: str) -> RunError:
    return RunError(f"The environment is at fault. {how}")
