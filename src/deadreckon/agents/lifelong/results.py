"""Transfer and forgetting, from the matrix of each task's score after each stage."""

from collections.abc import Sequence
from statistics import fmean
from typing import TYPE_CHECKING

import numpy as np

from deadreckon.types import Record
from deadreckon.viz.canvas import new_figure

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def transfer(
    rows: Sequence[Sequence[Sequence[float]]],
    curves: Sequence[Sequence[float]],
    chosen: Sequence[int],
    sign: int = 1,
) -> dict[str, float | None]:
    """Forward transfer, negative backward transfer, and the area under the curve.

    Args:
        rows: [t][k] has each test episode's score on task k after learning task t, for k <= t.
            A later cell may have only the first few, and is then compared with just those.
        curves: Each task's validation scores: before it was learned, and at each check.
        chosen: Where on each curve the kept checkpoint is. From there on the curve is held at that
            checkpoint's test score, because the validation score that won it is biased.
        sign: -1 where lower scores are better, so that forgetting is always positive.
    """
    forward, backward, area = [], [], []
    for task, (curve, peak) in enumerate(zip(curves, chosen, strict=True)):
        learned, *later = (row[task] for row in rows[task:])
        forward.append(fmean([*curve[:peak], *[fmean(learned)] * (len(curve) - peak)]))
        area.append(fmean([forward[-1], *map(fmean, later)]))
        if later:
            drops = [fmean(learned[: len(cell)]) - fmean(cell) for cell in later]
            backward.append(sign * fmean(drops))
    # As in LIBERO's code, the last task counts as one that has lost nothing.
    return {"fwt": fmean(forward), "nbt": sum(backward) / len(curves), "auc": fmean(area)}


def heat_map(table: Record) -> "Figure":
    """The matrix that matrix.json holds, with each cell's score above its interval."""
    tasks, stages, scores = table["tasks"], table["after"], table["scores"]
    values = np.array(scores, dtype=float)
    size = 3.2 + 0.62 * min(len(tasks), 30), 2.2 + 0.46 * min(len(stages), 30)
    figure, axes = new_figure(table["measure"].capitalize(), "Task", "After learning", size)
    top = 1.0 if table["measure"] == "success rate" else float(np.nanmax(values)) or 1.0
    colours = "Oranges" if "error" in table["measure"] else "Blues"
    axes.imshow(values, cmap=colours, vmin=min(0, np.nanmin(values)), vmax=top, aspect="auto")
    slanted: Record = {"rotation": 35, "ha": "right", "rotation_mode": "anchor"}
    axes.set_xticks(range(len(tasks)), map(_label, tasks), parse_math=False, **slanted)
    axes.set_yticks(range(len(stages)), map(_label, stages), parse_math=False)
    for row, column in np.argwhere(~np.isnan(values)) if len(tasks) <= 30 else ():
        value, interval = values[row, column], table["intervals"][row][column]
        colour = "white" if value > 0.6 * top else "black"
        axes.text(column, row, f"{value:.2f}", ha="center", va="bottom", size=9, color=colour)
        if interval:
            between = f"{interval[0]:.2f}\N{EN DASH}{interval[1]:.2f}"
            axes.text(column, row + 0.08, between, ha="center", va="top", size=6, color=colour)
    return figure


def _label(name: str) -> str:
    short = " ".join(name.removeprefix("MetaWorld/").removeprefix("BabyAI/").split())
    # Cut in the middle, because instructions often differ only in their last words.
    return short if len(short) <= 32 else f"{short[:16]}\N{HORIZONTAL ELLIPSIS}{short[-16:]}"
