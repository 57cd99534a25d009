import numpy as np
import pytest

from deadreckon import InputError
from deadreckon.envs.libero_observations import as_recorded


def raw(angle):
    frame = np.arange(24, dtype=np.uint8).reshape(2, 4, 3)
    return {
        "agentview_image": frame,
        "robot0_eye_in_hand_image": frame + 1,
        "robot0_joint_pos": np.arange(7.0),
        "robot0_gripper_qpos": [0.5, -0.5],
        "robot0_eef_pos": np.array([1.0, 2, 3]),
        "robot0_eef_quat": np.array([0, np.sin(angle / 2), 0, np.cos(angle / 2)]),
        "object-state": np.zeros(9),
    }


@pytest.mark.parametrize("angle", [0, 3.1, 3.2])
def test_fields_are_upright_with_angles_that_pass_half_a_turn(angle):
    seen = raw(angle)
    fields = as_recorded(seen)
    assert np.array_equal(fields.pop("agentview_rgb"), np.flipud(seen["agentview_image"]))
    assert np.array_equal(fields.pop("eye_in_hand_rgb"), np.flipud(seen["agentview_image"]) + 1)
    assert all(value.dtype == np.float32 for value in fields.values())
    assert {name: list(value) for name, value in fields.items()} == {
        "joint_states": list(range(7)),
        "gripper_states": [0.5, -0.5],
        "ee_pos": [1, 2, 3],
        "ee_ori": pytest.approx([0, angle, 0]),
        "ee_states": pytest.approx([1, 2, 3, 0, angle, 0]),
    }


def test_a_batch_is_converted_row_by_row():
    rows = [raw(angle) for angle in (0, 1, 4)]
    batch = as_recorded({key: np.stack([row[key] for row in rows]) for key in rows[0]})
    for name in as_recorded(rows[0]):
        assert np.array_equal(batch[name], [as_recorded(row)[name] for row in rows])


def test_only_fields_whose_keys_are_present_are_made():
    assert list(as_recorded({"robot0_eef_pos": [1, 2, 3]})) == ["ee_pos"]
    assert as_recorded(as_recorded(raw(1))) == {}


def test_a_value_of_the_wrong_shape_is_named():
    for key, shape in ("agentview_image", (3, 8, 8)), ("robot0_eef_quat", (3,)):
        with pytest.raises(InputError, match=f"{key} must be"):
            as_recorded({key: np.zeros(shape)})
