"""Running a sweep's jobs on this machine, several at once."""

import contextlib
import os
import time
from collections.abc import Callable, Collection

from deadreckon.config.training import TrainConfig
from deadreckon.run.signals import StopRequest, handling_stops
from deadreckon.sweep.job import Ending, Job, Training

POLL_SECONDS = 0.05


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def room_for(configs: Collection[TrainConfig]) -> int:
    """How many such runs this machine takes at once."""
    if any(config.device != "cpu" for config in configs):
        return 1
    return max(1, usable_cores() // max(config.threads for config in configs))


def run_here(
    next_job: Callable[[], Job | None],
    at_once: int,
    on_end: Callable[[Ending], None],
    should_stop: Callable[[Job], bool] = lambda job: False,
) -> None:
    """Run jobs until none runs and `next_job` has no more, and call `on_end` as each one ends.

    After a stop signal none starts, and those running save. A second Ctrl-C kills them.
    """
    stop = StopRequest()
    running: list[Training] = []

    def collect(on_end: Callable[[Ending], None]) -> None:
        time.sleep(POLL_SECONDS)
        for training in running.copy():
            if ending := training.ending():
                running.remove(training)
                on_end(ending)

    def end_all(end: Callable[[Training], None]) -> None:
        # `on_end` waits until all have ended: Ctrl-C may have closed the pipe that we print to.
        endings: list[Ending] = []
        for training in running:
            end(training)
        while running:
            collect(endings.append)
        for ending in endings:
            on_end(ending)

    with handling_stops(stop), contextlib.ExitStack() as ending_with:
        ending_with.callback(end_all, Training.kill)  # Those left when waiting is cut short.
        ending_with.callback(end_all, Training.stop)
        while not stop.made:
            if len(running) < at_once and (job := next_job()):
                try:
                    running.append(Training(job))
                except OSError as error:
                    on_end(Ending(job, "failed", f"Cannot start: {error}."))
            elif running:
                collect(on_end)
                for training in running:
                    if should_stop(training.job):
                        training.stop()
            else:
                break
