"""deadreckon verify [--steps N] -- COMMAND..."""

import argparse
import sys

from deadreckon.cli.parsing import Parser, count
from deadreckon.verify.verification import verify


def main(arguments: list[str]) -> int:
    parser = Parser("verify")
    parser.usage = "deadreckon verify [--steps N] -- COMMAND..."
    parser.epilog = (
        "It runs the command unbroken, again, and stopped and resumed, all in scratch folders. "
        "The exit status is 0 if the resume is exact, and 1 if it is not."
    )
    why = "how many passes of the loop to compare (default: 100)"
    parser.add_argument("--steps", type=count, default=100, metavar="N", help=why)
    parser.add_argument("command", nargs=argparse.REMAINDER, help="such as: python train.py")
    options = parser.read(arguments)
    if not (command := options.command[options.command[:1] == ["--"] :]):
        parser.error("give the command that trains, as in: deadreckon verify -- python train.py")
    if options.steps < 2:
        parser.error("--steps must be at least 2, to leave a step on each side of the stop")
    verdict = verify(command, options.steps, lambda line: print(line, file=sys.stderr, flush=True))
    print("\n".join(verdict.lines))
    return 0 if verdict.exact else 1
