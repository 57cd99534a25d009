import re
import shlex
from pathlib import Path

import numpy as np
import pytest

import deadreckon as dr
from deadreckon.agents.catalogue import CATALOGUE

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/**/*.md"))]


# The runs that a page's code opens, by the flags that make them.
RUNS = {
    "policies.md": "dqn --dir runs/dqn/CartPole-v1/seed-0",
    "imitation.md": "diffusion-policy --dir runs/diffusion-policy/deadreckon-PickAndPlace/seed-0",
    "lifelong.md": "lifelong --dir runs/lifelong/cw10-er/seed-0",
    "video-action.md": "video-action --dir runs/video-action/deadreckon-PickAndPlace/seed-0",
    "procedure.md": "procedure --horizon 4 --dir runs/procedure/kitchen-T4/seed-0",
}


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


def provide_what_is_assumed(page, cli):
    if page in RUNS:
        assert cli("train", *RUNS[page].split(), "--smoke", "--no-video").status == 0
    if page == "policies.md":
        assert cli("export", "runs/dqn/CartPole-v1/seed-0", "--onnx", "policy.onnx").status == 0
    if page == "procedure.md":
        width = len(dr.load_policy(RUNS[page].split()[-1]).mean)
        for name in ("start", "goal"):
            np.save(name, np.ones((3, width)))
    if page == "demonstrations.md":
        episode = {"agentview_rgb": np.zeros((9, 32, 32, 3), np.uint8), "action": np.ones((9, 7))}
        dr.demos.write("libero_spatial/task.hdf5", [episode] * 10)


def case(page):
    marks = [pytest.mark.recent_torch] if page.name == "policies.md" else []  # It exports to ONNX.
    return pytest.param(page, id=page.name, marks=marks)


@pytest.mark.slow
@pytest.mark.parametrize("page", [case(p) for p in PAGES if blocks(p, "python")])
def test_the_code_on_a_page_runs_from_top_to_bottom(page, cli):
    provide_what_is_assumed(page.name, cli)
    exec(compile("\n".join(blocks(page, "python")), page.name, "exec"), {})


@pytest.mark.slow
def test_every_training_command_in_the_manual_has_valid_flags(cli):
    Path("mine.yaml").write_text(blocks(ROOT / "docs/commands.md", "yaml")[0])
    scripts = "".join(block for page in PAGES for block in blocks(page, "sh")).replace("\\\n", "")
    commands = re.findall(
        r"deadreckon (train [a-z-]+(?: [^#\n]*)?)(?:#.*)?$", scripts, re.MULTILINE
    )
    assert len(commands) > 15
    for command in commands:
        assert cli(*shlex.split(command), "--help").status == 0, command


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_between_pages_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            titles = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", t).lower().replace(" ", "-") for t in titles]


def test_the_source_files_that_a_page_names_exist():
    source = ROOT / "src/deadreckon"
    known = [path.as_posix() for path in (*source.rglob("*.py"), *ROOT.glob("[bet]*/**/*.py"))]
    own = {"room.py", "chomp.py", "utils.py"}  # The reader's.
    for page in PAGES:
        for name in {*re.findall(r"`([\w/]+\.py)`", page.read_text())} - own:
            assert any(path.endswith(f"/{name}") for path in known), (page.name, name)


def test_every_agent_has_a_page_and_a_row_in_the_readme():
    pages = "".join(page.read_text() for page in ROOT.glob("docs/agents/*.md"))
    assert [agent for agent in CATALOGUE if f"`{agent}`" not in pages] == []
    readme = (ROOT / "README.md").read_text()
    assert [p.name for p in ROOT.glob("docs/agents/*.md") if f"agents/{p.name}" not in readme] == []
