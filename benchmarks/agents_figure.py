"""Makes docs/images/agents.webp: four real runs, and the video that each of them leaves.

With no screen, set MUJOCO_GL to osmesa or egl. Repeating it continues the runs.
"""

import argparse
from pathlib import Path

import av
from harness import HERE, train
from matplotlib import font_manager
from PIL import Image, ImageDraw, ImageFont, ImageOps

SIDE, GAP, CAPTION = 240, 8, 44  # Pixels.
FRAMES, RATE = 120, 15


def runs(pusht):
    yield "muzero", "LunarLander-v3", ("--steps", 400_000)
    yield (
        "ppo",
        "HalfCheetah-v5",
        ("--steps", 1_000_000, "--env-kwargs", '{"camera_name": "track"}'),
    )
    yield "diffusion-policy", "PushT/state", ("--data", pusht)
    yield "diffusion-policy", "robosuite/Lift", ()


def clip(folder):
    """The start of a run's video at `RATE`. One that is shorter holds its last frame."""
    (path,) = folder.glob("media/**/*.mp4")
    with av.open(path) as video:
        skip = max(1, round(video.streams.video[0].average_rate / RATE))
        frames = [frame.to_image() for frame in video.decode(video=0)][::skip]
    return [ImageOps.fit(frames[min(n, len(frames) - 1)], (SIDE, SIDE)) for n in range(FRAMES)]


def side_by_side(tiles, captions, font):
    sheet = Image.new("RGB", (len(tiles) * (SIDE + GAP) - GAP, SIDE + CAPTION), "white")
    for number, (tile, caption) in enumerate(zip(tiles, captions, strict=True)):
        left = number * (SIDE + GAP)
        sheet.paste(tile, (left, 0))
        middle = left + SIDE / 2, SIDE + CAPTION / 2
        ImageDraw.Draw(sheet).text(middle, caption, "black", font, "mm", align="center")
    return sheet


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pusht", required=True, help="pusht_cchi_v7_replay.zarr")
    parser.add_argument("--dir", type=Path, default=Path("runs/figure"))
    options = parser.parse_args()
    clips = {}
    for agent, env, flags in runs(options.pusht):
        folder = options.dir / agent / env
        summary, _ = train(agent, "--env", env, *flags, "--eval-every", 0, folder=folder)
        print(agent, env, summary["score"])
        clips[f"{agent}\n{env}"] = clip(folder)
    font = ImageFont.truetype(font_manager.findfont("DejaVu Sans"), 14)
    first, *rest = (side_by_side(tiles, clips, font) for tiles in zip(*clips.values(), strict=True))
    path = HERE.parent / "docs" / "images" / "agents.webp"
    first.save(path, save_all=True, append_images=rest, duration=1000 // RATE, quality=70)
