"""deadreckon resume DIR [flags]"""

from pathlib import Path

from deadreckon.agents.catalogue import known_recipe
from deadreckon.cli.flags import apply_flags
from deadreckon.cli.parsing import Parser
from deadreckon.cli.train import launch
from deadreckon.errors import InputError
from deadreckon.run.folder import read_config
from deadreckon.train.settings import override


def main(arguments: list[str]) -> None:
    parser = Parser("resume")
    parser.epilog = "Flags that do not change results may follow, such as a larger --steps."
    parser.add_argument("dir", type=Path, help="the run's folder")
    parser.add_import()
    options, flags = parser.parse_known_args(arguments)
    values = read_config(options.dir)
    name = values.pop("agent", None)
    if not isinstance(name, str):
        raise InputError(
            f"{options.dir} was made by your own loop. Run its script again to resume."
        )
    recipe = known_recipe(name)
    launch(name, recipe, apply_flags(override(recipe.defaults, values), flags), options.dir, False)
