"""deadreckon resume DIR [flags]"""

from pathlib import Path

from deadreckon.agents.catalogue import stored_recipe
from deadreckon.cli.flags import typed_settings
from deadreckon.cli.parsing import Parser
from deadreckon.cli.train import launch
from deadreckon.errors import InputError
from deadreckon.run.folder import read_config
from deadreckon.train.results import agent_of


def main(arguments: list[str]) -> None:
    parser = Parser("resume")
    parser.epilog = "Flags that do not change results may follow, such as a larger --steps."
    parser.add_argument("dir", type=Path, help="the run's folder")
    parser.add_trust()
    options, flags = parser.parse_known_args(arguments)
    if (name := agent_of(read_config(options.dir))) is None:
        raise InputError(
            f"{options.dir} was made by your own loop. Run its script again to resume."
        )
    settings = typed_settings(name, stored_recipe(name, options.dir, options.trust).defaults, flags)
    launch(name, settings, options.dir, smoke=None, trust=options.trust)
