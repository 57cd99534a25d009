"""LIBERO's tasks, their demonstration files and its task orders, without its simulator.

The names and orders are those of Liu et al., 2023 (Lifelong-Robot-Learning/LIBERO, MIT licence).
"""

from typing import NamedTuple

from deadreckon.errors import InputError, unknown

SUITES = {
    "spatial": "libero_spatial",
    "object": "libero_object",
    "goal": "libero_goal",
    "long": "libero_10",
    "90": "libero_90",
}
"""Each suite's folder, by its name here."""

_ORDERS = (
    *("0123456789", "4687312095", "6350429187", "7430812596", "4563802719", "1230695748"),
    *("3781629405", "4297685130", "1854096723", "8364951207", "6905712834", "6831025974"),
    *("8069417325", "3864250719", "7156328940", "2095368714", "3596248710", "7659034281"),
    *("2509316487", "3512786049", "3419768205"),
)
TASK_ORDERS = tuple(tuple(map(int, order)) for order in _ORDERS)
"""The published orders of a ten-task suite, as the tasks' numbers."""


class LiberoTask(NamedTuple):
    suite: str
    number: int
    scene: str  # Empty in the suites whose names have none.
    instruction: str

    @property
    def env(self) -> str:
        return f"LIBERO/{self.suite}_{self.number}"

    @property
    def name(self) -> str:
        """LIBERO's own, and the stem of each of the task's files."""
        return "_".join(f"{self.scene} {self.instruction}".split())

    @property
    def demonstrations(self) -> str:
        """The file, within the folder that LIBERO downloads its data sets into."""
        return f"{SUITES[self.suite]}/{self.name}_demo.hdf5"


def tasks(suite: str, order: int = 0) -> list[LiberoTask]:
    """A suite's tasks in one of the published orders. Order 0 is that of their numbers."""
    if suite not in SUITES:
        raise unknown("LIBERO suite", suite, SUITES)
    listed = [LiberoTask(suite, number, *task) for number, task in enumerate(_TASKS[suite])]
    last = 0 if suite == "90" else len(TASK_ORDERS) - 1
    if order not in range(last + 1):
        known = f"the task orders 0 to {last}" if last else "only the task order 0"
        raise InputError(f"LIBERO's suite {suite!r} has {known}, and not {order!r}.")
    return [listed[number] for number in TASK_ORDERS[order]] if order else listed


def _scene(scene: str, *patterns: str) -> list[tuple[str, str]]:
    """(scene, instruction) pairs. A pattern with {one|other} stands for one with each."""
    found = []
    for pattern in patterns:
        start, _, rest = pattern.partition("{")
        choices, _, end = rest.partition("}")
        found += [(scene, start + choice + end) for choice in choices.split("|")]
    return found


_SPATIAL = _scene(
    "",
    "pick up the black bowl {between the plate and the ramekin|next to the ramekin"
    "|from table center|on the cookie box|in the top drawer of the wooden cabinet|on the ramekin"
    "|next to the cookie box|on the stove|next to the plate|on the wooden cabinet}"
    " and place it on the plate",
)
_OBJECT = _scene(
    "",
    "pick up the {alphabet soup|cream cheese|salad dressing|bbq sauce|ketchup|tomato sauce|butter"
    "|milk|chocolate pudding|orange juice} and place it in the basket",
)
_GOAL = _scene(
    "",
    "open the middle drawer of the cabinet",
    "put the {bowl on the stove|wine bottle on top of the cabinet}",
    "open the top drawer and put the bowl inside",
    "put the bowl on top of the cabinet",
    "push the plate to the front of the stove",
    "put the cream cheese in the bowl",
    "turn on the stove",
    "put the {bowl on the plate|wine bottle on the rack}",
)
_LONG = [
    *_scene(
        "LIVING_ROOM_SCENE2",
        "put both the {alphabet soup and the tomato sauce|cream cheese box and the butter}"
        " in the basket",
    ),
    ("KITCHEN_SCENE3", "turn on the stove and put the moka pot on it"),
    ("KITCHEN_SCENE4", "put the black bowl in the bottom drawer of the cabinet and close it"),
    (
        "LIVING_ROOM_SCENE5",
        "put the white mug on the left plate and put the yellow and white mug on the right plate",
    ),
    ("STUDY_SCENE1", "pick up the book and place it in the back compartment of the caddy"),
    (
        "LIVING_ROOM_SCENE6",
        "put the white mug on the plate and put the chocolate pudding to the right of the plate",
    ),
    ("LIVING_ROOM_SCENE1", "put both the alphabet soup and the cream cheese box in the basket"),
    ("KITCHEN_SCENE8", "put both moka pots on the stove"),
    ("KITCHEN_SCENE6", "put the yellow and white mug in the microwave and close it"),
]
_NINETY = {
    "KITCHEN_SCENE10": [
        "close the top drawer of the cabinet{| and put the black bowl on top of it}",
        "put the black bowl in the top drawer of the cabinet",
        "put the {butter at the back|butter at the front|chocolate pudding}"
        " in the top drawer of the cabinet and close it",
    ],
    "KITCHEN_SCENE1": [
        "open the {bottom|top} drawer of the cabinet",
        "open the top drawer of the cabinet and put the bowl in it",
        "put the black bowl on {the plate|top of the cabinet}",
    ],
    "KITCHEN_SCENE2": [
        "open the top drawer of the cabinet",
        "put the black bowl at the {back|front} on the plate",
        "put the middle black bowl on {the plate|top of the cabinet}",
        "stack the black bowl at the front on the black bowl in the middle",
        "stack the middle black bowl on the back black bowl",
    ],
    "KITCHEN_SCENE3": [
        "put the {frying pan|moka pot} on the stove",
        "turn on the stove{| and put the frying pan on it}",
    ],
    "KITCHEN_SCENE4": [
        "close the bottom drawer of the cabinet{| and open the top drawer}",
        "put the black bowl {in the bottom drawer|on top} of the cabinet",
        "put the wine bottle {in the bottom drawer of the cabinet|on the wine rack}",
    ],
    "KITCHEN_SCENE5": [
        "close the top drawer of the cabinet",
        "put the black bowl {in the top drawer of the cabinet|on the plate|on top of the cabinet}",
        "put the ketchup in the top drawer of the cabinet",
    ],
    "KITCHEN_SCENE6": [
        "close the microwave",
        "put the yellow and white mug to the front of the white mug",
    ],
    "KITCHEN_SCENE7": ["open the microwave", "put the white bowl {on|to the right of} the plate"],
    "KITCHEN_SCENE8": ["put the right moka pot on the stove", "turn off the stove"],
    "KITCHEN_SCENE9": [
        "put the frying pan {on the cabinet shelf|on top of the cabinet|under the cabinet shelf}",
        "put the white bowl on top of the cabinet",
        "turn on the stove{| and put the frying pan on it}",
    ],
    "LIVING_ROOM_SCENE1": [
        "pick up the {alphabet soup|cream cheese box|ketchup|tomato sauce} and put it in the basket"
    ],
    "LIVING_ROOM_SCENE2": [
        "pick up the {alphabet soup|butter|milk|orange juice|tomato sauce} and put it in the basket"
    ],
    "LIVING_ROOM_SCENE3": [
        "pick up the {alphabet soup|butter|cream cheese|ketchup|tomato sauce}"
        " and put it in the tray"
    ],
    "LIVING_ROOM_SCENE4": [
        "pick up the {black bowl on the left|chocolate pudding|salad dressing}"
        " and put it in the tray",
        "stack the {left bowl on the right|right bowl on the left} bowl and place them in the tray",
    ],
    "LIVING_ROOM_SCENE5": [
        "put the red mug on the {left|right} plate",
        "put the {white mug on the left|yellow and white mug on the right} plate",
    ],
    "LIVING_ROOM_SCENE6": [
        "put the chocolate pudding to the {left|right} of the plate",
        "put the {red|white} mug on the plate",
    ],
    "STUDY_SCENE1": [
        "pick up the book and place it in the {front|left|right} compartment of the caddy",
        "pick up the yellow and white mug and place it to the right of the caddy",
    ],
    "STUDY_SCENE2": [
        "pick up the book and place it in the {back|front|left|right} compartment of the caddy"
    ],
    "STUDY_SCENE3": [
        "pick up the book and place it in the {front|left|right} compartment of the caddy",
        "pick up the {red|white} mug and place it to the right of the caddy",
    ],
    "STUDY_SCENE4": [
        "pick up the book in the middle and place it on the cabinet shelf",
        "pick up the book on the left and place it on top of the shelf",
        "pick up the book on the right and place it {on|under} the cabinet shelf",
    ],
}
_TASKS = {
    "spatial": _SPATIAL,
    "object": _OBJECT,
    "goal": _GOAL,
    "long": _LONG,
    "90": [task for scene, patterns in _NINETY.items() for task in _scene(scene, *patterns)],
}
