"""Whole games, many at a time, and a ladder of opponents to measure progress on."""

from collections.abc import Sequence

import numpy as np

from deadreckon.games.base import State
from deadreckon.games.bots import Player, bot
from deadreckon.games.rules import Rules

_MASTERED = 0.8  # Of the points.
_LONGEST_OPENING = 8


def play_match(
    rules: Rules[State],
    players: Sequence[Player[State]],
    starts: Sequence[State],
    rng: np.random.Generator,
    record: list[State] | None = None,
) -> np.ndarray:
    """The first player's results from `starts`. Of two, it is player 0 in the even games.

    `record` gets the states of the first game.
    """
    game, states, moves = rules.game, [*starts], np.zeros(len(starts), int)
    if record is not None:
        record.append(states[0])
    sides = np.arange(len(states)) % len(players)
    while going := [
        i for i, s in enumerate(states) if moves[i] < rules.limit and not rules.over(s)
    ]:
        for seat, player in enumerate(players):
            due = [i for i in going if not rules.over(states[i])]
            if due := [i for i in due if game.player(states[i]) == seat ^ sides[i]]:
                for index, action in zip(due, player([states[i] for i in due], rng), strict=True):
                    states[index] = rules.move(states[index], action, rng)
                if record is not None and due[0] == 0:
                    record.append(states[0])
                moves[due] += 1
    results = [game.result(s) if rules.over(s) else rules.called_off(s, rng) for s in states]
    return np.array(results, float) * (1 - 2 * sides) + 0.0  # Without a -0.


def against_bot(
    rules: Rules[State],
    player: Player[State],
    simulations: int,
    games: int,
    rng: np.random.Generator,
    record: list[State] | None = None,
) -> np.ndarray:
    """A player's results from the start. The bot's own randomness varies the games."""
    starts = [rules.start(rng) for _ in range(games)]
    return play_match(rules, (player, bot(rules, simulations)), starts, rng, record)


def paired_openings(
    rules: Rules[State], games: int, rng: np.random.Generator, moves: int | None = None
) -> list[State]:
    """Starts for `play_match`, each twice, so that both players have both sides of it.

    They are of so many random `moves`, or else of as few as it takes for all of them to differ.
    """
    count = -(-games // 2)
    longest = max(1, min(_LONGEST_OPENING, rules.longest // 3))  # More would decide the game.
    for length in range(1, longest + 1) if moves is None else [moves]:
        found: dict[tuple[int, ...], State] = {}
        for _ in range(8 * count):
            history: list[int] = []
            state = rules.opening(length, rng, history)
            found[tuple(history)] = state
        if len(found) >= count:
            break
    openings = [*found.values()]
    return [openings[index // 2 % len(openings)] for index in range(games)]


def tally(results: np.ndarray) -> dict[str, int]:
    kinds = {"wins": results > 0, "draws": results == 0, "losses": results < 0}
    return {kind: int(found.sum()) for kind, found in kinds.items()}


def points(results: np.ndarray) -> float:
    """The share of the points, where a draw is worth half a win."""
    return float(np.sign(results).mean() + 1) / 2


def climb_ladder(
    rules: Rules[State], player: Player[State], strongest: int, games: int, rng: np.random.Generator
) -> float:
    """The sum of a player's shares of the points against ever stronger bots.

    They are random play, then MCTS with 10, 100 and so on up to `strongest` simulations. The
    climb ends with the first that it has not mastered.
    """
    height = 0.0
    for simulations in sorted({0, strongest, *(10**n for n in range(1, len(str(strongest))))}):
        height += (share := points(against_bot(rules, player, simulations, games, rng)))
        if share < _MASTERED:
            break
    return height
