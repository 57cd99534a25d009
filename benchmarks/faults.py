"""Break a run in many ways, and compare its end with an unbroken run's.

The runs are every agent's, some on other kinds of problem, and examples/sharded.py, which saves in
the background, on one rank and on two. It needs fork, so Linux or macOS. Its status is 1 if any run
differs or loses a checkpoint.
"""

import abc
import argparse
import collections
import contextlib
import errno
import importlib
import itertools
import os
import random
import re
import resource
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
import traceback
from pathlib import Path

from harness import HERE, ONE_THREAD, QUIET, header, row

import deadreckon
from deadreckon.agents.catalogue import CATALOGUE
from deadreckon.cli import main
from deadreckon.run.folder import checkpoint_steps

_NUMPY_ROWS, _TORCH_ROWS = "batched_ppo:cart_poles", "peers.point_mass:PointMass"
COMMANDS = {  # What follows `deadreckon train`.
    **{agent: agent for agent in CATALOGUE},
    "ppo-batched": f"ppo --env {_NUMPY_ROWS}",
    "dqn-batched": f"dqn --env {_NUMPY_ROWS}",
    "ppo-tensors": f"ppo --env {_TORCH_ROWS}",
    "xqc-tensors": f"xqc --env {_TORCH_ROWS}",
    "ppo-memory": "ppo --memory",
    "ppo-players": "ppo --env OpenSpiel/kuhn_poker",
    "dqn-goals": "dqn --env problems_envs:Bits",
    "alphazero-puzzle": "alphazero --env problems_envs:EightPuzzle",
}
RANKS = {"background": 1, "sharded": 2}

STAGES = {  # Python's audit event, and the path at which it comes just before each stage.
    "opening the run": ("os.rename", r"\.(provenance|config)\.json\."),
    "starting a draft": ("os.mkdir", r"\.draft$"),
    "writing tensors": ("open", r"\.draft/.*safetensors$"),
    "linking a chunk": ("os.link", r"safetensors$"),
    "writing the manifest": ("open", r"\.draft/manifest"),
    "renaming the draft": ("os.rename", r"\.draft$"),
    "syncing the rename": ("open", r"checkpoints$"),
    "retiring an old checkpoint": ("os.rename", r"checkpoints/\d+$"),
    "deleting it": ("os.remove", r"[0-9a-f]{32}\.safetensors$"),
    "replacing the policy": ("os.rename", r"policy/\."),
    "rewriting the table": ("os.rename", r"\.metrics\.csv\."),
    "writing the summary": ("os.rename", r"\.summary\.json\."),
}


class Subject(abc.ABC):
    """An unbroken run, and the means to make others like it."""

    ranks = 1
    compared = "metrics.jsonl", "metrics.csv"

    def __init__(self, name, home, rng):
        self.name, self.home, self.rng = name, home, rng
        self._folders = (home / f"{name}-{number}" for number in itertools.count())
        self.whole = self.folder()
        began = time.monotonic()
        assert self.launch(self.whole) == 0, (home / "log").read_text()
        self.seconds = time.monotonic() - began

    @abc.abstractmethod
    def train(self, folder):
        """Train in this process, and return its exit status."""

    def folder(self):
        return next(self._folders)

    def launch(self, folder, prepare=lambda: None, kill_after=None):
        """Train in a process for each rank. Returns the exit status, or minus the signal.

        `prepare` runs on every rank, and `kill_after` picks one. Once a rank has failed, the rest
        are killed, as under torchrun.
        """
        (self.home / "log").write_text("")
        job = job_on_this_machine(self.ranks)
        running = [self._fork(folder, prepare, variables) for variables in job]
        if kill_after is not None:
            time.sleep(kill_after)
            os.kill(self.rng.choice(running), signal.SIGKILL)
        first_failure = 0
        while running:
            pid, status = os.wait()
            running.remove(pid)
            if status and not first_failure:
                first_failure = os.waitstatus_to_exitcode(status)
                for other in running:
                    os.kill(other, signal.SIGKILL)
        return first_failure

    def _fork(self, folder, prepare, variables):
        sys.stdout.flush()
        if pid := os.fork():
            return pid
        log = os.open(self.home / "log", os.O_WRONLY | os.O_APPEND)
        for descriptor in (1, 2):
            os.dup2(log, descriptor)
        os.environ.update(variables)
        try:
            prepare()
            os._exit(self.train(folder))
        except BaseException:
            traceback.print_exc()
            os._exit(99)

    def same(self, folder):
        pairs = ((folder / name, self.whole / name) for name in self.compared)
        return all(ours.read_bytes() == unbroken.read_bytes() for ours, unbroken in pairs)

    def ends_alike(self, folder, prepare=lambda: None):
        return self.launch(folder, prepare) == 0 and self.same(folder)

    def half_done(self):
        folder = self.folder()
        assert self.launch(folder, dying("starting a draft", 5)) == -signal.SIGKILL
        return folder

    def newest_file(self, folder):
        newest = folder / "checkpoints" / str(checkpoint_steps(folder)[-1])
        return self.rng.choice(sorted(newest.iterdir()))


class Agent(Subject):
    """`deadreckon train`, with `--smoke` or at the size that its defaults give."""

    compared = *Subject.compared, "policy/weights.safetensors", "summary.json"

    def __init__(self, name, home, rng, full_size):
        words = ["train", *COMMANDS[name].split(), "--keep", "2", "--no-video"]
        with contextlib.redirect_stdout(sys.stderr):  # Forks inherit what it imports and compiles.
            assert main([*words, "--smoke", "--dir", str(home / "warm-up")]) == 0
        self.words = words if full_size else [*words, "--smoke"]
        super().__init__(name, home, rng)

    def train(self, folder):
        return main([*self.words, "--dir", str(folder)])


class Script(Subject):
    """examples/sharded.py, whose model is sharded if it has several ranks."""

    compared = *Subject.compared, "model.safetensors"

    def __init__(self, name, home, rng):
        sys.path.insert(0, str(HERE.parent / "examples"))
        importlib.import_module("torch._dynamo")  # Or random kills would land in this import.
        self.ranks, self._main = RANKS[name], importlib.import_module("sharded").main
        super().__init__(name, home, rng)

    def train(self, folder):
        self._main(argparse.Namespace(dir=folder, device="cpu", steps=200))
        return 0


def job_on_this_machine(ranks):
    """The variables that torchrun would give each rank."""
    if ranks == 1:
        return [{}]
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    job = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "WORLD_SIZE": str(ranks)}
    job["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    return [job | {"RANK": str(rank), "LOCAL_RANK": str(rank)} for rank in range(ranks)]


def dying(stage, count):
    """What makes a process kill itself the `count`th time that it comes to `stage`."""
    (wanted, pattern), counter = STAGES[stage], itertools.count(1)

    def hook(event, arguments):
        if event == wanted and re.search(pattern, str(arguments[0])) and next(counter) == count:
            os.kill(os.getpid(), signal.SIGKILL)

    return lambda: sys.addaudithook(hook)


def kills(subject, wanted):
    """Yields each kill's kind, and whether its run kept every checkpoint and ended alike."""
    rng, kinds = subject.rng, itertools.cycle(x for s in STAGES for x in (s, "a random moment"))
    while wanted > 0:
        folder, made, kept, status = subject.folder(), [], True, -signal.SIGKILL
        while status == -signal.SIGKILL:
            kind, before = next(kinds), max(checkpoint_steps(folder), default=0)
            if kind in STAGES:
                count = 1 if "summary" in kind or "table" in kind else rng.randint(1, 2)
                status = subject.launch(folder, dying(kind, count))
            else:
                status = subject.launch(folder, kill_after=rng.uniform(0, subject.seconds / 2))
            made += [kind] * (status == -signal.SIGKILL)
            kept &= max(checkpoint_steps(folder), default=0) >= before
        fine = kept and status == 0 and subject.same(folder)
        fine = fine and not any(folder.glob("checkpoints/*.damaged"))
        assert fine or made, (subject.home / "log").read_text()
        wanted -= len(made)
        yield from ((kind, fine) for kind in made)


def flipped_byte(subject, options):
    path = subject.newest_file(folder := subject.half_done())
    content = bytearray(path.read_bytes())
    content[subject.rng.randrange(len(content))] ^= 0xFF
    path.write_bytes(content)  # In place, so also in every checkpoint that links to it.
    if path.stat().st_nlink == 1:
        return subject.ends_alike(folder)
    # No older copy of this chunk is left, so the run must finish without it and say so.
    return (
        subject.launch(folder) == 0 and "file was damaged" in (folder / "summary.json").read_text()
    )


def missing_file(subject, options):
    subject.newest_file(folder := subject.half_done()).unlink()
    return subject.ends_alike(folder)


def torn_journal_line(subject, options):
    folder = subject.half_done()
    for name in ("metrics.jsonl", "metrics.csv", "timing.jsonl"):
        with (folder / name).open("ab") as file:
            file.write(b'{"step":9' + b"\0" * subject.rng.randrange(9))
    return subject.ends_alike(folder)


def moved_and_copied(subject, options):
    folder = subject.half_done()
    copy = shutil.copytree(folder, subject.folder() / "a copy")
    return subject.ends_alike(folder.rename(subject.folder())) and subject.ends_alike(copy)


def no_hard_links(subject, options):
    def refuse(event, arguments):
        if event == "os.link":
            raise OSError(errno.EPERM, os.strerror(errno.EPERM))

    return subject.ends_alike(subject.half_done(), lambda: sys.addaudithook(refuse))


def full_disk(subject, options):
    """The run must stop with a plain error, and finish once there is room again."""
    folder = subject.half_done()
    if options.small_disk:
        folder = Path(shutil.move(folder, options.small_disk / "run"))
        room, filler = subject.rng.randrange(40_000), options.small_disk / "filler"
        filler.write_bytes(bytes(shutil.disk_usage(options.small_disk).free - room))
        status = subject.launch(folder)
        filler.unlink()
        folder = Path(shutil.move(folder, subject.folder()))
    else:
        limit = (subject.rng.randrange(2_000, 10_000),) * 2
        status = subject.launch(folder, lambda: resource.setrlimit(resource.RLIMIT_FSIZE, limit))
    said = (subject.home / "log").read_text()
    return status in (1, 2) and "Error: " in said and subject.ends_alike(folder)


def fresh_processes(subject, count, environment):
    folders = [subject.folder() for _ in range(count)]
    command = sys.executable, "-m", "deadreckon", *subject.words, "--dir"
    settings = {"env": os.environ | environment, "stdout": subprocess.DEVNULL}
    started = [
        subprocess.Popen([*command, f], stderr=subprocess.STDOUT, **settings) for f in folders
    ]
    statuses = [process.wait() for process in started]
    return not any(statuses) and all(map(subject.same, folders))


def read_only_install(subject):
    """Neither the package nor any cache can be written to, not even by root."""
    package = subject.home / "site" / "deadreckon"
    ignored = shutil.ignore_patterns("__pycache__")
    shutil.copytree(Path(deadreckon.__file__).parent, package, ignore=ignored)
    for folder in [package, *filter(Path.is_dir, list(package.rglob("*")))]:
        (folder / "__pycache__").touch()
    caches = "HOME", "XDG_CACHE_HOME", "DEADRECKON_CACHE", "NUMBA_CACHE_DIR"
    nowhere = dict.fromkeys(caches, f"{os.devnull}/nowhere")
    return fresh_processes(subject, 1, {"PYTHONPATH": str(package.parent), **nowhere})


def two_first_runs_compiling(subject):
    cache = {"NUMBA_CACHE_DIR": str(subject.home / "compiled")}
    return fresh_processes(subject, 2, cache) and fresh_processes(subject, 1, cache)


def trials(subject, options):
    for kind, fine in kills(subject, options.kills / len(options.agents)):
        yield f"SIGKILL at {kind}", fine
    if options.full_size or isinstance(subject, Script):
        return
    faults = flipped_byte, flipped_byte, missing_file, torn_journal_line, moved_and_copied
    for fault in (*faults, no_hard_links, full_disk):
        yield fault.__name__.replace("_", " "), fault(subject, options)
    if subject.name == "muzero":  # The first agent that compiles.
        for fault in (read_only_install, two_first_runs_compiling):
            yield fault.__name__.replace("_", " "), fault(subject)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=1_000, help="in all, at least")
    everything = [*COMMANDS, *RANKS]
    parser.add_argument("--agents", nargs="+", choices=everything, default=everything)
    parser.add_argument("--full-size", action="store_true", help="no --smoke, and only kills")
    parser.add_argument("--seed", type=int, default=0)
    why = "an empty file system of under 100 MB to fill; default: a limit on file size"
    parser.add_argument("--small-disk", type=Path, metavar="FOLDER", help=why)
    options = parser.parse_args()
    if (disk := options.small_disk) and (
        shutil.disk_usage(disk).total > 1e8 or any(disk.iterdir())
    ):
        parser.error(f"{disk} is not an empty file system of under 100 MB")
    os.environ.update(ONE_THREAD | QUIET)

    tally = collections.defaultdict(list)
    for agent in options.agents:
        with tempfile.TemporaryDirectory() as home:
            given = agent, Path(home), random.Random(f"{agent} {options.seed}")
            subject = Script(*given) if agent in RANKS else Agent(*given, options.full_size)
            for name, fine in trials(subject, options):
                tally[name].append(fine)
                if not fine:
                    print(f"{agent} failed at {name}:\n{Path(home, 'log').read_text()[-600:]}")
    header("Fault", "Times", "Ended as the unbroken run did")
    for name, results in sorted(tally.items()):
        row(name, len(results), sum(results))
    killed = [fine for name, results in tally.items() if "SIGKILL" in name for fine in results]
    row("All kills", len(killed), sum(killed))
    sys.exit(not all(map(all, tally.values())))
