"""deadreckon train AGENT [flags]"""

import os
from pathlib import Path
from types import FrameType

from deadreckon import files
from deadreckon.agents.catalogue import CATALOGUE, find_recipe
from deadreckon.cli import flags
from deadreckon.cli.parsing import Parser
from deadreckon.cli.wording import score_line, typed
from deadreckon.config.recipe import Recipe
from deadreckon.config.training import TrainConfig
from deadreckon.errors import RESUMABLE
from deadreckon.run.signals import handling_stops

_SHARED_FLAGS = """\
--dir DIR      The run's folder. The default is runs/AGENT/ENV/seed-N.
--config FILE  Settings in YAML, TOML or JSON. Flags override them.
--smoke        Shrink the run to seconds, to see that everything works.
--fresh        Start in the next free numbered folder, instead of resuming."""


def main(arguments: list[str]) -> None:
    wants_help = bool({"-h", "--help"} & set(arguments))
    arguments = [word for word in arguments if word not in ("-h", "--help")]
    parser = Parser("train")
    if not arguments or arguments[0].startswith("-"):
        if not wants_help:
            parser.error(f"name an agent first: {', '.join(CATALOGUE)}")
        print(f"usage: deadreckon train AGENT [flags]\n\nAgents: {', '.join(CATALOGUE)}.\n")
        print(f"{_SHARED_FLAGS}\n\n'deadreckon train AGENT --help' lists an agent's own flags.")
        return
    name, recipe = arguments[0], find_recipe(arguments[0])
    parser.add_argument("--dir", type=Path)
    parser.add_argument("--config", type=Path)
    parser.add_argument("--smoke", action="store_true")
    parser.add_argument("--fresh", action="store_true")
    options, rest = parser.parse_known_args(arguments[1:])
    config = flags.configure(name, recipe, rest, file=options.config, smoke=options.smoke)
    if wants_help:
        flags.show_help(config, f"deadreckon train {name}", f"{recipe.summary}\n\n{_SHARED_FLAGS}")
    launch(name, recipe, config, options.dir or default_folder(name, config), options.fresh)


def default_folder(name: str, config: TrainConfig) -> Path:
    return Path(
        "runs", files.safe_name(name), files.safe_name(config.subject), f"seed-{config.seed}"
    )


def launch(name: str, recipe: Recipe, config: TrainConfig, folder: Path, fresh: bool) -> None:
    """Train, and say what came of it."""
    with handling_stops(_stop_at_once):
        from deadreckon.runtime import ranks
        from deadreckon.train.driver import train

        trained = train(name, recipe, config, folder, fresh=fresh)
    if not ranks.is_main():
        return
    where = typed(trained.folder)
    print(f"{where} has already finished." if trained.already else "Finished.")
    print(score_line(trained.summary))
    print(f"\nFiles  {where}")
    for video in sorted(trained.folder.glob("media/*.mp4"), key=os.path.getmtime)[-1:]:
        print(f"Video  {typed(video)}")
    print(f"Next   deadreckon eval {where} --seed {config.seed + 1}")
    if recipe.extendable:
        print(f"       deadreckon resume {where} --steps {2 * config.steps}")


def _stop_at_once(number: int, frame: FrameType | None) -> None:
    """Before the first step and after the last, there is nothing to save.

    An exception could be swallowed here, by an import or a compiler, so the process just ends.
    """
    os.write(2, b"Stopped, with nothing new to save.\n")
    os._exit(RESUMABLE)
