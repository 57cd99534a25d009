"""Writes a folder of short cartoon videos with a steps.csv, as a stand-in for your own.

    python examples/kitchen_videos.py kitchen

Two commands then go from those video files to a plan. The first downloads a model of 88 MB.

    deadreckon train procedure --data kitchen
    deadreckon plan runs/procedure/kitchen-T3/seed-0 --video kitchen/new.mp4 --start 0 --goal 0:08
"""

import argparse
import csv
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

import deadreckon as dr

TASKS = {
    "make tea": ["boil water", "add tea", "pour", "stir"],
    "make noodles": ["boil water", "add noodles", "stir", "drain"],
}
# Each step is a polygon, with this many sides and this colour.
LOOKS = {
    "boil water": (30, "royalblue"),
    "add tea": (3, "green"),
    "add noodles": (4, "gold"),
    "pour": (5, "saddlebrown"),
    "stir": (3, "red"),
    "drain": (6, "black"),
}
SECONDS, FPS = 3, 4  # Of each step.


def film(path: Path, steps: list[str], rng: np.random.Generator) -> None:
    wall, frames = tuple(rng.integers(170, 256, 3).tolist()), []
    for sides, colour in (LOOKS[step] for step in steps for _ in range(SECONDS * FPS)):
        frame = Image.new("RGB", (128, 96), wall)
        x, y, radius, turn = rng.integers([54, 40, 22, 0], [74, 56, 32, 360]).tolist()
        ImageDraw.Draw(frame).regular_polygon((x, y, radius), sides, turn, fill=colour)
        frames.append(np.asarray(frame))
    dr.viz.write_video(path, np.stack(frames), fps=FPS)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("folder", type=Path, help="a new folder")
    parser.add_argument("--videos", type=int, default=36)
    options, rng = parser.parse_args(), np.random.default_rng(0)
    options.folder.mkdir(parents=True)
    with (options.folder / "steps.csv").open("w", newline="", encoding="utf-8") as file:
        table = csv.writer(file)
        table.writerow(["video", "task", "action", "start", "end"])
        for number in range(options.videos):
            task, name = list(TASKS)[number % len(TASKS)], f"day-{number:02}.mp4"
            film(options.folder / name, TASKS[task], rng)
            for i, step in enumerate(TASKS[task]):
                times = i * SECONDS, (i + 1) * SECONDS - 1
                table.writerow([name, task, step, *(f"0:{time:02}" for time in times)])
    film(options.folder / "new.mp4", TASKS["make tea"], rng)  # Not in steps.csv.
