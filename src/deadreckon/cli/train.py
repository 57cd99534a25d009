"""deadreckon train AGENT [flags]"""

import os
import textwrap
from dataclasses import replace
from pathlib import Path
from types import FrameType
from typing import Any

from deadreckon import api
from deadreckon.agents.catalogue import CATALOGUE, find_recipe
from deadreckon.cli import flags
from deadreckon.cli.parsing import Parser
from deadreckon.config.recipe import Recipe
from deadreckon.config.training import TrainConfig
from deadreckon.errors import RESUMABLE
from deadreckon.run.signals import handling_stops
from deadreckon.types import Settings
from deadreckon.wording import score_line, typed

_SHARED_FLAGS = """\
--dir DIR      The run's folder. The default is runs/AGENT/ENV/seed-N.
--config FILE  Settings in YAML, TOML or JSON. Flags override them.
--smoke        Shrink the run to seconds, to see that it works. It goes in runs/smoke.
--fresh        Start in the next free numbered folder, instead of resuming.
--trust        Let someone else's run use the modules and paths that it names."""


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
    parser.add_trust()
    options, rest = parser.parse_known_args(arguments[1:])
    settings = flags.typed_settings(name, recipe.defaults, rest, options.config)
    if wants_help:
        config, whose = _defaults_to_show(recipe, settings, options.smoke)
        description = f"{recipe.summary}\n\n{_SHARED_FLAGS}\n\n{textwrap.fill(whose, 80)}"
        flags.show_help(config, f"deadreckon train {name}", description)
    launch(
        name, settings, options.dir, smoke=options.smoke, fresh=options.fresh, trust=options.trust
    )


def _defaults_to_show(recipe: Recipe, settings: Settings, smoke: bool) -> tuple[TrainConfig, str]:
    """The values for `--help`, and a note on which runs get them."""
    config = recipe.configure(settings, smoke=smoke)
    if settings or smoke:
        return config, f"The defaults below are those of this command, for {config.subject}."
    whose = "The defaults below are those that your own environment or data gets."
    if tuned := [*(f"{family}/*" for family in recipe.families), *recipe.tuned]:
        whose += f" These have some of their own: {', '.join(tuned)}."
        whose += " To see them, add --help to the whole command."
    return replace(recipe, tuned={}, families={}).configure({}), whose


def launch(name: str, settings: Settings, folder: Path | None, **options: Any) -> None:
    """Train, and say what came of it."""
    with handling_stops(_stop_at_once):
        result = api.train_agent(name, folder=folder, settings=settings, **options)
    from deadreckon.runtime import ranks

    if not ranks.is_main():
        return
    where, config = typed(result.folder), result.config
    print(f"{where} has already finished." if result.already_finished else "Finished.")
    print(score_line(result.summary))
    print(f"\nFiles  {where}")
    for video in sorted(result.folder.glob("media/*.mp4"), key=os.path.getmtime)[-1:]:
        print(f"Video  {typed(video)}")
    print(f"Next   deadreckon eval {where} --seed {config.seed + 1}")
    if find_recipe(name).extendable:
        print(f"       deadreckon resume {where} --steps {2 * config.steps}")


def _stop_at_once(number: int, frame: FrameType | None) -> None:
    """Before the first step and after the last, there is nothing to save.

    An exception could be swallowed here, by an import or a compiler, so the process just ends.
    """
    os.write(2, b"Stopped, with nothing new to save.\n")
    os._exit(RESUMABLE)
