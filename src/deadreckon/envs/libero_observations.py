"""From the observations of LIBERO's simulator to the fields of its demonstration files."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from deadreckon.errors import InputError

CAMERAS = {"agentview_rgb": "agentview_image", "eye_in_hand_rgb": "robot0_eye_in_hand_image"}
"""The simulator's key for each recorded camera."""

_NUMBERS = {
    "joint_states": ("robot0_joint_pos", 7),
    "gripper_states": ("robot0_gripper_qpos", 2),
    "ee_pos": ("robot0_eef_pos", 3),
    "ee_ori": ("robot0_eef_quat", 4),
}


def as_recorded(observation: Mapping[str, Any]) -> dict[str, np.ndarray]:
    """The fields that can be made from what LIBERO's `OffScreenRenderEnv` returns, if any.

    Frames [height, width, 3] are turned upright, and numbers become float32. Every value may have
    a batch axis in front. The results are copies.
    """
    fields = {}
    for name, key in CAMERAS.items():
        if key in observation:
            frames = np.asarray(observation[key])
            if frames.ndim < 3 or frames.shape[-1] != 3:
                raise InputError(f"{key} must be [height, width, 3], and is {list(frames.shape)}.")
            fields[name] = frames[..., ::-1, :, :].copy()
    for name, (key, width) in _NUMBERS.items():
        if key in observation:
            values = np.asarray(observation[key], float)
            if values.shape[-1:] != (width,):
                raise InputError(f"{key} must be [{width}], and is {list(values.shape)}.")
            fields[name] = (_axis_angle(values) if name == "ee_ori" else values).astype(np.float32)
    if fields.keys() >= {"ee_pos", "ee_ori"}:
        fields["ee_states"] = np.concatenate([fields["ee_pos"], fields["ee_ori"]], -1)
    return fields


def _axis_angle(quaternion: np.ndarray) -> np.ndarray:
    """From [..., xyzw]. As in robosuite the angle runs to a whole turn, and SciPy's stops at half.

    The hand is mostly near half a turn, where SciPy's vector would flip its sign.
    """
    axis = quaternion[..., :3]
    sine = np.linalg.norm(axis, axis=-1, keepdims=True)
    return axis * 2 * np.arctan2(sine, quaternion[..., 3:]) / np.where(sine > 0, sine, 1)
