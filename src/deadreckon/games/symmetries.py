"""A game's symmetries as permutations, which turn a whole batch by indexing."""

import logging
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from deadreckon.errors import InputError
from deadreckon.games.base import CHANCE, Game, State
from deadreckon.games.rules import LONGEST, legal_moves

_GAMES = 8
_log = logging.getLogger("deadreckon")


class Symmetries(NamedTuple):
    """The identity comes first. Entry i of a turned array is entry `[s, i]` of the original."""

    observation: np.ndarray  # [S, numbers in the flattened observation, with the player to move]
    action: np.ndarray  # [S, A]


def symmetries_of(game: Game, shape: tuple[int, ...]) -> Symmetries:
    """Those that the game declares, for observations of `shape` as `observe` gives them."""
    places, moves = np.arange(np.prod(shape)).reshape(shape), np.arange(game.actions)
    found, unchecked = [(places[:-1], moves)], "it has chance" if _has_chance(game) else ""
    for number, turned in enumerate(game.symmetries(places[:-1].copy(), moves.copy()), 1):
        seen, policy = (np.asarray(each) for each in turned)
        if not (_permutes(seen, places[:-1]) and _permutes(policy, moves)):
            raise InputError(
                f"Symmetry {number} of {game._name} must only reorder the entries of the "
                "observation and of the policy, and keep their shapes."
            )
        seen, policy = seen.astype(np.int64), policy.astype(np.int64)
        start = np.ravel(game.observe(game.start()))
        # From a start that the symmetry changes, there is no mirrored game to compare with.
        if not np.array_equal(start[seen.ravel()], start):
            unchecked = "they change the board that it starts from"
        elif not _holds(game, seen, policy):
            raise InputError(
                f"Symmetry {number} of {game._name} does not hold: the turned moves do not lead to "
                "the turned observations and the same results."
            )
        found.append((seen, policy))
    if unchecked and len(found) > 1:
        _log.warning(
            "The symmetries of %s cannot be checked in full, as %s. A false one spoils the "
            "training, and --no-symmetries leaves them out.",
            game._name,
            unchecked,
        )
    observations = [np.concatenate([seen, places[-1:]]).ravel() for seen, _ in found]
    return Symmetries(np.stack(observations), np.stack([policy for _, policy in found]))


def board_symmetries(game: Game) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """The turns and mirrorings that hold in random games, as permutations of board and moves.

    It tries them where the moves are the cells, with perhaps a pass, or else the columns. Planes
    may trade places too, as those of Hex that say which edge a stone is joined to.
    """
    if len(shape := np.shape(game.observe(game.start()))) != 3:
        return
    places = np.arange(np.prod(shape)).reshape(shape)
    cells = places[0]
    for turned in [np.rot90(side, k) for side in (cells, cells[:, ::-1]) for k in range(4)][1:]:
        if game.actions - cells.size in (0, 1) and turned.shape == cells.shape:
            policy = np.append(turned, np.arange(cells.size, game.actions))
        elif game.actions == shape[2] and np.array_equal(turned, cells[:, ::-1]):
            policy = turned[0]
        else:
            continue
        if (pairs := _mirrored_games(game, policy)) is None or not pairs.size:
            continue
        original, mirrored = pairs.reshape(2, -1, shape[0], cells.size)
        original = original[..., turned.ravel()]
        same = (mirrored[:, :, None] == original[:, None]).all((0, 3))  # [its plane, their plane]
        planes = np.where(same.diagonal(), np.arange(shape[0]), same.argmax(1))
        if same.any(1).all() and len(set(planes)) == len(planes):
            yield planes[:, None, None] * cells.size + turned, policy


def _has_chance(game: Game[State]) -> bool:
    rng, state = np.random.default_rng(0), game.start()
    while game.result(state) is None and game.player(state) != CHANCE:
        state = game.step(state, int(rng.choice(legal_moves(game, state))))
    return game.result(state) is None


def _permutes(turned: np.ndarray, original: np.ndarray) -> bool:
    return turned.shape == original.shape and np.array_equal(
        np.sort(turned, None), original.ravel()
    )


def _holds(game: Game, seen: np.ndarray, policy: np.ndarray) -> bool:
    pairs = _mirrored_games(game, policy)
    return pairs is not None and np.allclose(pairs[0][:, seen.ravel()], pairs[1])


def _mirrored_games(game: Game[State], policy: np.ndarray) -> np.ndarray | None:
    """Observations [2, N, flat] of random games and of their mirror images, if those are legal."""
    rng, image, pairs = np.random.default_rng(0), np.argsort(policy), []
    for _ in range(_GAMES):
        state = mirrored = game.start()
        for _ in range(LONGEST):
            if game.result(state) != game.result(mirrored):
                return None
            # Chance's outcomes are no part of a policy, so their images are unknown.
            if game.result(state) is not None or game.player(state) == CHANCE:
                break
            moves = legal_moves(game, state)
            if set(image[moves]) != set(game.legal(mirrored)):
                return None
            pairs.append([np.array(game.observe(each)).ravel() for each in (state, mirrored)])
            action = int(rng.choice(moves))
            state, mirrored = game.step(state, action), game.step(mirrored, int(image[action]))
    return np.array(pairs).reshape(len(pairs), 2, np.size(game.observe(state))).swapaxes(0, 1)
