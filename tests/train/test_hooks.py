import json
from functools import partial
from pathlib import Path

import pytest

import deadreckon as dr
from deadreckon.run.folder import checkpoint_steps

from support import own_code
from support.own_code import Walk
from support.simulators import Counting

pytestmark = pytest.mark.filterwarnings("error::deadreckon.InexactResumeWarning")

train = partial(own_code.train, "ppo", steps=240, eval_every=40, log_every=40)


class Levels(Walk):
    def set_level(self, level):
        self.pay = level

    def info(self):
        return {"cost": self.pay / 2}


class Curriculum:
    """Each validation raises the level, by a count that it keeps itself."""

    fails_at = None

    def __init__(self):
        self.calls = 0

    def __call__(self, trainer):
        if trainer.step == self.fails_at:
            raise KeyError("a slip")
        self.calls += 1
        trainer.envs.call("set_level", 1.0 + self.calls)

    def state_dict(self):
        return {"calls": self.calls}

    def load_state_dict(self, state):
        self.calls = state["calls"]


def rows(folder="run"):
    return [json.loads(line) for line in Path(folder, "metrics.jsonl").read_text().splitlines()]


def assert_equal_runs(a, b):
    for name in "policy/weights.safetensors", "metrics.jsonl", "summary.json":
        assert Path(a, name).read_bytes() == Path(b, name).read_bytes(), name


@pytest.mark.slow
@pytest.mark.parametrize(("env", "workers"), [(Levels, 0), (Levels, 1), (Counting, 0)])
def test_an_error_in_a_callback_costs_no_training_and_a_curriculum_resumes_exactly(
    env, workers, monkeypatch
):
    go = partial(train, env, callback=Curriculum, workers=workers, save_every=1000)
    whole = go(folder="whole")
    assert max(row.get("episode/return", 0) for row in rows("whole")) > 8
    assert whole.score <= 6  # Evaluation stays at the first level.
    monkeypatch.setattr(Curriculum, "fails_at", 120)
    with pytest.raises(KeyError, match="a slip"):
        go()
    assert checkpoint_steps(Path("run")) == [120]
    monkeypatch.setattr(Curriculum, "fails_at", None)
    go()
    assert_equal_runs("run", "whole")


def test_a_stopped_run_is_finished_and_goes_on_exactly_when_asked():
    train(Levels, folder="whole", stop_at=5)
    stopped = train(Levels, stop_at=4)
    assert (stopped.summary["stopped_at"], stopped.score) == (40, 4)
    assert train(Levels).already_finished
    assert "stopped_at" not in train(Levels, stop_at=5).summary
    assert_equal_runs("run", "whole")


def test_a_callback_stops_the_run():
    result = train(Levels, callback=lambda trainer: trainer.step == 80 and trainer.stop())
    assert result.summary["stopped_at"] == rows()[-1]["step"] == 80


@pytest.mark.parametrize("last", [80, 240])
def test_a_callback_that_raised_is_called_again_and_can_still_stop_the_run(last):
    steps = []

    def slipping(trainer):
        steps.append(trainer.step)
        if trainer.step == last:
            assert steps.count(last) == 2
            trainer.stop()

    with pytest.raises(AssertionError):
        train(Levels, callback=slipping)
    summary = train(Levels, callback=slipping).summary
    assert steps[-2:] == [last, last]
    assert (summary["stopped_at"], rows()[-1]["step"], summary["inexact"]) == (last, last, [])
    assert checkpoint_steps(Path("run"))[-1] == last


def test_a_call_that_no_checkpoint_could_hold_is_refused_before_it_is_made():
    with dr.Envs(Levels) as envs, pytest.raises(dr.InputError, match="arguments of set_level"):
        envs.call("set_level", lambda: 2)


def test_scores_come_from_the_environment_for_evaluation():
    result = train(Levels, eval_env=partial(Levels, pay=3.0))
    assert {row["episode/return"] for row in rows()} == {4}
    assert {row["eval/score"] for row in rows()} == {result.score} == {12}
    assert dr.evaluate("run", eval_env=partial(Levels, pay=3.0)).score == 12


def test_an_environment_for_evaluation_with_other_spaces_is_refused_before_training():
    with pytest.raises(dr.InputError, match="CartPole-v1 has"):
        train(Levels, eval_env="CartPole-v1")
    assert not Path("run").exists()


def test_infos_are_logged_by_step_and_by_episode_and_a_missing_one_is_named():
    result = train(Levels, log_info=["cost", "costs"])
    names = "info/cost", "episode/info/cost", "eval/info/cost"
    assert {tuple(row[name] for name in names) for row in rows()} == {(0.5, 2, 2)}
    assert any("'costs'" in warning for warning in result.summary["warnings"])


def test_each_hook_has_a_flag(cli):
    flags = "--env", f"{__name__}:Levels", "--eval-env", "support.own_code:Walk", "--stop-at", 4
    more = "--log-info", "cost", "--callback", f"{__name__}:Curriculum", "--no-video"
    assert cli("train", "dqn", "--smoke", "--dir", "run", *flags, *more).status == 0
    assert json.loads(Path("run/summary.json").read_text())["stopped_at"] == 120
    assert rows()[0]["info/cost"] == 0.5
