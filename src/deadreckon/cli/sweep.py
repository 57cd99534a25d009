"""deadreckon sweep AGENT --seeds 0 1 2 --grid lr=1e-3,3e-4 --dir DIR [flags]"""

import argparse
import functools
from pathlib import Path

from deadreckon.agents.catalogue import CATALOGUE, find_recipe
from deadreckon.cli.flags import typed_settings
from deadreckon.cli.parsing import Parser, count
from deadreckon.cli.trials import Search, print_counts
from deadreckon.errors import RESUMABLE, InputError
from deadreckon.sweep import cluster, grid, local
from deadreckon.sweep.job import Ending, Job
from deadreckon.sweep.space import Space, read_space
from deadreckon.train.launch import LaunchPlan, plan_launch
from deadreckon.train.results import read_summary
from deadreckon.types import Settings
from deadreckon.wording import counted, number, printable, typed


def main(arguments: list[str]) -> int:
    parser = _parser()
    if not arguments or (arguments[0].startswith("-") and arguments[0] not in ("-h", "--help")):
        parser.error(f"name an agent first: {', '.join(CATALOGUE)}")
    options, flags = parser.parse_known_args(arguments)
    if not options.cluster and (options.resources or options.detach):
        parser.error("--resources and --detach need --cluster")
    if options.trials and options.cluster:
        parser.error("--trials runs on one machine, without --cluster. Submit it as one job")
    if not options.trials and not options.prune:
        parser.error("--no-prune needs --trials")
    options.seeds = options.seeds or ([0] if options.trials else range(5))
    resources = cluster.read_resources(options.resources)
    recipe = find_recipe(options.agent)
    space = read_space(options.grid, recipe.defaults)
    _check(options, flags, space)
    settings = typed_settings(options.agent, recipe.defaults, flags, options.config)

    def plan(values: Settings, name: str | Path, seed: int) -> LaunchPlan:
        folder = options.dir.absolute() / name / f"seed-{seed}"
        given = {**settings, **values, "seed": seed}
        return plan_launch(
            options.agent, recipe, given, folder, smoke=options.smoke, trust=options.trust
        )

    if options.trials:
        return Search(recipe, space, settings, plan, options, flags).run()
    cells = grid.cells(space, len(options.seeds))
    # Each setting's first seed comes before any setting's second.
    plans = [plan(cell, grid.cell_folder(cell), seed) for seed in options.seeds for cell in cells]
    for note in sorted({each.note for each in plans} - {""})[:3]:
        print(f"Of the runs already there: {note}")
    jobs = [Job(options.agent, each.config, each.folder) for each in plans]
    todo = [job for job in jobs if not job.is_finished(recipe)]
    runs = counted(len(jobs), "run")
    print(f"{runs} in {typed(options.dir)}: {len(jobs) - len(todo)} finished, {len(todo)} to do.")
    if options.dry_run:
        for job in todo:
            print(f"  {typed(job.folder)}")
        return 0

    tally = _Tally(len(jobs), len(jobs) - len(todo))
    if todo and options.cluster:
        resources = {"cpus_per_task": todo[0].config.threads, **resources}
        handles = cluster.submit(todo, options.cluster, options.dir, resources, options.jobs)
        print(f"Submitted as {', '.join(handle.job_id for handle in handles)}.", flush=True)
        if options.detach:
            return 0
        cluster.follow(todo, handles, tally.tell)
    elif todo:
        at_once = min(len(todo), options.jobs or local.room_for([job.config for job in todo]))
        print(f"Training {at_once} at a time, with logs such as {typed(todo[0].log)}.", flush=True)
        waiting = iter(todo)
        local.run_here(lambda: next(waiting, None), at_once, tally.tell)
    return tally.summarise(options.dir)


def _parser() -> Parser:
    parser = Parser("sweep")
    parser.epilog = "Any flag of 'deadreckon train AGENT' may follow, and applies to every run."
    add = parser.add_argument
    words = functools.partial(add, nargs="+", action="extend", default=[])
    add("agent", help="as for train")
    add("--dir", type=Path, required=True, help="runs go into DIR/NAME=VALUE/seed-N")
    add("--seeds", type=int, nargs="+", metavar="N", help="default: 0 to 4, or 0 with --trials")
    words("--grid", metavar="NAME=A,B", help="values to try; with --trials also LOW..HIGH[:log]")
    add("--trials", type=count, metavar="N", help="let Optuna choose N settings, not all of them")
    add("--no-prune", dest="prune", action="store_false", help="train every trial to its end")
    add("--jobs", type=count, help="runs at once; default: what the cores allow, or 1 on a GPU")
    add("--config", type=Path, metavar="FILE", help="settings for every run")
    add("--smoke", action="store_true", help="shrink every run to seconds")
    parser.add_trust()
    add("--dry-run", action="store_true", help="check the settings and list the runs to do")
    add("--cluster", choices=["slurm", "local"], help="submit through submitit; local rehearses")
    words("--resources", metavar="NAME=VALUE", help=", ".join(cluster.RESOURCES))
    add("--detach", action="store_true", help="return once the cluster has the jobs")
    return parser


def _check(options: argparse.Namespace, flags: list[str], space: Space) -> None:
    if len(set(options.seeds)) < len(options.seeds):
        raise InputError(f"A seed is listed twice: {' '.join(map(str, options.seeds))}.")
    if options.dir.is_file() or (options.dir / "provenance.json").exists():
        raise InputError(f"{options.dir} is a file or a run. A sweep needs a folder of its own.")
    for flag in (word.partition("=")[0] for word in flags if word.startswith("--")):
        name = flag[2:].replace("no-", "", 1).replace("-", "_")
        if name in space:
            raise InputError(f"{name} is in the grid, and {flag} sets it too. Drop one of them.")
        if flag == "--seed":
            raise InputError("A sweep takes its seeds as --seeds 0 1 2.")
        if flag == "--fresh":
            raise InputError("A sweep continues what its folder holds. Choose another --dir.")


class _Tally:
    def __init__(self, total: int, finished: int) -> None:
        self._total, self._finished, self._failed = total, finished, 0

    def tell(self, ending: Ending) -> None:
        self._finished += ending.state == "finished"
        self._failed += ending.state == "failed"
        line = f"{self._finished + self._failed:>{len(str(self._total))}}/{self._total}"
        line += f"  {ending.state:<8}  {typed(ending.job.folder)}"
        if ending.state == "finished" and (summary := read_summary(ending.job.folder)):
            if (validation := summary.get("validation_score")) is not None:
                line += f"  validation {printable(number(validation))}"
            line += f"  test score {printable(number(summary.get('score')))}"
        elif ending.state == "failed":
            line += f"\n     {printable(ending.reason)}\n     Log: {typed(ending.job.log)}"
        print(line, flush=True)

    def summarise(self, folder: Path) -> int:
        left = self._total - self._finished - self._failed
        print_counts({"finished": self._finished, "failed": self._failed, "left to do": left})
        if self._failed or left:
            print("Repeat the command to continue.")
        if self._finished:
            print(f"Next   deadreckon report {typed(folder)}")
        return 1 if self._failed else RESUMABLE if left else 0
