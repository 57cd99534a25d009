"""Arguments as all commands read them."""

import argparse
from pathlib import Path
from typing import NoReturn

from deadreckon.cli import COMMANDS
from deadreckon.errors import InputError, unknown


class Parser(argparse.ArgumentParser):
    """A parser whose mistakes are InputErrors that suggest the near miss."""

    def __init__(self, command: str) -> None:
        summary = f"{COMMANDS[command.split()[0]]}."
        super().__init__(prog=f"deadreckon {command}", description=summary, allow_abbrev=False)

    def add_json(self) -> None:
        self.add_argument("--json", action="store_true", help="write only JSON to standard output")

    def add_device(self) -> None:
        self.add_argument("--device", default="cpu", help="cpu, cuda, cuda:N, mps or auto")

    def add_trust(self) -> None:
        why = "let the folder import the modules, and read the paths, that it names"
        self.add_argument("--trust", action="store_true", help=why)

    def add_policy(self) -> None:
        """The arguments that say which policy to load."""
        self.add_argument("dir", type=Path, help="a run, its policy/ folder, or hf://OWNER/NAME")
        why = "the step of a kept checkpoint, best or last; default: the policy handed over"
        self.add_argument("--step", type=_step, metavar="N|best|last", help=why)
        self.add_trust()
        self.epilog = "Settings may follow, such as --env ID or --search.simulations 400."

    def read(self, arguments: list[str]) -> argparse.Namespace:
        options, extra = self.parse_known_args(arguments)
        if extra and extra[0].startswith("-"):
            raise unknown("flag", extra[0].partition("=")[0], self._option_string_actions)
        if extra:
            self.error(f"unexpected argument {extra[0]!r}")
        return options

    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message[0].upper()}{message[1:]}. See '{self.prog} --help'.")


def count(text: str) -> int:
    """An argument type: a whole number from 1."""
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a whole number from 1, not {text!r}")
    return int(text)


def natural(text: str) -> int:
    """An argument type: a whole number from 0."""
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"must be a whole number from 0, not {text!r}")
    return int(text)


def check_suffix(path: Path | None, flag: str, *suffixes: str) -> None:
    if path and (path.suffix.lower() not in suffixes or path.is_dir()):
        raise InputError(f"{flag} takes a file that ends in {suffixes[0]}, not {path}.")


def _step(text: str) -> int | str:
    if not (text in ("best", "last") or text.isdecimal()):
        raise argparse.ArgumentTypeError(f"must be best, last or a checkpoint's step, not {text!r}")
    return count(text) if text.isdecimal() else text
