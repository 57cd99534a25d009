import ast
import re
import subprocess
import sys
from pathlib import Path

import pytest

import deadreckon as dr

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def test_importing_loads_no_library():
    code = "import sys, deadreckon; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"torch", "numpy", "gymnasium"} & set(loaded)


def test_every_public_name_loads_and_type_checkers_see_the_same_ones():
    assert all(getattr(dr, name).__doc__ for name in dr.__all__)
    source = ast.parse(Path(dr.__file__).read_text())
    imports = (node for node in ast.walk(source) if isinstance(node, ast.ImportFrom))
    typed = [alias.name for node in imports if node.module != "typing" for alias in node.names]
    assert sorted(typed) == dr.__all__


@pytest.mark.parametrize("page", ["README.md", "docs/runs.md", "docs/toolkit.md", "docs/search.md"])
def test_the_code_on_a_page_runs_from_top_to_bottom(page):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    assert blocks
    exec(compile("\n".join(blocks), page, "exec"), {})


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_between_pages_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            titles = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", t).lower().replace(" ", "-") for t in titles]
