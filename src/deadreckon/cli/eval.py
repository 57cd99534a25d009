"""deadreckon eval DIR"""

import contextlib
import json
import sys
from pathlib import Path

from deadreckon import api
from deadreckon.cli.flags import policy_settings
from deadreckon.cli.parsing import Parser, count
from deadreckon.cli.wording import score_line, typed
from deadreckon.errors import InputError
from deadreckon.run.config import plain_config


def main(arguments: list[str]) -> None:
    parser = Parser("eval")
    parser.add_policy()
    parser.add_argument("--episodes", type=count, help="default: as many as the final score had")
    parser.add_argument("--seed", type=int, help="picks the starts; default: the run's seed")
    parser.add_argument(
        "--video", type=Path, metavar="FILE", help="record an episode: .mp4 or .gif"
    )
    parser.add_argument("--device", default="cpu", help="cpu, cuda, cuda:N, mps or auto")
    parser.add_argument("--sample", action="store_true", help="draw the actions")
    parser.add_json()
    options, flags = parser.parse_known_args(arguments)
    settings = policy_settings(options.dir, flags, options.trust)
    names = "episodes", "seed", "step", "sample", "video", "device", "trust"
    with contextlib.redirect_stdout(sys.stderr):  # Some environments print.
        outcome = api.evaluate(
            options.dir, settings=settings, **{n: vars(options)[n] for n in names}
        )
    result = {"score": outcome.score, "interval": outcome.interval, "measure": outcome.measure}
    result = plain_config({**result, **outcome.metrics})
    print(json.dumps(result) if options.json else score_line(result))
    if options.video:
        from deadreckon.run.media import Video

        if not any(isinstance(item, Video) for item in outcome.media.values()):
            raise InputError(f"There is no video for {options.video}: nothing could be rendered.")
        print(f"Video  {typed(options.video)}", file=sys.stderr if options.json else sys.stdout)
