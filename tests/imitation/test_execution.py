import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from deadreckon.imitation.execution import Background, Execution


def chunks_at(step, length):
    """An action is (the step that its chunk was asked for at, the step that it is meant for)."""
    chunk = np.stack([np.full(length, step), step + np.arange(length)], axis=1)
    return lambda rows: np.repeat(chunk[None].astype(float), len(rows), axis=0)


def play(execution, firsts, length):
    plan, taken = None, []
    for step, first in enumerate(firsts):
        action, plan = execution.step(plan, np.array(first, bool), chunks_at(step, length))
        taken.append(action)
    return np.array(taken)


@pytest.mark.parametrize("in_background", [False, True])
def test_a_new_instruction_gets_a_new_chunk_at_once(in_background):
    execution, plan, asked_at = Execution((8, 2), execute=6, ensembling=0.0), None, []
    with ThreadPoolExecutor(1) as worker:
        stepper = Background(execution, worker) if in_background else execution
        for step, text in enumerate(["open", "open", "close", "close"]):
            action, plan = stepper.step(plan, np.array([step == 0]), chunks_at(step, 8), [text])
            asked_at.append(action[0, 0])
    assert asked_at == [0, 0, 2, 2]


def test_each_episode_follows_its_own_chunk_until_the_next_is_due():
    firsts = [[1, 1], [0, 0], [0, 1], *[[0, 0]] * 5]
    taken = play(Execution((4, 2), execute=3), firsts, 4)
    assert taken[:, :, 0].T.tolist() == [[0, 0, 0, 3, 3, 3, 6, 6], [0, 0, 2, 2, 2, 5, 5, 5]]
    assert (np.arange(8) == taken[:, :, 1].T).all()


@pytest.mark.parametrize(("length", "execute", "decay"), [(5, 1, 0.3), (6, 2, 0.0), (7, 3, 2.0)])
def test_ensembling_is_the_weighted_mean_of_every_chunk_that_covers_a_step(length, execute, decay):
    taken = play(Execution((length, 2), execute, decay), [[1], *[[0]] * 14], length)[:, 0]
    for step, action in enumerate(taken):
        asked = [at for at in range(0, step + 1, execute) if step - at < length]
        mean = np.average(asked, weights=np.exp(-decay * np.arange(len(asked))))
        assert action == pytest.approx([mean, step], abs=1e-4)


def test_a_late_chunk_loses_the_actions_whose_time_has_passed_and_nothing_waits_for_it():
    gate = threading.Event()

    def slow(step):
        return lambda rows: gate.wait(30) and chunks_at(step, 8)(rows)

    with ThreadPoolExecutor(1) as worker:
        background, taken = Background(Execution((8, 2), execute=2), worker), []
        action, plan = background.step(None, np.array([True]), chunks_at(0, 8))
        for step in range(1, 6):
            if step == 5:
                gate.set()
                worker.submit(int).result()
                gate.clear()
            action, plan = background.step(plan, np.array([False]), slow(step))
            taken.append(action[0].tolist())
        gate.set()
    assert taken == [[0, 1], [0, 2], [0, 3], [0, 4], [2, 5]]


def test_in_the_background_every_action_is_meant_for_its_step_and_its_episode():
    rng = np.random.default_rng(0)
    with ThreadPoolExecutor(1) as worker:
        firsts = rng.random((300, 3)) < 0.05
        taken = play(Background(Execution((4, 2), execute=2), worker), firsts, 4)
    steps = np.arange(300)[:, None]
    assert (taken[:, :, 1] == steps).all()
    assert (taken[:, :, 0] >= np.maximum.accumulate(firsts * steps)).all()
