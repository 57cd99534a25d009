"""deadreckon arena PLAYER PLAYER ..."""

import argparse
import contextlib
import itertools
import json
import re
import sys
from pathlib import Path
from typing import TYPE_CHECKING

from deadreckon.agents.catalogue import open_policy
from deadreckon.cli.parsing import Parser, count, natural
from deadreckon.errors import InputError
from deadreckon.policy.trust import TO_EVALUATE
from deadreckon.types import Record
from deadreckon.wording import counted, printable

if TYPE_CHECKING:
    from deadreckon.games.bots import Player
    from deadreckon.games.rules import Rules
    from deadreckon.policy.saved import SavedPolicy

_BOT = re.compile(r"random|mcts(?::([1-9]\d*))?")
_POLICY = re.compile(r"(.+?)(?:@(best|last|\d+))?(?::([1-9]\d*))?")


def main(arguments: list[str]) -> None:
    parser = Parser("arena")
    parser.add_argument(
        "players",
        nargs="+",
        metavar="PLAYER",
        help="random, mcts[:SIMULATIONS], or a run as DIR[@STEP|@best|@last][:SIMULATIONS]",
    )
    parser.add_argument("--games", type=count, default=40, help="for each pair; default: 40")
    why = "random moves that games begin with; default: as few as make the openings differ"
    parser.add_argument("--opening", type=natural, metavar="MOVES", help=why)
    parser.add_argument("--env", help="the game; default: the one that the runs were trained on")
    parser.add_argument("--seed", type=natural, default=0, help="picks the openings; default: 0")
    parser.add_device()
    parser.add_trust()
    parser.add_json()
    options = parser.read(arguments)
    if len(options.players) < 2 or len(set(options.players)) < len(options.players):
        parser.error("name at least two players, each of them once")
    if options.games % 2:
        parser.error("--games must be even, so that each player has both sides of an opening")
    with contextlib.redirect_stdout(sys.stderr):  # Some games print.
        result = _tournament(*_entrants(options), options)
    print(json.dumps(result) if options.json else _table(result))


def _entrants(options: argparse.Namespace) -> tuple["Rules", dict[str, "Player"]]:
    import torch

    from deadreckon.envs.making import EnvMaker
    from deadreckon.games.bots import bot, usual_simulations
    from deadreckon.policy.player import SavedPlayer, game_of, rules_for_two

    saved = {name: _open(name, options) for name in options.players if not _BOT.fullmatch(name)}
    games = [EnvMaker(options.env)] if options.env else [*map(game_of, saved.values())]
    if not games:
        raise InputError("Only bots are playing, so name their game with --env.")
    if any(game != games[0] for game in games):
        raise InputError("These runs were trained on different games. Choose one with --env.")
    torch.set_num_threads(max((policy.config.threads for policy in saved.values()), default=1))
    rules, players = rules_for_two(games[0]), {}
    for name in options.players:
        if found := _BOT.fullmatch(name):
            simulations = 0 if name == "random" else int(found[1] or usual_simulations(rules))
            players[name] = bot(rules, simulations)
        else:
            players[name] = SavedPlayer(saved[name], rules)
    return rules, players


def _open(name: str, options: argparse.Namespace) -> "SavedPolicy":
    found = None if Path(name).is_dir() else _POLICY.fullmatch(name)
    folder, step, simulations = found.groups() if found else (name, None, None)
    if not Path(folder).exists():
        raise InputError(f"{folder} does not exist, and is no bot: random, mcts or mcts:N.")
    return open_policy(
        folder,
        options.device,
        trust=options.trust,
        using=TO_EVALUATE,
        step=int(step) if step and step.isdecimal() else step,  # type: ignore[arg-type]
        settings={"search.simulations": int(simulations)} if simulations else {},
    )


def _tournament(
    rules: "Rules", players: dict[str, "Player"], options: argparse.Namespace
) -> Record:
    """Every pair meets on the same openings."""
    import numpy as np

    from deadreckon.games.matches import paired_openings, play_match, points, tally
    from deadreckon.runtime.seeds import generator
    from deadreckon.stats.ratings import elo_ratings

    names, games = [*players], options.games
    starts = paired_openings(rules, games, generator(options.seed, "openings"), options.opening)
    if (different := len({*map(id, starts)})) < games // 2:
        print(
            f"The {games} games repeat {counted(different, 'opening')}. Players that "
            "never vary then repeat whole games, and their intervals are too narrow. A larger "
            "--opening gives more.",
            file=sys.stderr,
        )
    taken, matches = np.zeros((len(names), len(names))), []
    for (i, one), (j, other) in itertools.combinations(enumerate(names), 2):
        rng = generator(options.seed, "match", i, j)
        results = play_match(rules, (players[one], players[other]), starts, rng)
        taken[i, j], taken[j, i] = games * points(results), games * points(-results)
        matches.append({"player": one, "opponent": other, **tally(results)})
    shares = taken.sum(1) / (games * (len(names) - 1))
    ratings = [
        {"player": name, "elo": elo, "interval": [elo - margin, elo + margin], "points": share}
        for name, elo, margin, share in zip(names, *elo_ratings(taken), shares, strict=True)
    ]
    return {"ratings": sorted(ratings, key=lambda row: -row["elo"]), "matches": matches}


def _table(result: Record) -> str:
    width = max(len("Player"), *(len(printable(row["player"])) for row in result["ratings"]))
    lines = [f"{'Player':<{width}}     Elo    95% interval  Points"]
    for row in result["ratings"]:
        name, interval = printable(row["player"]), "{:.0f} to {:.0f}".format(*row["interval"])
        lines.append(f"{name:<{width}}  {row['elo']:>6.0f}  {interval:>14}  {row['points']:>6.1%}")
    said = "{player} against {opponent}: {wins} won, {draws} drawn, {losses} lost"
    return "\n".join([*lines, "", *(printable(said.format(**m)) for m in result["matches"])])
