"""deadreckon play DIR"""

import functools
import math
from collections.abc import Callable
from typing import TYPE_CHECKING

from deadreckon.agents.catalogue import open_policy
from deadreckon.cli.flags import policy_settings
from deadreckon.cli.parsing import Parser, natural
from deadreckon.errors import InputError
from deadreckon.policy.trust import TO_EVALUATE
from deadreckon.types import Settings
from deadreckon.wording import printable

if TYPE_CHECKING:
    from deadreckon.policy.base import Analysis
    from deadreckon.policy.saved import SavedPolicy

_HELP = """Type a move, by its name or its number, or one of these:
  hint        the agent's value of the position, and its visits to each move
  undo        take back your last move
  strength N  let the agent search with N simulations
  quit"""
_SHOWN = 8  # Moves in a hint.


def main(arguments: list[str]) -> None:
    parser = Parser("play")
    parser.add_policy()
    parser.add_argument("--second", action="store_true", help="let the agent begin")
    parser.add_argument("--show", action="store_true", help="show its visits before it moves")
    parser.add_argument("--seed", type=natural, help="seeds chance events; default: a new one")
    options, flags = parser.parse_known_args(arguments)
    settings = policy_settings(options.dir, flags, options.trust)
    load = functools.partial(
        open_policy, options.dir, trust=options.trust, using=TO_EVALUATE, step=options.step
    )
    match = _Match(lambda more: load(settings={**settings, **more}), options.seed)
    match.play(second=options.second, show=options.show)


class _Match:
    """One game between a person and an agent. `load` opens its policy with some settings."""

    def __init__(self, load: Callable[[Settings], "SavedPolicy"], seed: int | None) -> None:
        import numpy as np
        import torch

        from deadreckon.policy.player import SavedPlayer, game_of, rules_for_two

        self._rules = rules = rules_for_two(game_of(saved := load({})))
        torch.set_num_threads(saved.config.threads)
        self._agent, self._rng = SavedPlayer(saved, rules), np.random.default_rng(seed)
        self._agent_with = lambda settings: SavedPlayer(load(settings), rules)
        self._game, self._state = rules.game, rules.start(self._rng)
        self._earlier: list[object] = []  # The states in which the person has moved.

    def play(self, second: bool, show: bool) -> None:
        person = self._game.player(self._state) ^ second
        print(_HELP)
        while True:
            self._let_the_agent_move(1 - person, show)
            print("", *map(printable, self._game.render(self._state).splitlines()), sep="\n")
            if (result := self._game.result(self._state)) is not None:
                won = (1 - 2 * person) * result
                print("You win." if won > 0 else "You lose." if won < 0 else "It is a draw.")
            if not self._ask():
                return

    def _let_the_agent_move(self, side: int, show: bool) -> None:
        while not self._rules.over(self._state) and self._game.player(self._state) == side:
            found = self._agent.analyse(self._state, self._rng)
            if show:
                print(self._explained(found))
            print(f"The agent plays {self._moves()[int(found.action)]}.")
            self._state = self._rules.move(self._state, found.action, self._rng)

    def _ask(self) -> bool:
        """Until the position has changed. False if the person leaves instead."""
        moves = self._moves()
        listed = ", ".join(n if n.isdecimal() else f"{move}: {n}" for move, n in moves.items())
        print(f"Moves  {listed}" if moves else "Type undo or quit.")
        while True:
            try:
                text = " ".join(input("> ").split())
            except EOFError:
                return False
            if (move := _move_named(text, moves)) is not None:
                self._earlier.append(self._state)
                self._state = self._rules.move(self._state, move, self._rng)
                return True
            match text.lower().split():
                case ["quit" | "exit"]:
                    return False
                case ["undo"] if self._earlier:
                    self._state = self._earlier.pop()
                    return True
                case ["undo"]:
                    print("You have not moved yet.")
                case ["hint"] if moves:
                    print(self._explained(self._agent.analyse(self._state, self._rng)))
                case ["strength", simulations]:
                    self._set_strength(simulations)
                case ["help" | "?"]:
                    print(_HELP)
                case _:
                    print(f"{text!r} is not a legal move. {_HELP}")

    def _set_strength(self, simulations: str) -> None:
        try:
            self._agent = self._agent_with({"search.simulations": simulations})
            print(f"The agent now searches with {simulations} simulations.")
        except InputError as error:
            print(error)

    def _moves(self) -> dict[int, str]:
        game, state = self._game, self._state
        legal = () if self._rules.over(state) else game.legal(state)
        return {int(move): printable(game.move_name(state, move)) for move in legal}

    def _explained(self, found: "Analysis") -> str:
        moves, lines = self._moves(), [f"Value {found.value:+.2f} for the player to move."]
        for move in sorted(moves, key=lambda move: -found.probabilities[move])[:_SHOWN]:
            line = f"  {moves[move]:<12}{found.probabilities[move]:>5.0%}"
            if found.visits is not None:
                line += f"{found.visits[move]:>7} visits"
            if found.q_values is not None and not math.isnan(found.q_values[move]):
                line += f"  value {found.q_values[move]:+.2f}"
            lines.append(line)
        return "\n".join(lines)


def _move_named(text: str, moves: dict[int, str]) -> int | None:
    """A move whose name is a number goes by that alone, as columns may count from 1."""
    for spelling in (str, lambda name: "".join(name.lower().split())):
        if len(found := [m for m, name in moves.items() if spelling(name) == spelling(text)]) == 1:
            return found[0]
    return next((m for m, name in moves.items() if str(m) == text and not name.isdecimal()), None)
