"""deadreckon list"""

import json

from deadreckon.agents.catalogue import CATALOGUE, find_recipe
from deadreckon.cli.parsing import Parser


def main(arguments: list[str]) -> None:
    parser = Parser("list")
    parser.add_json()
    options = parser.read(arguments)
    recipes = {name: find_recipe(name) for name in CATALOGUE}
    if options.json:
        rows = [
            {"agent": name, "env": getattr(recipe.defaults, "env", None), "tuned": [*recipe.tuned]}
            for name, recipe in recipes.items()
        ]
        print(json.dumps(rows))
        return
    width = max(map(len, recipes)) + 2
    for name, recipe in recipes.items():
        tuned = f" Tuned for {', '.join(recipe.tuned)}." if recipe.tuned else ""
        print(f"{name:<{width}}{recipe.summary}")
        print(f"{'':<{width}}Default: {recipe.defaults.subject}.{tuned}")
