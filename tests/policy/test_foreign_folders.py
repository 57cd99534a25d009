"""Runs and policies that someone else wrote, or that were damaged on the way."""

import copy
import json
import os
import random
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import deadreckon as dr
from deadreckon.agents.catalogue import CATALOGUE
from deadreckon.run.manifests import digest

from support.stored_runs import FORMATS, own_loop

STORED = FORMATS / "v1"
SECOND = FORMATS / "v2-0.3.0"
LATER = {  # Agents that the first format lacks.
    "ppo": SECOND / "ppo-continuous",
    **{name: SECOND / name for name in ("alphazero", "xqc", "bc", "diffusion-policy", "act")},
    **{name: SECOND / name for name in ("iql", "q-chunking")},
}
STRANGE = [None, -1, 10**12, 0.5, "text", "../up", [], [[]], {}, {"$": "tensor", "value": 0}, True]


def stored(name):
    return shutil.copytree(LATER.get(name, STORED / name), "theirs")


def edit(path, change):
    content = json.loads(Path(path).read_text())
    change(content)
    Path(path).write_text(json.dumps(content))


def set_everywhere(**settings):
    edit("theirs/config.json", lambda config: config.update(settings))
    edit("theirs/policy/policy.json", lambda record: record["config"].update(settings))


@pytest.fixture(autouse=True)
def _nothing_is_trusted_yet(monkeypatch):
    monkeypatch.setenv("DEADRECKON_CACHE", "cache")
    monkeypatch.syspath_prepend(Path.cwd())
    Path("theirs_module.py").write_text("open('imported', 'w').close()")
    yield
    sys.modules.pop("theirs_module", None)


@pytest.mark.parametrize("agent", ["dqn", "sac"])
@pytest.mark.parametrize("command", [["eval"], ["resume"], ["data", "collect"]], ids=" ".join)
def test_an_environments_module_is_imported_only_with_consent(cli, agent, command):
    stored(agent)
    Path("theirs/summary.json").unlink()
    set_everywhere(env="theirs_module:Missing-v0")
    assert "import the module 'theirs_module'" in cli(*command, "theirs").err
    dr.load_policy("theirs")  # Which needs no environment.
    assert not Path("imported").exists()
    cli(*command, "theirs", "--trust")
    assert Path("imported").exists()


def test_an_agents_module_is_imported_only_with_consent():
    stored("dqn")
    edit("theirs/policy/policy.json", lambda record: record.update(agent="theirs_module:X"))
    with pytest.raises(dr.InputError, match="trust=True"):
        dr.load_policy("theirs")
    assert not Path("imported").exists()


def test_consent_to_a_module_does_not_cover_another_file_of_that_name(cli, monkeypatch):
    cli("train", "dqn", "--smoke", "--env", "theirs_module:CartPole-v1", "--steps", 2, "--dir", "a")
    del sys.modules["theirs_module"]
    Path("download").mkdir()
    Path("download/theirs_module.py").write_text("raise SystemExit(9)")
    monkeypatch.syspath_prepend("download")
    assert "--trust" in cli("eval", "a").err


@pytest.mark.parametrize(
    ("agent", "command", "settings", "message"),
    [
        ("procedure", "eval", {"data": "/private"}, "read '/private'"),
        ("video-action", "resume", {"videos": ["/private"]}, "read '/private'"),
        ("lifelong", "resume", {"pretrained": "hf://a/b"}, "read 'hf://a/b'"),
        ("dqn", "eval", {"env": "OpenSpiel/efg_game(filename=/private)"}, "read the file"),
    ],
)
def test_paths_that_a_folder_names_need_consent(cli, agent, command, settings, message):
    stored(agent)
    set_everywhere(**settings)
    ended = cli(command, "theirs")
    assert ended.status == 2
    assert message in ended.err


def test_a_folder_cannot_turn_on_an_upload_or_choose_a_text_model(cli):
    stored("lifelong")
    edit("theirs/config.json", lambda config: config["wandb"].update(project="p", entity="them"))
    assert "W&B project 'them/p'" in cli("resume", "theirs").err
    edit("theirs/policy/policy.json", lambda r: r["config"]["model"].update(language="a/model"))
    with pytest.raises(dr.InputError, match="read 'a/model'"):
        dr.load_policy("theirs")


def test_a_lifelong_policy_cannot_name_a_module_among_its_tasks(cli):
    stored("lifelong")
    edit("theirs/policy/policy.json", lambda r: r["spec"]["tasks"][0].update(env="theirs_module:X"))
    assert cli("eval", "theirs").status == 2
    assert not Path("imported").exists()


@pytest.mark.parametrize(
    "name", ["metrics.jsonl", "metrics.csv", "checkpoints", "policy", "policy/policy.json"]
)
def test_links_out_of_a_run_are_refused_and_their_targets_untouched(cli, name):
    stored("dqn")
    mine = Path("theirs", name).rename("mine").absolute()
    Path("theirs", name).symlink_to(mine)

    def contents():
        return {path: path.read_bytes() for path in [mine, *mine.rglob("*")] if path.is_file()}

    before = contents()
    assert "is a link out of" in cli("resume", "theirs", "--steps", 400).err
    assert contents() == before
    if "policy" in name:
        with pytest.raises(dr.InputError, match="is a link out of"):
            dr.load_policy("theirs")


def test_a_link_out_cannot_hide_behind_one_that_stays_inside(cli):
    saved = next(Path(stored("dqn")).glob("checkpoints/*"))
    saved.rename("theirs/stash")
    saved.symlink_to("../stash")
    assert "is a link to a folder" in cli("resume", "theirs", "--steps", 400).err


@pytest.mark.slow
def test_working_inside_a_download_runs_none_of_its_modules_or_git_hooks():
    stored("dqn")
    for name in ("opt_einsum", "pynvml"):
        Path(f"theirs/{name}.py").write_text("open('../imported', 'w').close()")
    Path("theirs/.gitattributes").write_text("* filter=theirs")
    mark = "touch ../imported"
    script = f"""git init -q && git add . && git -c user.name=a -c user.email=a@b commit -qm a
        git config core.fsmonitor '{mark}' && git config filter.theirs.clean '{mark}'"""
    subprocess.run(script, shell=True, cwd="theirs", check=True)
    command = sys.executable, "-Pm", "deadreckon", "resume", ".", "--steps", "250"
    subprocess.run(command, cwd="theirs", check=True)
    assert not Path("imported").exists()


def test_a_resume_that_is_refused_leaves_a_finished_run_finished(cli):
    next(Path(stored("dqn")).glob("checkpoints/*/manifest.json")).write_text("")
    assert "No intact one" in cli("resume", "theirs", "--steps", 400).err
    assert json.loads(cli("show", "theirs", "--json").out)["finished"]


def test_a_run_that_is_itself_behind_a_link_opens(cli):
    Path("shortcut").symlink_to(stored("dqn"))
    assert cli("eval", "shortcut").status == cli("resume", "shortcut", "--steps", 300).status == 0


def test_a_pipe_in_a_files_place_is_refused_instead_of_waited_on(cli):
    stored("dqn")
    Path("theirs/metrics.jsonl").unlink()
    os.mkfifo("theirs/metrics.jsonl")
    assert "pipe or a device" in cli("show", "theirs").err


@pytest.mark.parametrize("hidden", [[10**5, 10**5], [8] * 10_000], ids=["wide", "deep"])
def test_settings_cannot_ask_for_a_model_far_larger_than_the_weights(hidden):
    stored("dqn")
    set_everywhere(hidden=hidden)
    with pytest.raises(dr.InputError, match=r"far larger|allocate"):
        dr.load_policy("theirs")


def mutations(record, count, seed):
    """Copies of some JSON, each with one value replaced or removed."""

    def places(node, path=()):
        inner = node.items() if isinstance(node, dict) else enumerate(node[:3])
        for key, value in inner:
            yield (*path, key)
            if isinstance(value, dict | list):
                yield from places(value, (*path, key))

    rng, everywhere = random.Random(seed), list(places(record))
    for _ in range(count * int(os.environ.get("DEADRECKON_TEST_FUZZ", "1"))):
        home = changed = copy.deepcopy(record)
        *way, last = rng.choice(everywhere)
        for key in way:
            home = home[key]
        home[last] = rng.choice(STRANGE)
        if rng.random() < 0.15:
            del home[last]
        yield changed


@pytest.mark.parametrize("agent", CATALOGUE)
def test_any_policy_json_loads_or_is_refused(agent):
    path, refused = Path(stored(agent), "policy/policy.json"), 0
    for record in mutations(json.loads(path.read_text()), 40, agent):
        path.write_text(json.dumps(record))
        try:
            dr.load_policy("theirs")
        except dr.InputError:
            refused += 1
    assert refused


@pytest.mark.parametrize("name", ["provenance.json", "config.json", "summary.json"])
def test_any_record_of_a_run_is_shown_or_refused(cli, name):
    path = Path(stored("dqn"), name)
    for record in mutations(json.loads(path.read_text()), 40, name):
        path.write_text(json.dumps(record))
        assert cli("show", "theirs").status in (0, 2)
        assert cli("report", "theirs", "--json").status in (0, 2)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::deadreckon.InexactResumeWarning")
def test_any_manifest_with_a_right_checksum_is_restored_or_refused():
    manifest = json.loads(next(STORED.glob("own/checkpoints/*/manifest.json")).read_text())
    del manifest["checksum"]
    refused = 0
    for body in mutations(manifest, 60, "manifest"):
        shutil.rmtree("theirs", ignore_errors=True)
        path = next(Path(stored("own")).glob("checkpoints/*/manifest.json"))
        path.write_text(json.dumps({"checksum": digest(body), **body}))
        try:
            own_loop("theirs", steps=0)
        except dr.InputError:
            refused += 1
    assert refused


def test_no_flipped_byte_in_a_weights_file_goes_unnoticed():
    path, rng = Path(stored("dqn"), "policy/weights.safetensors"), random.Random(0)
    content, weights = path.read_bytes(), dr.load_model(path).weights
    for _ in range(200):
        damaged = bytearray(content)
        damaged[rng.randrange(len(content))] ^= 1 << rng.randrange(8)
        path.write_bytes(damaged)
        try:
            loaded = dr.load_model(path).weights
        except dr.InputError:
            continue
        assert all(loaded[name].equal(weights[name]) for name in weights)
