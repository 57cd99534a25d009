"""The ids of the built-in environments. A module loads its simulator, so each is imported late."""

from types import ModuleType

MODULES = {
    "MetaWorld": "meta_world",
    "robosuite": "robosuite_tasks",
    "LIBERO": "libero_tasks",
    "BabyAI": "babyai",
}
"""For each namespace of ids, the module that registers them as it is imported."""


def register(gym: ModuleType) -> None:
    """The ids that `gym.make` knows once deadreckon is imported."""
    gym.register(
        "deadreckon/PickAndPlace",
        f"{__package__}.pick_and_place:PickAndPlace",
        max_episode_steps=60,
    )
    push_t = f"{__package__}.push_t:PushT"
    for name, pixels in ("PushT/state", False), ("PushT/pixels", True):
        gym.register(name, push_t, max_episode_steps=300, kwargs={"pixels": pixels})
