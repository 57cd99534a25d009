"""What alphazero learns with its defaults, against OpenSpiel's MCTS bot with 1,000 simulations.

--positions names a CSV of solved Connect Four positions, with the columns set, moves and best.
Moves are columns from 1, and `best` lists those that keep the outcome.
"""

import argparse
import collections
import csv
import functools
import tempfile
from pathlib import Path

import numpy as np
import torch
from harness import SEEDS, header, row, train

import deadreckon as dr

GAMES = {  # The games that each is scored on. The bot takes ten seconds for one of Othello.
    "tic_tac_toe": 200,
    "connect_four": 200,
    "hex(board_size=7)": 100,
    "othello": 40,
}


def wrong_moves(policy, positions):
    """The percentage of moves that give away the solved outcome, in each set and in all."""
    with positions.open(newline="", encoding="utf-8-sig") as file:
        solved = [*csv.DictReader(file)]
    game, wrong = policy.game, collections.defaultdict(list)
    for first in range(0, len(solved), 250):  # A batch is many times as fast as `policy.act`.
        batch = solved[first : first + 250]
        columns = ([int(column) - 1 for column in position["moves"]] for position in batch)
        states = [functools.reduce(game.step, moves, game.start()) for moves in columns]
        chosen = policy.module.search(states, np.random.default_rng(0)).action
        for position, move in zip(batch, chosen, strict=True):
            wrong[position["set"]].append(str(move + 1) not in position["best"])
    wrong["all"] = np.concatenate([*wrong.values()])
    return ", ".join(f"{name} {np.mean(flags):.1%}" for name, flags in wrong.items())


def ways_to_lose(policy, side):
    """The games that the policy loses, of all that any opponent could play against it."""
    states, lost = [policy.game.start()], 0
    while states:
        ours = [state for state in states if state.current_player() == side]
        theirs = [state for state in states if state.current_player() == 1 - side]
        moves = policy.module.search(ours, np.random.default_rng(0)).action if ours else []
        states = [state.child(move) for state, move in zip(ours, moves, strict=True)]
        states += [state.child(move) for state in theirs for move in state.legal_actions()]
        lost += sum(state.returns()[side] < 0 for state in states)
    return lost


def notes(game, folder, positions):
    if game == "tic_tac_toe":
        lost = [ways_to_lose(dr.load_policy(folder), side) for side in (0, 1)]
        return f"ways to beat it as X and O: {lost}"
    if game == "connect_four" and positions:
        plain = dr.load_policy(folder, search={"lookahead": 0})
        wrong = [wrong_moves(policy, positions) for policy in (dr.load_policy(folder), plain)]
        return "wrong moves: {}; without looking ahead: {}".format(*wrong)
    return ""


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--games", nargs="+", choices=GAMES, default=list(GAMES))
    parser.add_argument("--seeds", type=int, nargs="+", default=SEEDS)
    parser.add_argument("--positions", type=Path)
    options = parser.parse_args()
    torch.set_num_threads(1)
    header("Game", "Seed", "Steps", "CPU-s", "Points", "Against MCTS", "")
    for game in options.games:
        for seed in options.seeds:
            with tempfile.TemporaryDirectory() as folder:
                flags = "--seed", seed, "--eval-every", 0, "--no-video", "--test-episodes", 2
                summary, cost = train(
                    "alphazero", "--env", f"OpenSpiel/{game}", *flags, folder=folder
                )
                scored = dr.evaluate(folder, episodes=GAMES[game])
                cells = summary["steps"], cost.cpu_seconds, scored.score
                tally = scored.metrics["against_mcts"]
                row(game, seed, *cells, tally, notes(game, folder, options.positions))
