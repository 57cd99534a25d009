"""deadreckon eval DIR"""

import contextlib
import json
import sys
from pathlib import Path

from deadreckon import api
from deadreckon.cli.flags import policy_settings
from deadreckon.cli.parsing import Parser, count
from deadreckon.errors import InputError
from deadreckon.run.config import plain_config
from deadreckon.types import Record, Settings
from deadreckon.wording import number, printable, score_line, typed


def main(arguments: list[str]) -> None:
    parser = Parser("eval")
    parser.add_policy()
    parser.add_argument("--episodes", type=count, help="default: as many as the final score had")
    parser.add_argument("--seed", type=int, help="picks the starts; default: the run's seed")
    why = "record an episode: .mp4 or .gif"
    parser.add_argument("--video", type=Path, metavar="FILE", help=why)
    why = "draw predicted against recorded actions; default with --data: RUN-on-DATA.png"
    parser.add_argument("--plot", type=Path, metavar="FILE", help=why)
    parser.add_device()
    parser.add_argument("--sample", action="store_true", help="draw the actions")
    parser.add_json()
    options, flags = parser.parse_known_args(arguments)
    settings = policy_settings(options.dir, flags, options.trust)
    names = "episodes", "seed", "step", "sample", "video", "device", "trust"
    plot = options.plot or _usual_plot(options.dir, settings)
    with contextlib.redirect_stdout(sys.stderr):  # Some environments print.
        outcome = api.evaluate(
            options.dir, settings=settings, plot=plot, **{n: vars(options)[n] for n in names}
        )
    result = {"score": outcome.score, "interval": outcome.interval, "measure": outcome.measure}
    warnings = {"warnings": outcome.warnings} if outcome.warnings else {}
    result = plain_config({**result, **outcome.metrics, **warnings})
    notes = sys.stderr if options.json else sys.stdout
    print(json.dumps(result) if options.json else _errors(result) + score_line(result))
    for warning in outcome.warnings:
        print(printable(warning), file=sys.stderr)
    if plot and "actions" in outcome.media:
        print(f"Plot   {typed(plot)}", file=notes)
    elif options.plot:
        raise InputError(f"There is no plot for {plot}: the score is not an error on data.")
    if options.video:
        from deadreckon.run.media import Video

        if not any(isinstance(item, Video) for item in outcome.media.values()):
            raise InputError(f"There is no video for {options.video}: nothing could be rendered.")
        print(f"Video  {typed(options.video)}", file=notes)


def _usual_plot(run: Path, settings: Settings) -> Path | None:
    data = settings.get("data")
    if not (data and isinstance(data, list | tuple)) or "env" in settings:
        return None
    return Path(f"{run.absolute().name}-on-{Path(data[0]).absolute().stem}.png")


def _errors(result: Record) -> str:
    """Tables of the actions' squared error, for each joint and for each step of the chunk."""
    if "error_by_joint" not in result:
        return ""
    by_step, lines = result["error_by_step"], []
    steps = zip(*by_step.values(), strict=True)
    tables = {
        "Joint": {printable(j): [*each.values()] for j, each in result["error_by_joint"].items()},
        "Step of the chunk": {str(step): [*each] for step, each in enumerate(steps, 1)},
    }
    width = max(len(name) for title, rows in tables.items() for name in (title, *rows))
    for title, rows in tables.items():
        heading = [name.replace("_", " ").capitalize() for name in by_step]
        for name, cells in (title, heading), *rows.items():
            lines.append(name.ljust(width) + "".join(number(cell).rjust(15) for cell in cells))
        lines.append("")
    return "\n".join(lines) + "\n"
