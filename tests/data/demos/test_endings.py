"""How episodes ended, and their final observations, through every format that can say."""

import h5py
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import deadreckon as dr
from deadreckon.data.demos.endings import terminations
from deadreckon.data.demos.views import in_memory


def counting(length, **more):
    states = np.arange(2.0 * length + 2, dtype=np.float32).reshape(-1, 2)
    steps = {"state": states[:-1], "action": np.zeros((length, 1)), "reward": np.ones(length)}
    return steps | {"final": {"state": states[-1]}} | more


@pytest.mark.parametrize("path", ["out.hdf5", "out"])
def test_endings_survive_writing_and_converting(path):
    endings = [{"terminated": True, "truncated": False, "success": True}, {"success": False}, {}]
    dr.demos.write("first.hdf5", [counting(3 + n, **each) for n, each in enumerate(endings)], fps=5)
    dr.demos.write(path, dr.demos.read("first.hdf5"), format="hdf5" if "." in path else "lerobot")
    found = dr.demos.read(path)
    assert [each.ending for each in found] == endings
    assert [each.read_final("state").tolist() for each in found] == [[6, 7], [8, 9], [10, 11]]
    assert found[2].terminated is None
    assert found.fields.keys() == {"state", "action", "reward"}


def test_minari_and_robomimic_say_it_in_their_own_ways(tmp_path):
    (tmp_path / "minari/data").mkdir(parents=True)
    with h5py.File(tmp_path / "minari/data/main_data.hdf5", "w") as file:
        arrays = {"observations": np.arange(4.0), "actions": np.zeros(3), "rewards": np.ones(3)}
        arrays |= {"terminations": [False] * 3, "truncations": [False, False, True]}
        for key, values in (arrays | {"infos/success": [False, False, False, True]}).items():
            file[f"episode_0/{key}"] = values
    with h5py.File(tmp_path / "robomimic.hdf5", "w") as file:
        arrays = {"obs/state": np.arange(3.0), "next_obs/state": 1 + np.arange(3.0)}
        for key, values in (arrays | {"actions": np.zeros(3), "dones": [0, 0, 1]}).items():
            file[f"data/demo_0/{key}"] = values
    (minari,), (robomimic,) = (dr.demos.read(tmp_path / n) for n in ("minari", "robomimic.hdf5"))
    assert minari.ending == {"terminated": False, "truncated": True, "success": True}
    assert robomimic.ending == {}
    assert minari.read_final("state") == robomimic.read_final("state") == 3


def test_a_final_observation_of_another_shape_is_refused():
    with pytest.raises(dr.InputError, match="the final 'state' is unlike"):
        dr.demos.write("out.hdf5", [counting(3) | {"final": {"state": np.zeros(3)}}])


def test_only_an_unstated_ending_is_guessed_from_the_length(caplog):
    given = [
        counting(2),
        counting(4),
        counting(2, truncated=True),
        counting(4, is_terminal=np.arange(4) == 3),
    ]
    episodes = [in_memory("set", str(n), each, None) for n, each in enumerate(given)]
    assert terminations(episodes) == [True, False, False, True]
    assert "2 episodes do not say how they ended" in caplog.text


@given(st.integers(0, 99), st.integers(1, 3), st.integers(20, 200))
def test_a_replay_of_a_replays_episodes_holds_the_same_steps(seed, rows, capacity):
    rng, replay = np.random.default_rng(seed), dr.Replay(capacity)
    seen = rng.random((rows, 2))
    for _ in range(40):
        following, (terminated, truncated) = rng.random((rows, 2)), rng.random((2, rows)) < 0.15
        replay.add(seen, rng.random(rows), rng.random(rows), following, terminated, truncated)
        seen = np.where((terminated | truncated)[:, None], rng.random((rows, 2)), following)

    def steps(of):
        held = np.array(of.rows)
        found = of.windows(held[of.leads_on(held)], 3)
        parts = of.observations(found.rows), found.action, found.reward, found.terminated
        return sorted(np.column_stack([x.reshape(len(x), -1) for x in parts]).tolist())

    assert steps(dr.Replay.of_episodes(replay.episodes(), capacity)) == steps(replay)


def test_a_runs_folder_reads_as_its_replay(cli):
    dr.train_agent("dqn", smoke=True, replay_size=999, video=False, folder="run")
    found = dr.demos.read("run")
    assert found.steps == 240
    for episode in found:
        position, _, angle, _ = abs(episode.read_final("state"))
        assert episode.terminated == (position > 2.4 or angle > np.radians(12))
    assert cli("data", "convert", "run", "out.hdf5").status == 0
    assert [e.ending for e in dr.demos.read("out.hdf5")] == [e.ending for e in found]

    dr.train_agent("ppo", smoke=True, video=False, folder="ppo")
    with pytest.raises(dr.InputError, match=r"no replay to read.*data collect"):
        dr.demos.read("ppo")
