"""Trying a game on random moves, so that its faults are named before anything is learned."""

import itertools
import traceback
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from deadreckon.arrays import host
from deadreckon.errors import InputError
from deadreckon.games.base import CHANCE, Game, State
from deadreckon.games.rules import LONGEST, Rules, legal_moves, random_move

_GAMES = 20
_STEPS = 2_000  # No further game begins after this many.
_FEW_OUTCOMES = 256
# In looking for hidden information: the moves changed, the deals tried, and the outcomes of each.
_BRANCHES, _DEALS, _OUTCOMES = 100, 3, 3_000
_USE_CHANCE = "For dice or a shuffle, let `player` return CHANCE"


def checked_rules(game: Game[State]) -> Rules[State]:
    if not (isinstance(actions := getattr(game, "actions", None), int | np.integer) and actions):
        raise _fault(game, f"needs its number of moves as `actions`, and has {actions!r}")
    if game.players not in (None, 1, 2):
        raise _fault(game, f"may have 1 or 2 players, not {game.players!r}. Use PettingZoo and ppo")
    try:
        games = _random_games(game)
        turns = [[game.player(state) for state, _ in steps] for steps in games]
        players = game.players or 1 + any(1 in each for each in turns)
        for result in (game.result(game.step(*steps[-1])) for steps in games):
            if players == 2 and abs(result) > 1:  # type: ignore[arg-type]
                raise _fault(game, f"must give None or a result from -1 to 1, not {result!r}")
        # A search is as wide as the widest choice in it, and never meets the deal.
        has_dice = any(CHANCE in itertools.dropwhile(CHANCE.__eq__, each) for each in turns)
        outcomes = game.outcomes if has_dice or game.outcomes <= _FEW_OUTCOMES else 0
        if (rules := Rules(game, players, max(map(len, games)), outcomes)).batched:
            _compare_batched(rules, [*itertools.chain(*games)])
    except InputError:
        raise
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        theirs = (frame for frame in frames if Path(frame.filename).parent != Path(__file__).parent)
        place = next(theirs, frames[-1])
        raise _fault(game, f"raised {error!r} ({place.filename}, line {place.lineno})") from error
    return rules


def hides_information(rules: Rules[State]) -> bool:
    """Whether another's move can leave no trace in what a player sees, and yet matter later.

    Random games are played again with one move changed.
    """
    game, rng = rules.game, np.random.default_rng(0)
    if game.perfect_information is not None:
        return not game.perfect_information
    games = [[*steps, (game.step(*steps[-1]), None)] for steps in _random_games(game)]
    for _ in range(_BRANCHES):
        steps = games[rng.integers(len(games))]
        (state, move), *later = steps[int(len(steps) ** rng.random()) - 1 :]  # Early, like a deal.
        other, noticed = random_move(game, state, rng), {game.player(state), CHANCE}
        if other != move and _matters_unseen(game, game.step(state, other), later, noticed):
            return True
    deals = [state for state, _ in games[0][:-1] if game.player(state) == CHANCE][:_DEALS]
    return any(_deals_unseen(game, state, rng) for state in deals)


def _deals_unseen(game: Game[State], state: State, rng: np.random.Generator) -> bool:
    """Among many outcomes, two that look alike seldom meet by chance, so this looks for them."""
    outcomes, by_looks = game.legal(state), dict[object, list[State]]()
    for number in rng.choice(len(outcomes), min(len(outcomes), _OUTCOMES), replace=False):
        dealt = game.step(state, outcomes[number])
        by_looks.setdefault(_described(game, dealt)[:3], []).append(dealt)
    for one, other, *_ in [alike for alike in by_looks.values() if len(alike) > 1][:_GAMES]:
        later: list[tuple[State, int | None]] = []
        while game.result(one) is None and len(later) < _STEPS:
            later.append((one, move := random_move(game, one, rng)))
            one = game.step(one, move)
        if _matters_unseen(game, other, [*later, (one, None)], {CHANCE}):
            return True
    return False


def _matters_unseen(game: Game[State], state: State, later: list, noticed: set[int]) -> bool:
    """Make the `later` moves from another `state`, until every player has `noticed` that."""
    is_unseen = False
    for original, move in later:
        ours, theirs = _described(game, state), _described(game, original)
        if is_unseen and ours != theirs:
            return True
        if move is None or (player := ours[2]) != theirs[2] or move not in ours[3]:
            return False
        is_unseen |= ours == theirs and player not in noticed
        noticed.add(player)
        if not is_unseen and noticed >= {0, 1}:
            return False
        state = game.step(state, move)
    return False


def _random_games(game: Game[State]) -> list[list[tuple[State, int]]]:
    """In each of which a player moves, though chance may end others before that."""
    games: list[list[tuple[State, int]]] = []
    rng, steps = np.random.default_rng(0), 0
    while len(games) < _GAMES and steps < _STEPS:
        steps += len(played := [*_random_game(game, rng)])
        if any(game.player(state) != CHANCE for state, _ in played):
            games.append(played)
    if not games:
        raise _fault(game, "is always over before a player has moved")
    return games


def _random_game(game: Game[State], rng: np.random.Generator) -> Iterator[tuple[State, int]]:
    state = game.start()
    before = _described(game, state)
    if _described(game, game.start()) != before:
        raise _fault(game, f"starts differently each time. {_USE_CHANCE}")
    if game.result(state) is not None:
        raise _fault(game, "is over at its start. Its result must be None until the end")
    for _ in range(LONGEST):
        action = int(before[3][rng.integers(len(before[3]))])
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
    raise _fault(
        game,
        f"never ends: a random one went on for {LONGEST:,} moves. Give it a limit on moves that "
        "its state counts",
    )


def _contents(state: object) -> str:
    """With what is not observed, such as a count of moves."""
    return repr(getattr(state, "__dict__", state))


def _described(game: Game[State], state: State) -> tuple[Any, ...]:
    """The shape of a state's observation, then all that the game says about it."""
    seen, result = np.asarray(game.observe(state), np.float32), game.result(state)
    if not 1 <= seen.ndim <= 3 or not np.isfinite(seen).all():
        raise _fault(game, f"must observe finite numbers with one to three axes, not {seen!r:.80}")
    if result is not None:
        if isinstance(result, bool | np.bool_) or np.ndim(result) or not abs(result) < np.inf:
            raise _fault(game, f"must give None or a number as its result, not {result!r}")
        return seen.shape, seen.tobytes(), None, result
    player, moves = game.player(state), game.legal(state)
    if isinstance(moves, range) and len(moves) > _FEW_OUTCOMES and moves[-1] < game.outcomes:
        return seen.shape, seen.tobytes(), player, moves  # A deal may have millions.
    moves = legal_moves(game, state)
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
