"""The ids that `gym.make` knows once deadreckon is imported. Their modules load on first use."""

from types import ModuleType


def register(gym: ModuleType) -> None:
    home = "deadreckon.envs"
    gym.register(
        "deadreckon/PickAndPlace", f"{home}.pick_and_place:PickAndPlace", max_episode_steps=60
    )
    for name, pixels in ("PushT/state", False), ("PushT/pixels", True):
        gym.register(name, f"{home}.push_t:PushT", max_episode_steps=300, kwargs={"pixels": pixels})
