"""What real recordings hold besides clean demonstrations."""

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

import deadreckon as dr
from deadreckon.data.demos import cleaning, joints
from deadreckon.data.demos.views import in_memory

from support.imitation import FIVE, reaching, saved, train, trainer

NAMES = {name: ["pan", "lift"] for name in ("joints", "goal", "action")}
FIELDS = "action", "joints", "goal"


def held(episodes):
    return [in_memory("set", str(number), each, None) for number, each in enumerate(episodes)]


def moving(seed, count=8, length=40):
    """Joints that swing without a stop."""
    rng, episodes = np.random.default_rng(seed), []
    for phase in rng.uniform(0, 6, count):
        turn = phase + 0.2 * np.arange(length + 1)
        path = np.float32(np.stack([np.sin(turn), np.cos(turn)], axis=1))
        episodes.append({"joints": path[:-1], "action": path[1:]})
    return episodes


@given(st.integers(0, 999), st.sampled_from([moving, lambda seed: reaching(seed=seed, length=30)]))
@example(176, lambda seed: reaching(seed=seed, length=30))
def test_clean_data_is_left_as_it_is(seed, make):
    episodes = held(make(seed))
    cleaned = cleaning.without_padding(episodes, ["joints"])
    cleaned = cleaning.without_pauses(cleaning.without_sentinels(cleaned, "joints"), ["joints"], [])
    assert all(after is before for after, before in zip(cleaned, episodes, strict=True))
    assert joints.find_angles(episodes, "joints") is None


@given(st.integers(0, 999), st.sampled_from([65535, -9999, 4095, 1e30]), st.integers(0, 39))
def test_a_sentinel_gives_way_to_its_neighbours(seed, value, step):
    episodes = moving(seed)
    true = episodes[2]["joints"].copy()
    episodes[2]["joints"] = true.copy()
    episodes[2]["joints"][step, 1] = value
    assert cleaning.without_sentinels(held(episodes), "joints")[2].read("joints") == pytest.approx(
        true, abs=0.21
    )


@pytest.mark.parametrize(("stops", "weight"), [(True, 1), (False, 0.01)])
def test_the_steps_past_the_end_count_only_if_the_demonstration_came_to_rest(stops, weight):
    episodes = reaching() if stops else moving(0, length=12)
    built = trainer("bc", data=saved("data.hdf5", episodes), chunk=4)
    weights = built.examples(built.policy)[np.array([10])].weight
    np.testing.assert_allclose(weights, [[1, 1, weight, weight]])


def test_padding_and_pauses_are_left_out_unless_that_is_turned_off():
    paths = [each["joints"][np.r_[[0] * 10, 0:20, [20] * 8, 20:40]] for each in moving(0)]
    fields = [{"joints": path[:-1], "action": path[1:]} for path in paths]
    episodes = [{n: np.r_[v, np.zeros((5, 2))] for n, v in each.items()} for each in fields]
    data = saved("a.hdf5", episodes)
    assert all(38 <= len(each) <= 40 for each in trainer("bc", data=data).corpus.train)
    assert {*map(len, trainer("bc", data=data, clean=False).corpus.train)} == {62}


def test_a_wait_that_a_camera_shows_the_end_of_is_no_pause():
    steps = np.r_[[0] * 10, 0:40]
    episodes = [{name: values[steps] for name, values in each.items()} for each in moving(0)]
    light = np.zeros((50, 16, 16, 3), np.uint8)
    assert (
        len(
            cleaning.without_pauses(
                held(e | {"top": light} for e in episodes), ["joints"], ["top"]
            )[0]
        )
        < 42
    )
    light[10:, :8, :8] = 255
    assert (
        len(
            cleaning.without_pauses(
                held(e | {"top": light} for e in episodes), ["joints"], ["top"]
            )[0]
        )
        == 50
    )


@pytest.mark.parametrize("period", [2 * np.pi, 360])
def test_an_angle_is_learned_across_the_place_where_it_wraps(period):
    def wrap(turns):
        return np.float32((turns + 0.5) % 1 - 0.5) * period

    paths = np.random.default_rng(0).uniform(0.3, 0.5, (30, 1, 1)) + 0.01 * np.arange(26)[:, None]
    data = saved("a.hdf5", [{"wrist": wrap(p[:-1]), "action": wrap(p[1:])} for p in paths])
    policy = train("diffusion-policy", data=data, chunk=4, history=1).policy
    for now in 0.485, 0.515:
        chunk = policy.predict_actions({"wrist": wrap(np.array([now]))})[:, 0]
        assert chunk == pytest.approx(wrap(now + 0.01 * np.arange(1, 5)), abs=period / 500)


@pytest.mark.parametrize("factor", [1, 180 / np.pi, 1_000])
def test_named_joints_are_brought_to_the_first_data_sets_order_and_unit(factor):
    later = reaching(seed=1)
    other = [{name: each[name][:, ::-1] * factor for name in FIELDS} for each in later]
    names = dict.fromkeys(FIELDS, ("lift", "pan"))
    data = [saved("a.hdf5", reaching(), names=NAMES), saved("b.hdf5", other, names=names)]
    last = trainer("bc", data=data, holdout=False).corpus.train[-1]
    for name in FIELDS:
        assert last.read(name) == pytest.approx(later[-1][name], abs=1e-5)


def test_degrees_beside_radians_without_names_are_refused_with_both_ranges():
    degrees = [{name: np.degrees(each[name]) for name in FIELDS} for each in reaching(seed=1)]
    data = [saved("a.hdf5", reaching()), saved("b.hdf5", degrees)]
    ranges = (
        r"'goal' runs from -0\.9\d* to 0\.\d+ in \S*a\.hdf5, and from -\d\d\.\d* to \d\d\.\d* in"
    )
    with pytest.raises(dr.InputError, match=ranges):
        trainer("bc", data=data)


@pytest.mark.parametrize(
    ("shape", "dtype", "name"),
    [
        ((4, 16, 16), np.uint8, "pixels"),
        ((16, 16, 4), np.uint8, "rgbd"),
        ((4, 16, 16, 3), np.uint8, "stack"),
        ((16, 16), np.float32, "depth"),
        ((16, 16, 1), np.uint16, "wrist_depth"),
    ],
)
def test_every_channel_of_a_stack_or_of_depth_reaches_the_network(shape, dtype, name):
    rng = np.random.default_rng(0)
    episodes = [
        each | {name: rng.integers(250, size=(12, *shape)).astype(dtype)} for each in reaching()
    ]
    train("bc", data=saved("a.hdf5", episodes))
    policy, seen = dr.load_policy("run"), {n: v[0] for n, v in episodes[0].items() if n != "action"}
    assert [*policy.module.state] == ["goal", "joints"]
    changed = seen[name].copy()
    changed[np.s_[-1] if shape[0] == 4 else np.s_[:, 8] if len(shape) == 2 else np.s_[..., -1]] = 0
    assert (policy.predict_actions(seen) != policy.predict_actions(seen | {name: changed})).any()


@pytest.mark.parametrize("agent", FIVE)
def test_one_camera_under_two_names_is_one_and_no_camera_is_dropped_unasked(agent):
    data = [
        saved("a.hdf5", reaching(camera="top")),
        saved("b.hdf5", reaching(4, seed=1, camera="cam_high")),
    ]
    run = trainer(agent, data=data, holdout=False)
    assert ([*run.policy.views], len(run.corpus.train)) == (["top"], 16)
    few = [each | {"wrist": each["top"]} for each in reaching(3, seed=2, camera="top")]
    with pytest.raises(dr.InputError, match="The camera 'wrist' would not be used"):
        trainer(agent, data=["a.hdf5", saved("c.hdf5", few)])


@pytest.mark.parametrize(("value", "share"), [(0, 0.01), (-1, 0.01), (65535, 0.04)])
def test_an_encoder_that_drops_out_does_not_loosen_the_limit_on_jumps(value, share):
    episodes = [{name: 2048 + 400 * v for name, v in each.items()} for each in moving(0, 20)]
    for each, unlucky in zip(episodes, np.random.default_rng(0).random((20, 40)), strict=True):
        each["joints"][unlucky < share, 0] = value
    assert trainer("bc", data=saved("a.hdf5", episodes)).policy.chunks.reach[0].max() < 200


def test_zero_targets_beside_a_held_state_are_padding_and_zero_velocities_are_not():
    joints = moving(0)[0]["joints"][np.r_[0:40, [39] * 9]] + 3
    steps = np.diff(joints, axis=0, append=joints[-1:])
    targets = (joints + steps) * (np.arange(49) < 40)[:, None]
    episodes = held({"joints": joints, "action": each} for each in (targets, steps))
    assert [*map(len, cleaning.without_padding(episodes, ["joints"]))] == [40, 49]


def test_a_rare_pulse_of_a_command_is_no_sentinel():
    pulse = np.random.default_rng(0).normal(0, 0.01, (300, 1))
    pulse[150:154] = 1
    episodes = held([{"action": pulse}] * 3)
    assert cleaning.without_sentinels(episodes, "action")[0].read("action").max() == 1


def test_the_wait_for_a_gripper_that_closes_gradually_is_kept():
    arm = np.r_[np.linspace(0, 60, 30), [60] * 26, np.linspace(60, 0, 30)]
    action = np.c_[arm, np.r_[[0] * 30, np.linspace(0, 100, 6), [100] * 50]]
    episodes = held([{"joints": np.r_[action[:1], action[:-1]], "action": action}] * 3)
    assert len(cleaning.without_pauses(episodes, ["joints"], [])[0]) == 86


def test_a_pose_whose_places_alone_are_in_millimetres_is_converted():
    def poses(seed, unit):
        wide = np.tile(moving(seed)[0]["joints"], 4)[:, :7]
        return (wide * np.r_[[0.1] * 3, [0.5] * 4] + [0.4, 0.1, 0.3, 0, 0, 0, 0.5]) * np.r_[
            [unit] * 3, [1] * 4
        ]

    names = {"pose": ["x", "y", "z", "roll", "pitch", "yaw", "gripper"]}
    paths = [
        saved(f"{unit}.hdf5", [{"pose": poses(unit, unit)}], names=names) for unit in (1, 1000)
    ]
    episodes = joints.in_one_unit([dr.demos.read(path)[0] for path in paths], "pose")
    assert episodes[1].read("pose") == pytest.approx(poses(1000, 1), abs=1e-5)


def test_lerobots_spellings_of_a_joint_are_one_and_joints_that_cannot_be_matched_are_refused():
    def joined(*names):
        path = saved(f"{names[0]}.hdf5", reaching(1), names={"joints": names})
        return joints.in_order(dr.demos.read(path), "joints", ["pan", "lift"])[0].read("joints")

    assert np.array_equal(joined("lift.pos", "main_pan"), reaching(1)[0]["joints"][:, ::-1])
    with pytest.raises(dr.InputError, match="cannot be brought to the order"):
        joined("lift", "elbow")


def test_the_holes_in_a_depth_map_do_not_flatten_the_rest():
    depth = np.random.default_rng(0).integers(400, 900, (12, 16, 16, 1), np.uint16)
    depth[:, 0] = 65535
    view = trainer("bc", data=saved("a.hdf5", reaching(depth=depth))).policy.views["depth"]
    assert len(np.unique(view.of(depth))) == 256


def steering(origin, spread, count=20):
    """A vehicle whose action is its place on a map, as a share of `spread`."""
    rng = np.random.default_rng(0)
    paths = rng.uniform(-1, 1, (count, 1, 2)) * 0.9 ** np.arange(12)[:, None]
    return [{"place": origin + spread * path, "action": np.float32(path)} for path in paths]


@pytest.mark.parametrize("agent", ["bc", "diffusion-policy"])
@pytest.mark.parametrize(("origin", "spread"), [(5.3e6, 0.1), (48.137, 1e-6)])
def test_a_place_far_from_zero_is_learned_like_one_near_it(agent, origin, spread):
    actions = []
    for name, unit in {"near": (0, 1), "far": (origin, spread)}.items():
        train(
            agent,
            name,
            data=saved(f"{name}.hdf5", steering(*unit)),
            relative=False,
            limit_jumps=False,
        )
        places = np.array([each["place"][0] for each in steering(*unit)])
        actions.append(dr.load_policy(name).act({"place": places}))
    assert actions[0].std(0).min() > 1e-3
    np.testing.assert_allclose(*actions, atol=1e-4)


def test_only_a_place_that_needs_doubles_is_exported_with_them(cli):
    episodes = [each | {"speed": np.float64(each["action"])} for each in steering(5.3e6, 0.1)]
    train("bc", data=saved("data.hdf5", episodes))
    said = cli("export", "run", "--onnx", "policy.onnx").out
    assert "place: float64" in said
    assert "speed: float32" in said
