"""Secrets reach no file, tracker or message, and local paths reach no policy folder."""

import json
import shutil
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import wandb
from omegaconf import OmegaConf

import deadreckon as dr

from support.own_code import Walk, train

GIVEN = []


def simulator(**options):
    GIVEN.append(options)
    return Walk()


def arguments(secret):
    url = f"redis://me:{secret}@sim.invalid"
    return {"api_key": secret, "server": {"password": secret, "port": 1}, "url": url}


def leaks(folder="."):
    return [p for p in Path(folder).rglob("*") if p.is_file() and b"hush" in p.read_bytes()]


@pytest.mark.parametrize(
    "config",
    [
        {"a": [{"b": {"clientSecret": "hush"}}]},
        {"headers": {"X-Api-Key": "hush", "Authorization": "Basic hush"}},
        {"auth": ("me", "hush")},
        {"credentials": {"user": "hush"}},
        {"url": "https://me:hush@hush@host/path"},
        {"url": "https://host/file?a=1&access_token=hush&X-Amz-Signature=hush"},
        {"url": "s3://me:hush/hush@bucket"},
        {"header": "Bearer hushhushhush"},
        {"dsn": "host=db password='hush hush' port=1"},
        {"json": json.dumps({"server": {"password": 'a "hush'}})},
        {"anything": "hf_" + "hush" * 9},
        {"factory": partial(print, token="hush")},
        OmegaConf.create({"db": {"password": "hush-42"}, "line": "me/${db.password}@db"}),
        OmegaConf.create({"login": "${oc.env:SERVICE_KEY}"}),
    ],
)
def test_a_secret_is_redacted_wherever_it_is(config, monkeypatch):
    monkeypatch.setenv("SERVICE_KEY", "hush-43")
    plain = dr.plain_config(config)
    assert "hush" not in json.dumps(plain)
    assert dr.plain_config(plain) == plain


def test_what_only_looks_like_a_secret_is_kept():
    config = {
        "eos_token": "</s>",
        "max_tokens": 5,
        "use_auth_token": True,
        "token": None,
        "obs_key": "image",
        "cookie": [3, 4],
        "secret": 7,
        "url": "https://host:80/a@b?c=d",
    }
    assert dr.plain_config(config) == config


def test_a_renewed_token_resumes_and_a_redacted_one_is_never_used(cli):
    GIVEN.clear()
    train(env=simulator, env_kwargs=arguments("hush-1"))
    assert train(env=simulator, env_kwargs=arguments("hush-2"), steps=90).summary["inexact"] == []
    assert cli("resume", "run").status == 0
    for command in ("resume", "run", "--steps", 100), ("eval", "run"):
        assert "again, as --env-kwargs" in cli(*command).err
        assert cli(*command, "--env-kwargs", json.dumps(arguments("hush-3"))).status == 0
    assert cli("report", "run").status == 0
    assert leaks() == []
    assert "redacted" not in str(GIVEN)


@pytest.mark.slow
@pytest.mark.parametrize("where", [(), ("--cluster", "local")])
def test_a_sweep_hands_secrets_to_its_runs_in_no_file(cli, where):
    Path("guarded.py").write_text(
        "from support.own_code import Walk\n"
        "def make(auth, url): return Walk(pay=len(auth[1] + url))"
    )
    flags = "--env", "guarded:make", "--env-kwargs", '{"auth": ["me", "hush"]}', "--steps", 44
    flags += "--grid", "env_kwargs.url=a://hush@b", "--seeds", 0, "--dir", "out", *where
    assert cli("sweep", "dqn", "--smoke", "--no-video", *flags).status == 0
    (summary,) = Path("out").rglob("summary.json")
    assert json.loads(summary.read_text())["score"] == 4 * len("hush" + "a://hush@b")
    assert (leaks(), "hush" in str(summary)) == ([], False)


def test_a_renewed_token_in_a_partial_resumes():
    train(env=partial(simulator, token="hush-1"))
    assert train(env=partial(simulator, token="hush-2"), steps=90).summary["inexact"] == []


def test_a_run_that_stored_its_secret_resumes_with_another_and_forgets_it():
    dr.Run("run", config={}).close()
    Path("run/config.json").write_text(json.dumps({"lr": 1, **arguments("hush-1")}))
    with pytest.raises(dr.InputError, match=r"settings: lr was 1 and is now 2\. "):
        dr.Run("run", config={"lr": 2, **arguments("hush-2")})
    dr.Run("run", config={"lr": 1, **arguments("hush-2")}).close()
    assert leaks() == []


def test_an_error_that_quotes_a_secret_is_redacted():
    def refusing(api_key):
        raise ConnectionError(f"{api_key} has expired")

    with pytest.raises(dr.InputError, match="<redacted> has expired"):
        train(env=refusing, env_kwargs={"api_key": "hush-99"})


@pytest.mark.parametrize("kind", [dict, wandb.Settings])
def test_wandb_gets_no_secret_from_the_config_or_the_command_line(kind, monkeypatch, caplog):
    tracker = dr.WandB("tests", settings=kind(run_notes="my notes"), config={"token": "hush"})
    words = ["--api-key", "hush", "--env-kwargs", json.dumps(arguments("hush")), "db.password=hush"]
    monkeypatch.setattr(sys, "argv", ["train.py", *words])
    with dr.Run("run", config=arguments("hush"), trackers=tracker) as run:
        run.log(step=1, loss=1.0)
    assert "goes on without" not in caplog.text
    assert b"my notes" in next(Path("run").rglob("*.wandb")).read_bytes()
    assert leaks() == []


def test_a_policy_holds_no_path_and_still_finds_its_data(monkeypatch):
    rng = np.random.default_rng(0)
    episodes = [{"hand": rng.random((9, 2)), "action": rng.random((9, 2))} for _ in range(5)]
    dr.demos.write("hush/demos.hdf5", episodes)
    score = dr.train_agent("bc", data="hush/demos.hdf5", steps=2, folder="run").score
    assert leaks("run/policy") == leaks("run/best") == []
    assert dr.evaluate(shutil.copytree("run/policy", "shared/policy")).score == score
    monkeypatch.setenv("DEADRECKON_CACHE", "another user")
    assert dr.evaluate("run", trust=True).score == score
    with pytest.raises(dr.InputError, match=r"<redacted>/\w+/demos.hdf5"):
        dr.evaluate("shared/policy", trust=True)
    assert dr.evaluate("shared/policy", data="hush/demos.hdf5").score == score


def test_a_policy_holds_no_path_within_a_text_or_among_its_words():
    train(env=simulator, env_kwargs={"scene": f"file://{Path('hush/a.xml').absolute()}"})
    assert (leaks("run/policy"), dr.evaluate("run").score) == ([], 4)
    rng, data = np.random.default_rng(0), ["hush/lift/demo.hdf5", "hush/can/demo.hdf5"]
    for path in data:
        dr.demos.write(path, [{"hand": x, "action": x} for x in rng.random((5, 9, 2))])
    score = dr.train_agent("lifelong", data=data, smoke=True, video=False, folder="tasks").score
    assert (leaks("tasks/policy"), dr.evaluate("tasks").score) == ([], score)
