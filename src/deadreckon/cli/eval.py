"""deadreckon eval DIR"""

import contextlib
import json
import sys
from pathlib import Path

from deadreckon.agents.catalogue import open_policy
from deadreckon.cli.parsing import Parser, count
from deadreckon.cli.wording import score_line, typed
from deadreckon.errors import InputError
from deadreckon.policy.trust import EVERYTHING
from deadreckon.run.config import plain_config


def main(arguments: list[str]) -> None:
    parser = Parser("eval")
    parser.add_argument("dir", type=Path, help="a run, or its policy/ folder")
    parser.add_argument("--episodes", type=count, help="default: as many as the final score had")
    parser.add_argument("--seed", type=int, help="picks the starts; default: the run's seed")
    parser.add_argument("--video", type=Path, metavar="FILE", help="film an episode: .mp4 or .gif")
    parser.add_argument("--device", default="cpu", help="cpu, cuda, cuda:N, mps or auto")
    parser.add_trust()
    parser.add_json()
    options = parser.read(arguments)

    import torch

    from deadreckon.run.media import Video
    from deadreckon.viz.writing import check_video_path, write_video

    if options.video:
        check_video_path(options.video)
    with contextlib.redirect_stdout(sys.stderr):  # Some environments print.
        saved = open_policy(options.dir, options.device, trust=options.trust, using=EVERYTHING)
        torch.set_num_threads(saved.config.threads)
        outcome = saved.recipe.assess(
            saved, episodes=options.episodes, seed=options.seed, video=bool(options.video)
        )
    result = {"score": outcome.score, "interval": outcome.interval, "measure": outcome.measure}
    result = plain_config({**result, **outcome.metrics})
    print(json.dumps(result) if options.json else score_line(result))
    if options.video:
        video = next((item for item in outcome.media.values() if isinstance(item, Video)), None)
        if video is None:
            raise InputError(f"There is no video for {options.video}: nothing could be rendered.")
        write_video(options.video, video.frames, video.fps)
        print(f"Video  {typed(options.video)}", file=sys.stderr if options.json else sys.stdout)
