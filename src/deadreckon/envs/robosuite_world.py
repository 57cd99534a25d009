"""Building a robosuite simulation that repeats, also as robosuite was before its release 1.5."""

import functools
import importlib
import logging
import os
import re
from collections.abc import Sequence
from types import ModuleType
from typing import Any, TypeAlias
from xml.etree import ElementTree

import numpy as np

from deadreckon.errors import InputError, unknown
from deadreckon.types import Record, Settings

World: TypeAlias = Any
"""One of robosuite's own environments, which have no types."""

_FASTEST = 500  # Steps of the physics in a second.
# Cameras are drawn only on demand, and a hard reset takes a second to compile the model again.
_OURS = {
    "has_renderer": False,
    "has_offscreen_renderer": False,
    "renderer": "mujoco",
    "use_camera_obs": False,
    "use_object_obs": True,
    "hard_reset": False,
    "ignore_done": True,
}
# Each of these sensors came just before the other, until robosuite 1.5.
_PRECEDED = {
    "gripper_to_cubeA": "cubeA_to_cubeB",
    "gripper_to_cubeB": "cubeA_to_cubeB",
    "door_to_eef_pos": "hinge_qpos",
    "handle_to_eef_pos": "hinge_qpos",
    "gripper0_to_payload": "payload_in_target_bin",
    "gripper0_to_lid_handle": "payload_in_target_bin",
    "gripper1_to_payload": "payload_in_target_bin",
    "gripper1_to_trash": "payload_in_target_bin",
}
# What robosuite draws anew for an episode and keeps in the model, such as a door's place.
_ARRANGED = {"body": ("pos", "quat"), "geom": ("pos", "size"), "camera": ("pos", "quat", "fovy")}
_ROBOT_PART = r"(robot|gripper|\w*mount|mobilebase)\d+_(?!base$).*"  # They differ by release.


class _Generator(np.random.Generator):
    """robosuite chooses objects from a set, whose order differs from one process to the next."""

    def choice(self, names: Sequence[str]) -> str:  # type: ignore[override]
        return sorted(names)[self.integers(len(names))]


@functools.cache
def load_robosuite() -> ModuleType:
    """The package, without its banners."""
    logging.getLogger("robosuite_logs").addFilter(lambda entry: entry.levelno >= logging.ERROR)
    backend = os.environ.get("MUJOCO_GL")
    try:
        robosuite = importlib.import_module("robosuite")
    except ImportError as error:
        raise InputError(
            f"This needs robosuite, which cannot be imported ({error}). In your clone of "
            "deadreckon, run: pip install '.[robosuite]' && pip install --no-deps robosuite==1.5.2"
        ) from error
    finally:  # Its import demands EGL of this process's other cameras, and of its children's.
        os.environ.pop("MUJOCO_GL", None)
        os.environ.update({} if backend is None else {"MUJOCO_GL": backend})
    if [*map(int, re.findall(r"\d+", robosuite.__version__))] < [1, 5, 2]:
        raise InputError(f"This needs robosuite 1.5.2, and {robosuite.__version__} is installed.")
    return robosuite


def make_world(task: str, options: Settings) -> World:
    """`robosuite.make`. What it draws only once, such as the cube's size, is always the same."""
    robosuite = load_robosuite()
    if taken := options.keys() & {*_OURS, "seed"}:
        raise InputError(f"robosuite's {min(taken)!r} cannot be set here. Leave it out.")
    rate = options.get("control_freq", 20)
    if not isinstance(rate, int | float) or not 1 <= rate <= _FASTEST:
        raise InputError(f"control_freq must be from 1 to {_FASTEST}, and is {rate!r}.")
    robots = options.get("robots", ["Panda"] * (2 if task.startswith("TwoArm") else 1))
    robots = list(robots) if isinstance(robots, list | tuple) else [robots]
    for robot in robots:
        if str(robot) not in robosuite.ALL_ROBOTS:
            raise unknown("robot", str(robot), robosuite.ALL_ROBOTS)
    given = options.get("controller_configs")
    each = given if isinstance(given, list) else [given] * len(robots)
    if len(each) != len(robots):
        raise InputError(f"There are {len(each)} controller_configs for {len(robots)} robots.")
    arms = {"robots": robots, "controller_configs": [*map(_composite, each, robots)]}
    return robosuite.make(task, **{**options, **arms}, **_OURS, seed=_Generator(np.random.PCG64(0)))


def restore_old_sensor_order(world: World) -> None:
    """Join and update the sensors in the order that they had before robosuite 1.5."""
    names, preceded = list(world._observables), dict(_PRECEDED)
    for name in names:
        if found := re.fullmatch(r"(\w+)_to_robot0_eef_pos", name):
            preceded |= {f"{found[1]}_pos": name, f"{found[1]}_quat": name}
    for early, late in preceded.items():
        if early in names:
            names.remove(early)
            names.insert(names.index(late), early)
    world._observables = {name: world._observables[name] for name in names}


def set_state(world: World, state: np.ndarray) -> None:
    """From time, positions and velocities in one vector, as robosuite records them."""
    size = 1 + world.sim.model.nq + world.sim.model.nv
    if state.shape != (size,):
        raise ValueError(f"a state has shape {state.shape}, and this scene's has {size} numbers")
    world.sim.set_state_from_flattened(state)
    world.sim.forward()


def arrange(world: World, recorded: str) -> None:
    """Copy numbers from a recorded MJCF text to the parts of the world that have the same names.

    MuJoCo never sees the text, which could make it open any file or load a plugin.
    """
    try:
        if "<!DOCTYPE" in recorded:
            raise ValueError("it declares a document type, which MJCF has no use for")
        scene = ElementTree.fromstring(recorded)
    except ElementTree.ParseError as error:
        raise ValueError(f"it is not XML ({error})") from error
    for element in scene.iterfind("worldbody//*[@name]"):
        kind, name = element.tag, element.attrib["name"]
        if kind not in _ARRANGED or "mesh" in element.attrib or re.fullmatch(_ROBOT_PART, name):
            continue
        if name in getattr(world.sim.model, f"{kind}_names"):
            part = getattr(world.sim.model._model, kind)(name)
            for key in element.attrib.keys() & _ARRANGED[kind]:
                values, place = np.array(element.attrib[key].split(), float), getattr(part, key)
                if not (np.isfinite(values).all() and values.any() | (key != "quat")):
                    raise ValueError(f"the {key} of {name!r} is {values}")
                place[: len(values)] = values / (np.linalg.norm(values) if key == "quat" else 1)


def hand_velocities(world: World) -> dict[str, np.ndarray]:
    """Sensors that robosuite 1.5 dropped, and that older files have."""
    data, found = world.sim.data, {}
    for robot in (robot for robot in world.robots if len(robot.arms) == 1):
        prefix, hand = robot.robot_model.naming_prefix, robot.robot_model.eef_name[robot.arms[0]]
        found[f"{prefix}eef_vel_lin"] = data.get_body_xvelp(hand)
        found[f"{prefix}eef_vel_ang"] = data.get_body_xvelr(hand)
    return found


def takes_absolute_actions(world: World) -> bool:
    parts = (part for robot in world.robots for part in robot.part_controllers.values())
    return any(getattr(part, "input_type", None) == "absolute" for part in parts)


def _composite(config: Record | None, robot: str) -> Record:
    """robosuite 1.5's form of a controller. The default is robomimic's."""
    robosuite = load_robosuite()
    if config is None:
        config = robosuite.load_part_controller_config(default_controller="OSC_POSE")
        config["input_ref_frame"] = "world"
    if not isinstance(config, dict) or "type" not in config:
        raise InputError(f"A controller's config must be a dict with a 'type', and is {config!r}.")
    if "body_parts" in config:
        return config
    if str(config["type"]) not in robosuite.ALL_PART_CONTROLLERS:
        raise unknown("controller", str(config["type"]), robosuite.ALL_PART_CONTROLLERS)
    # robosuite's own conversion ignores control_delta, and moves actions into the base's frame.
    kind = "delta" if config.get("control_delta", True) else "absolute"
    flat = {"input_type": kind, "input_ref_frame": "world", **config}
    arms = robosuite.models.robots.robot_model.REGISTERED_ROBOTS[robot].arms
    factory = robosuite.controllers.composite.composite_controller_factory
    return factory.refactor_composite_controller_config(flat, robot, arms)
