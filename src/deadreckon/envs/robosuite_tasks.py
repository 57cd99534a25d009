"""robosuite's manipulation tasks, observed and scored as robomimic does.

Importing this module registers `robosuite/TASK` and `robosuite/TASK-pixels`.
"""

import re
from collections.abc import Mapping, Sequence
from typing import ClassVar

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from deadreckon.envs import robosuite_world
from deadreckon.envs.robosuite_cameras import RobosuiteCameras
from deadreckon.types import Json, Record

Observation = dict[str, np.ndarray]

TASKS = (
    *("Lift", "Stack", "Door", "Wipe", "ToolHang"),
    *(f"PickPlace{kind}" for kind in ("", "Single", "Milk", "Bread", "Cereal", "Can")),
    *(f"NutAssembly{kind}" for kind in ("", "Single", "Square", "Round")),
    *(f"TwoArm{kind}" for kind in ("Lift", "PegInHole", "Handover", "Transport")),
)
_SHORT = {"Can": "PickPlaceCan", "Square": "NutAssemblySquare", "Transport": "TwoArmTransport"}
IDS = tuple(f"robosuite/{name}{end}" for name in (*TASKS, *_SHORT) for end in ("", "-pixels"))
# robomimic's, for its proficient human data. Other tasks have robosuite's 1,000.
_HORIZONS = {
    **dict.fromkeys(["Lift", "PickPlaceCan", "NutAssemblySquare"], 400),
    **dict.fromkeys(["ToolHang", "TwoArmTransport"], 700),
}
_VIEWS = {"ToolHang": ["sideview"], "TwoArmTransport": ["shouldercamera0", "shouldercamera1"]}
_USUAL_SENSORS = r"robot\d+_(\w+_)?(eef_pos|eef_quat|gripper_qpos)"
_ALL_SENSORS = r"robot\d+_\w+"
_VIDEO_SIZE = 192, 192


class Robosuite(gym.Env):
    """One task, with a fresh start for every seed. Success pays 1 and ends the episode.

    An observation has each hand's pose and opening, and either "object" or the `cameras`, which
    map names to [height, width]. `all_fields` gives both, with every other sensor of the robots.
    With `old_layout`, those are as before robosuite 1.5. `options` go to `robosuite.make`.
    """

    metadata: ClassVar = {  # type: ignore[misc]
        "render_modes": ["rgb_array"],
        "render_fps": 20,
        "upright": True,
    }

    def __init__(
        self,
        task: str,
        cameras: Mapping[str, Sequence[int]] | None = None,
        all_fields: bool = False,
        old_layout: bool = False,
        render_mode: str | None = None,
        **options: Json,
    ) -> None:
        self.render_mode, self._sizes = render_mode, dict(cameras or {})
        self._world = world = robosuite_world.make_world(task, options)
        self.metadata = {**self.metadata, "render_fps": world.control_freq}  # type: ignore[misc]
        if old_layout:
            robosuite_world.restore_old_sensor_order(world)
        self._task, self._old_layout = task, old_layout
        self._cameras = RobosuiteCameras(world, {"frontview": _VIDEO_SIZE}, self._sizes)
        self._sense(world.reset())
        pattern = _ALL_SENSORS if all_fields else _USUAL_SENSORS
        present = (name for name, value in self._state.items() if np.size(value))
        self._sensors = {name: name for name in present if re.fullmatch(pattern, name)}
        if all_fields or not cameras:
            self._sensors["object"] = "object-state"
        boxes: dict[str, gym.Space] = {
            name: spaces.Box(-np.inf, np.inf, value.shape)
            for name, value in self._numbers().items()
        }
        for name, size in self._sizes.items():
            boxes[f"{name}_image"] = spaces.Box(0, 255, (*size, 3), np.uint8)
        self.observation_space = spaces.Dict(boxes)
        low, high = np.array(world.action_spec, np.float32)
        if robosuite_world.takes_absolute_actions(world):  # It reports a delta's bounds for these.
            low[:], high[:] = -np.inf, np.inf
        self.action_space = spaces.Box(low, high)

    def reset(
        self, *, seed: int | None = None, options: object = None
    ) -> tuple[Observation, Record]:
        super().reset(seed=seed)
        # In place, because the samplers that put the objects down hold this generator too.
        self._world.rng.bit_generator.state = self.np_random.spawn(1)[0].bit_generator.state
        self._sense(self._world.reset())
        return self._observation(), {}

    def step(self, action: np.ndarray) -> tuple[Observation, float, bool, bool, Record]:
        self._sense(self._world.step(np.array(action, float))[0])
        success = bool(self._world._check_success())
        return self._observation(), float(success), success, False, {"success": success}

    def render(self) -> np.ndarray:
        return self._cameras.picture("frontview", _VIDEO_SIZE)

    def arrange(self, model: str) -> None:
        """Give objects and cameras the places and sizes that they have in a recorded MJCF text."""
        robosuite_world.arrange(self._world, model)

    def restore(self, state: np.ndarray) -> Observation:
        """Go to a recorded state of the simulator, and observe all but the cameras."""
        robosuite_world.set_state(self._world, state)
        for _ in range(2):  # Some sensors are computed from the last readings of later ones.
            sensed = self._world._get_observations(force_update=True)
        self._sense(sensed)
        return self._numbers()

    def picture(self, camera: str, state: np.ndarray) -> np.ndarray:
        """What one of the `cameras` sees in a recorded state."""
        robosuite_world.set_state(self._world, state)
        return self._cameras.picture(camera, self._sizes[camera])

    def close(self) -> None:
        self._cameras.close()
        self._world.close()

    def _sense(self, state: Observation) -> None:
        self._state = state
        if self._old_layout:
            state |= robosuite_world.hand_velocities(self._world)
        if self._old_layout and self._task == "Lift":
            state["object-state"][-3:] *= -1  # It used to run from the cube to the hand.

    def _numbers(self) -> Observation:
        return {
            name: np.array(self._state[sensor], np.float32, ndmin=1)
            for name, sensor in self._sensors.items()
        }

    def _observation(self) -> Observation:
        sizes = self._sizes.items()
        return self._numbers() | {f"{n}_image": self._cameras.picture(n, size) for n, size in sizes}


class Lift(Robosuite):
    """Picking up a cube, with a scripted expert for the default robot and controller."""

    def expert_action(self) -> np.ndarray:
        """Depends on the observation alone, so that a policy without memory can imitate it."""
        offset = self._state["cube_pos"] - self._state["robot0_eef_pos"]
        opening = np.ptp(self._state["robot0_gripper_qpos"])
        aside, above = np.hypot(*offset[:2]), -offset[2]
        closing = aside < 0.02 and above < (0.025 if opening < 0.07 else 0.012)
        if closing and opening < 0.06:
            offset[2] = 0.05
        elif not closing:  # Down a funnel, so that the fingers pass the cube's sides.
            offset[2] += np.clip(3 * (aside - 0.008), 0, 0.08)
        move = np.clip(15 * offset, -0.8, 0.8)
        return np.array([*move, 0, 0, 0, 1 if closing else -1], np.float32)


def _usual_cameras(task: str) -> dict[str, list[int]]:
    wrists = [f"robot{n}_eye_in_hand" for n in range(2 if task.startswith("TwoArm") else 1)]
    side = 240 if task == "ToolHang" else 84
    return {camera: [side, side] for camera in [*_VIEWS.get(task, ["agentview"]), *wrists]}


for _id in IDS:
    _name, _, _pixels = _id.removeprefix("robosuite/").partition("-")
    _task = _SHORT.get(_name, _name)
    gym.register(
        _id,
        f"{__name__}:{'Lift' if _task == 'Lift' else 'Robosuite'}",
        max_episode_steps=_HORIZONS.get(_task, 1000),
        kwargs={"task": _task, "cameras": _usual_cameras(_task) if _pixels else None},
    )
