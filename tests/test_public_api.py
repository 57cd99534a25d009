"""Every name, argument, command and flag that the manual shows, and so that programs may rely on.

A line of public_api.txt gains only optional arguments at its end. One that goes needs its upgrade
step in the changelog. To write the list anew, run this file: python tests/test_public_api.py
"""

import contextlib
import dataclasses
import inspect
import io
import re
from pathlib import Path

import deadreckon as dr
from deadreckon.agents.catalogue import CATALOGUE, find_recipe
from deadreckon.agents.procedure.policy import ProcedurePlanner
from deadreckon.cli import COMMANDS, main
from deadreckon.run.config import flatten

LISTED = Path(__file__).with_name("public_api.txt")
PAGES = [LISTED.parents[1] / "README.md", *LISTED.parents[1].glob("docs/**/*.md")]
_CODE = re.findall(r"```.*?```|`[^`]+`", "\n".join(page.read_text() for page in PAGES), re.DOTALL)
SHOWN = set(re.findall(r"\w+", " ".join(_CODE)))
POLICIES = "dqn", "bc", "lifelong", "video-action"


def arguments(function):
    signature = inspect.signature(function)
    bare = [
        each.replace(
            annotation=each.empty, default=each.empty if each.default is each.empty else ...
        )
        for name, each in signature.parameters.items()
        if name != "self"
    ]
    shown = signature.replace(parameters=bare, return_annotation=signature.empty)
    return str(shown).replace("=Ellipsis", "=")


def is_shown(member):
    return member in SHOWN and not member.startswith("_")


def described(name, value):
    if inspect.ismodule(value):
        for inner in sorted(value.__all__):
            yield from described(f"{name}.{inner}", getattr(value, inner))
    elif inspect.isclass(value) and issubclass(value, BaseException):
        yield f"{name}: {value.__base__.__name__}"
    elif inspect.isclass(value):
        # A config's settings are listed with its agent, by name.
        is_config = issubclass(value, dr.config.TrainConfig)
        yield name if is_config else name + arguments(value)
        homes = [base for base in value.__mro__[::-1] if base.__module__.startswith("deadreckon")]
        if "__init__" in vars(value) and not dataclasses.is_dataclass(value):
            source = inspect.getsource(value.__init__)
            assigned = re.findall(r"self\.([a-z]\w*)(?=[^=\n(]* = )", source)
            yield from (f"{name}.{member}" for member in sorted(SHOWN.intersection(assigned)))
        for member, inner in sorted(
            {k: v for home in homes for k, v in vars(home).items()}.items()
        ):
            if is_shown(member) and isinstance(inner, property):
                yield f"{name}.{member}"
            elif is_shown(member) and inspect.isfunction(inner):
                yield f"{name}.{member}{arguments(inner)}"
    else:
        yield name + (arguments(value) if inspect.isfunction(value) else "")


def surface():
    yield from described("dr", dr)
    for agent in POLICIES:
        policy = dr.load_policy(min(LISTED.with_name("formats").glob(f"v*/{agent}")))
        for name, value in inspect.getmembers(policy):
            if is_shown(name):
                yield f"{agent} policy.{name}{arguments(value) if inspect.ismethod(value) else ''}"
    yield f"procedure policy.plan{arguments(ProcedurePlanner.plan)}"
    data = "data info", "data collect", "data convert"
    for command in [*(name for name in COMMANDS if name != "data"), *data]:
        with contextlib.redirect_stdout(io.StringIO()) as shown, contextlib.suppress(SystemExit):
            main([*command.split(), "--help"])
        flags = re.findall(r"^ *(--[\w-]+)", shown.getvalue(), re.MULTILINE)
        yield " ".join(["$", command, *sorted(set(flags))])
    for agent in CATALOGUE:
        settings = flatten(dr.plain_config(find_recipe(agent).defaults))
        yield " ".join(["$ train", agent, *sorted(settings.keys() - {"kept"})])


def test_the_public_api_is_the_listed_one():
    assert list(surface()) == LISTED.read_text().splitlines()


def test_the_api_page_names_everything():
    page = (LISTED.parents[1] / "docs/api.md").read_text()
    for name in dr.__all__:
        inner = getattr(getattr(dr, name), "__all__", [])
        assert [each for each in [name, *inner] if not re.search(rf"[`.]{each}`", page)] == []


if __name__ == "__main__":
    LISTED.write_text("\n".join(surface()) + "\n")
