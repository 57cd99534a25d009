"""deadreckon resume DIR [flags]"""

from pathlib import Path

from deadreckon.agents.catalogue import find_recipe
from deadreckon.cli.flags import apply_flags
from deadreckon.cli.parsing import Parser
from deadreckon.cli.train import launch
from deadreckon.config.settings import override
from deadreckon.errors import InputError
from deadreckon.policy import trust as consent
from deadreckon.run.folder import read_config
from deadreckon.train.results import agent_of


def main(arguments: list[str]) -> None:
    parser = Parser("resume")
    parser.epilog = "Flags that do not change results may follow, such as a larger --steps."
    parser.add_argument("dir", type=Path, help="the run's folder")
    parser.add_trust()
    options, flags = parser.parse_known_args(arguments)
    values = read_config(options.dir)
    if (name := agent_of(values)) is None:
        raise InputError(
            f"{options.dir} was made by your own loop. Run its script again to resume."
        )
    if not options.trust:
        consent.require(consent.of_agent(name), options.dir)
    recipe = find_recipe(name)
    del values["agent"]
    stored = override(recipe.defaults, values)
    config = apply_flags(stored, flags)
    if not options.trust:  # What the flags add, the user has typed.
        named = set(consent.of_config(stored))
        consent.require(filter(named.__contains__, consent.of_config(config)), options.dir)
    launch(name, recipe, config, options.dir, False)
