import multiprocessing
import os
import signal
import time
from pathlib import Path

import gymnasium as gym
import psutil
import pytest

import deadreckon as dr
from deadreckon.train.episodes import record_video, run_episodes

from support.processes import Process
from support.rollouts import roll, same, saved
from support.tiny_envs import Drip


def workers():
    return multiprocessing.active_children()


@pytest.mark.parametrize("count", [1, 2, 9])
def test_workers_give_the_same_steps_and_swap_checkpoints_with_none(count):
    with dr.Envs("CartPole-v1", 5) as here, dr.Envs("CartPole-v1", 5, workers=count) as there:
        assert len(workers()) == min(count, 5)
        assert same(roll(here, 40), roll(there, 40))
        state = saved(there)
        assert same(state, saved(here))
        expected = roll(here, 10)
        roll(there, 7, seed=1)
        there.load_state_dict(state)
        assert same(roll(there, 10), expected)
    assert not workers()


@pytest.mark.slow
def test_workers_that_are_spawned_take_a_lambda(monkeypatch):
    monkeypatch.setattr(multiprocessing, "Process", multiprocessing.get_context("spawn").Process)
    with dr.Envs(lambda: gym.make("CartPole-v1"), workers=1) as there:
        assert same(roll(there, 5), roll(dr.Envs("CartPole-v1"), 5))


class Leaning:
    def act(self, timestep, carry, rng):
        return (timestep.observation[:, 2] > 0).long(), timestep.observation


def test_evaluation_in_workers_gives_the_same_episodes_and_video():
    options, env = {"seed": 0, "limit": 45}, (Leaning(), "CartPole-v1")
    here, there = (run_episodes(*env, 53, split="test", workers=n, **options) for n in (0, 2))
    assert same(here, there)
    videos = [record_video(*env, workers=n, **options) for n in (0, 1)]
    assert same(*videos)
    assert len(videos[0].frames) == here.lengths[0]
    assert 0 < here.cut.sum() < 53
    assert (here.lengths[here.cut] == 45).all()


class Obedient(Drip):
    """Action 1 raises, 2 dies, 3 exits and 4 never returns."""

    action_space = gym.spaces.Discrete(5)

    def step(self, action):
        if action == 1:
            raise ValueError("the solver diverged")
        if action == 2:
            os.kill(os.getpid(), signal.SIGKILL)
        if action == 3:
            os._exit(3)
        time.sleep(3600 * (action == 4))
        return super().step(action)


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (1, r"raised ValueError: the solver diverged \(.*test_pool.py, line"),
        (2, "died .signal 9"),
        (3, "died .status 3"),
    ],
)
def test_a_failure_is_reported_while_another_worker_is_stuck(action, message, monkeypatch):
    monkeypatch.setattr("deadreckon.envs.pool._GRACE_SECONDS", 0.3)
    with pytest.raises(dr.RunError, match=message):
        dr.Envs(Obedient, 2, workers=2).step([4, action])
    assert not workers()


def test_a_worker_that_died_between_steps_is_reported():
    envs = dr.Envs(Drip, workers=1)
    [worker] = workers()
    worker.kill()
    worker.join()
    with pytest.raises(dr.RunError, match="signal 9"):
        envs.step([0])


def test_an_environment_that_a_worker_cannot_make_is_bad_input_as_ever():
    with pytest.raises(dr.InputError, match="Did you mean 'CartPole-v1'"):
        dr.Envs("Cartpol-v1", 2, workers=2)
    assert not workers()


def test_workers_outlast_a_request_to_stop_so_that_the_run_can_save():
    with dr.Envs(Drip, workers=1) as envs:
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1):
            os.kill(workers()[0].pid, number)
            assert envs.step([0]).reward == 1


def test_workers_close_their_environments():
    class Tidy(Drip):
        def close(self):
            Path(f"closed-{os.getpid()}").touch()

    dr.Envs(Tidy, 2, workers=2).close()
    assert len(list(Path().glob("closed-*"))) == 2


@pytest.mark.slow
@pytest.mark.parametrize("ending", ["pass", "os.kill(os.getpid(), 9)"])
def test_no_worker_outlives_a_script_that_never_closed_them(ending):
    Path("script.py").write_text(
        "import multiprocessing, os, deadreckon as dr\n"
        "if __name__ == '__main__':\n"
        "    dr.kept = dr.Envs('CartPole-v1', 2, workers=2)\n"
        "    print(*(child.pid for child in multiprocessing.active_children()), flush=True)\n"
        f"    {ending}\n"
    )
    pids = [int(word) for word in Process("script.py").wait().out.split()]
    assert len(pids) == 2
    deadline = time.monotonic() + 30
    while any(map(running, pids)):
        assert time.monotonic() < deadline
        time.sleep(0.01)


def running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
