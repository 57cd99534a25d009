"""Trying a game on random moves, so that its faults are named before anything is learned."""

import traceback
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from deadreckon.arrays import host
from deadreckon.errors import InputError
from deadreckon.games.base import CHANCE, Game, State
from deadreckon.games.rules import LONGEST, Rules, legal_moves, never_ends

_GAMES = 20
_STEPS = 2_000  # No further game begins after this many.


def checked_rules(game: Game[State]) -> Rules[State]:
    if not (isinstance(actions := getattr(game, "actions", None), int | np.integer) and actions):
        raise _fault(game, f"needs its number of moves as `actions`, and has {actions!r}")
    rng, longest = np.random.default_rng(0), 0
    steps: list[tuple[State, int]] = []
    try:
        for _ in range(_GAMES):
            if len(steps) < _STEPS:
                steps += (played := [*_random_game(game, rng)])
                longest = max(longest, len(played))
        if (rules := Rules(game, longest)).batched:
            _compare_batched(rules, steps)
    except InputError:
        raise
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        theirs = (frame for frame in frames if Path(frame.filename).parent != Path(__file__).parent)
        place = next(theirs, frames[-1])
        raise _fault(game, f"raised {error!r} ({place.filename}, line {place.lineno})") from error
    return rules


def _random_game(game: Game[State], rng: np.random.Generator) -> Iterator[tuple[State, int]]:
    state = game.start()
    before = _described(game, state)
    if _described(game, game.start()) != before:
        raise _fault(game, f"starts differently each time. {_USE_CHANCE}")
    if game.result(state) is not None:
        raise _fault(game, "is over at its start. Its result must be None until the end")
    for _ in range(LONGEST):
        action = int(rng.choice(legal_moves(game, state)))
        contents, following = _contents(state), game.step(state, action)
        if _contents(state) != contents or _described(game, state) != before:
            raise _fault(game, "has a step that changes the state that it was given. Copy it first")
        after = _described(game, following)
        if _described(game, game.step(state, action)) != after:
            raise _fault(game, f"gives different states for the same move. {_USE_CHANCE}")
        if after[0] != before[0]:
            raise _fault(game, f"has observations of the shapes {before[0]} and {after[0]}")
        yield state, action
        state, before = following, after
        if game.result(state) is not None:
            return
    raise never_ends(game)


_USE_CHANCE = "For dice or a shuffle, let `player` return CHANCE"


def _contents(state: object) -> str:
    """With what is not observed, such as a count of moves."""
    return repr(getattr(state, "__dict__", state))


def _described(game: Game[State], state: State) -> tuple[object, ...]:
    """The shape of a state's observation, then all that the game says about it."""
    seen, result = np.asarray(game.observe(state), np.float32), game.result(state)
    if not 1 <= seen.ndim <= 3 or not np.isfinite(seen).all():
        raise _fault(game, f"must observe finite numbers with one to three axes, not {seen!r:.80}")
    if result is not None:
        if isinstance(result, bool | np.bool_) or not (np.ndim(result) == 0 and abs(result) <= 1):
            raise _fault(game, f"must give None or a result from -1 to 1, not {result!r}")
        return seen.shape, seen.tobytes(), result
    player, moves = game.player(state), legal_moves(game, state)
    if player not in (0, 1, CHANCE):
        raise _fault(game, f"must name player 0, player 1 or CHANCE, not {player!r}")
    count = max(game.actions, game.outcomes * (player == CHANCE))
    numbered = np.array(moves).dtype.kind in "iu" and 0 <= min(moves) <= max(moves) < count
    if not numbered or len(set(moves)) < len(moves):
        fault = f"must list different moves from 0 to {count - 1}, not {moves!r:.80}"
        raise _fault(game, fault + ". For more of chance's, set `outcomes`" * (player == CHANCE))
    if player == CHANCE:
        odds = np.array(game.odds(state))
        if odds.shape != (len(moves),) or odds.min() < 0 or not np.isclose(odds.sum(), 1):
            raise _fault(game, f"must give each outcome odds that add up to 1, not {odds}")
    return seen.shape, seen.tobytes(), player, moves


def _compare_batched(rules: Rules[State], steps: list[tuple[State, int]]) -> None:
    import torch

    from deadreckon.games.batches import OneByOne, Packed
    from deadreckon.runtime import nested

    game, (states, actions) = rules.game, zip(*steps, strict=True)
    if any(game.player(state) == CHANCE for state in states):
        raise _fault(game, "has chance, so it cannot have a step_batch")

    def answers(batches: OneByOne[State]) -> Iterator[tuple[str, np.ndarray]]:
        after = batches.step(batches.positions(states).state, np.array(actions))
        yield "a step_batch that gives another result than its step", host(after.result)
        going = nested.take(after, np.flatnonzero(np.isnan(after.result)))
        yield "a step_batch that gives another player than its step", host(going.player)
        yield "a step_batch that gives another legal than its step", host(going.legal)
        seen = batches.observe(going, np.random.default_rng(0))[0]
        yield "an observe_batch that gives another observation than its observe", host(seen)

    both = (answers(kind(rules, torch.device("cpu"))) for kind in (OneByOne, Packed))
    for (fault, wanted), (_, found) in zip(*both, strict=True):
        if wanted.shape != found.shape or not np.allclose(wanted, found, equal_nan=True):
            raise _fault(game, f"has {fault} does")


def _fault(game: Game, fault: str) -> InputError:
    return InputError(f"The game {game._name} {fault}.")
