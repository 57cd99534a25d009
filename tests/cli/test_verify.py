import sys
from pathlib import Path

import pytest

import deadreckon as dr
from deadreckon.verify import verification

from support.processes import Process, ranks

EXAMPLES = Path(__file__).parents[2] / "examples"

SCRIPT = """
import itertools, random, time, numpy as np, torch, deadreckon as dr
from torch.utils.data import DataLoader
class Meter:
    def __init__(self): self.count, self.mean = 0, 0.0
    def state_dict(self): return {"count": self.count, "mean": self.mean}
    def load_state_dict(self, state): self.count, self.mean = state["count"], state["mean"]
with dr.Run("run", seed=0) as run:
    model, data, rng = torch.nn.Linear(2, 2), torch.randn(64, 2), np.random.default_rng(0)
    optimizer, meter, scale = dr.adamw(model, lr=0.1), Meter(), 1.0
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, 4)
    batches, ema = dr.Batches(data, 8), dr.EMA(model)
    run.restore(model=model, optimizer=optimizer, schedule=schedule, batches=batches, rng=rng,
        meter=meter, ema=ema)
    for step in run.steps(1000):
        loss = (model(next(batches)) * scale - rng.normal() - meter.mean).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()
        ema.update()
        meter.count += 1
        meter.mean += (loss.item() / 9 - meter.mean) / meter.count
        run.log(loss=loss, now=time.time())
"""

# The text to replace, what takes its place, and what the verdict must then say.
FAULTS = {
    "an unnamed optimizer": (
        ("restore(model=model, optimizer=optimizer,", "restore(model=model,"),
        ("Not exact", "at step 6, in part 'model' (model.weight)", "cause: optimizer changes"),
    ),
    "an unnamed generator": ((" rng=rng,", ""), ("Not exact", "at step 6", "cause: rng changes")),
    "an unnamed average that nothing reads": ((", ema=ema", ""), ("Not exact", "cause: ema")),
    "a plain variable": (
        ("meter.count += 1", "meter.count += 1; scale *= 0.9"),
        ("Not exact", "at step 6", "cause: scale changes"),
    ),
    "a state_dict that leaves something out": (
        ("meter.count += 1", "meter.count += 1; meter.rate *= 0.9; meter.mean *= meter.rate"),
        ("self.count, self.mean = 0, 0.0", "self.count, self.mean, self.rate = 0, 0.0, 1.0"),
        ("Not exact", "at step 6, in part 'meter' (meter.mean)", "cause: meter.rate changes"),
    ),
    "a load_state_dict that drops something": (
        ('state["count"], state["mean"]', '0, state["mean"]'),
        ("Not exact", "before step 6, in part 'meter' (meter.count)", "its load_state_dict"),
    ),
    "a plain DataLoader": (
        ("batches, ema = dr.Batches(data, 8)", "loader, ema = DataLoader(data, 4)"),
        (" batches=batches,", ""),
        ("for step in run.steps(1000)", "for x, step in zip(loader, run.steps(1000))"),
        ("next(batches)", "x"),
        ("Not exact", "at step 6", "wrap a DataLoader in dr.Cycle"),
    ),
    "a loader's iterator": (
        ("batches, ema = dr.Batches(data, 8)", "loader, ema = DataLoader(data, 4)"),
        ("    for step in", "    batches = iter(loader)\n    for step in"),
        (" batches=batches,", ""),
        ("Not exact", "at step 6", "dr.Cycle(loader)"),
    ),
    "a change that only a resume makes": (
        ("    for step in", "    model.weight.data *= 0.5 if run.step else 1\n    for step in"),
        ("Not exact", "before step 6", "between restore() and the loop changed 'model'"),
    ),
    "a running total that is only logged": (
        ("loss=loss,", "loss=loss, seen=next(counter),"),
        ("class Meter", "counter = itertools.count()\nclass Meter"),
        ("Not exact", "at step 6, in the logged seen", "an iterator"),
    ),
    "a new folder at each launch": (("seed=0)", "seed=0, fresh=True)"), ("starts over", "fresh")),
    "a time in the config": (
        ('"run",', '"run", config={"began": time.time()},'),
        ("Not exact", "ends too soon", "other settings: began"),
    ),
    "no seed": (
        (", seed=0", ""),
        ("class Meter", "torch.seed()  # As a new process has.\nclass Meter"),
        ("Not repeatable", "before step 1", "Pass seed="),
    ),
    "an unseeded generator": (
        ("default_rng(0)", "default_rng()"),
        ("Not repeatable", "generator rng has no seed"),
    ),
    "the clock": (
        ("meter.count += 1", "meter.count += 1 + (step == 9) * time.time()"),
        ("Not repeatable", "at step 9, in part 'meter' (meter.count)", "the clock"),
    ),
}


@pytest.fixture
def forked(monkeypatch):
    """Launches come from the fork server, which saves each of them the import of torch."""

    def call(command, env, stdout, **_):
        with pytest.MonkeyPatch.context() as patch:
            for name, value in env.items():
                patch.setenv(name, value)
            started = ranks(2, *command[1:]) if command[0] == "two" else [Process(*command[1:])]
        ended = [process.wait() for process in started]
        stdout.write(ended[0].err.encode())
        return ended[0].status

    monkeypatch.setattr(verification.subprocess, "call", call)


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


@pytest.mark.slow
def test_a_sound_script_passes_and_its_real_run_is_not_touched(cli):
    Path("train.py").write_text(SCRIPT.replace("1000", "20"))
    Process("train.py").succeed()
    before = contents(".")
    ended = cli("verify", "--steps", 12, "--", sys.executable, "train.py")
    assert (ended.status, contents(".")) == (0, before)
    assert ended.out.startswith("Exact: stopped after step 5")
    assert "vary as timings do: the logged now" in ended.out


@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_is_found_with_its_step_part_and_cause(fault, cli, forked):
    script, (*edits, expected) = SCRIPT, FAULTS[fault]
    for old, new in edits:
        assert old in script
        script = script.replace(old, new)
    Path("train.py").write_text(script)
    ended = cli("verify", "--steps", 12, "--", "python", "train.py")
    assert ended.status == 1, ended
    assert [phrase for phrase in expected if phrase not in ended.out] == [], ended.out
    assert not list(Path().glob("run*"))


@pytest.mark.slow
@pytest.mark.parametrize(
    "command",
    [
        *(["python", EXAMPLES / f"{n}.py"] for n in ("supervised", "epochs", "own_agent")),
        ["two", EXAMPLES / "distributed.py"],
        pytest.param(["two", EXAMPLES / "sharded.py"], marks=pytest.mark.recent_torch),
        ["python", EXAMPLES / "hydra_config.py", "--config-path", EXAMPLES],
        ["python", "-m", "deadreckon", "train", "new_agent:SOFT_Q"],
        ["python", EXAMPLES / "own_problem.py"],
    ],
    ids=[
        "supervised",
        "epochs",
        "own_agent",
        "distributed",
        "sharded",
        "hydra",
        "new_agent",
        "own_problem",
    ],
)
def test_every_example_passes(command, cli, forked):
    Path("new_agent.py").write_text((EXAMPLES / "new_agent.py").read_text())
    ended = cli("verify", "--steps", 40, "--", *command)
    assert (ended.status, ended.out[:5]) == (0, "Exact"), ended
    assert not Path("runs").exists()


@pytest.mark.slow
def test_an_agent_is_checked_even_if_its_real_run_has_finished(cli, forked):
    train = "train", "dqn", "--smoke", "--no-video", "--dir", "run"
    assert cli(*train).status == 0
    before = contents("run")
    ended = cli("verify", "--steps", 1000, "--", "python", "-m", "deadreckon", *train)
    assert (ended.status, contents("run")) == (0, before), ended


OWN_LOOP = """
import torch, deadreckon as dr
with dr.Run("run", seed=0) as run:
    total, idle = torch.zeros(1), torch.zeros(1)
    for epoch in range(run.restore(total=total, idle=idle), 6):
        total += torch.rand(1)
        run.save(epoch + 1)
"""


def test_a_short_loop_that_saves_by_itself_is_followed_and_idle_parts_are_named(cli, forked):
    Path("train.py").write_text(OWN_LOOP)
    ended = cli("verify", "--", "python", "train.py")
    assert ended.status == 0
    assert "up to step 6.\nUntested, since they never changed: idle." in ended.out


def test_a_script_that_writes_into_its_real_folder_by_name_is_stopped(cli, forked):
    dr.Run("run").close()
    before = contents("run")
    Path("train.py").write_text(OWN_LOOP + "        open('run/config.json', 'w')\n")
    ended = cli("verify", "--", "python", "train.py")
    assert (ended.status, contents("run")) == (2, before)
    assert "Build such paths from run.folder" in ended.err


@pytest.mark.parametrize(
    "harm",
    [
        "import shutil; shutil.rmtree('runs', ignore_errors=True)",
        "open('runs/real/config.json', 'w')",
        "import os; os.rename('runs', 'old')",
        "from torch import save; save(1, 'runs/real/best.pt')",
    ],
)
def test_a_real_run_is_guarded_from_the_first_line_of_the_script(harm, cli):
    dr.Run("runs/real").close()
    before = contents(".")
    ended = cli("verify", "--", sys.executable, "-c", harm)
    assert (ended.status, contents(".")) == (2, before)
    assert "Build such paths from run.folder" in ended.err


def test_the_guard_leaves_a_sitecustomize_of_the_users_own_working(cli, monkeypatch):
    Path("sitecustomize.py").write_text("print('their own')")
    monkeypatch.setenv("PYTHONPATH", str(Path.cwd()))
    assert "their own" in cli("verify", "--", sys.executable, "-c", "1 / 0").err


SKIPPING = """
import torch, deadreckon as dr
with dr.Run("run", seed=0) as run:
    rate = torch.ones(1, requires_grad=True)
    for epoch in range(run.restore(rate=rate, plain=torch.optim.SGD([rate])) // 4, 3):
        list(run.steps(4 * epoch + 4))
        rate.data *= 0.5
"""


def test_a_fault_that_shows_only_at_the_end_of_a_loop_is_found(cli, forked):
    Path("train.py").write_text(SKIPPING)
    ended = cli("verify", "--steps", 12, "--", "python", "train.py")
    assert ended.out.startswith("Not exact: resumed after step 4"), ended
    assert "skipped the code after a loop" in ended.out


def test_an_optimizer_without_state_is_not_called_untested(cli, forked):
    Path("train.py").write_text(SKIPPING.replace("// 4", "* 0"))
    ended = cli("verify", "--steps", 12, "--", "python", "train.py")
    assert (ended.status, "Untested" in ended.out) == (0, False), ended


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([], "Give the command"),
        (["--steps", 1, "--", "true"], "at least 2"),
        (["--", "./absent"], "Cannot run ./absent"),
        (["--", sys.executable, "-c", "pass"], "after 0 steps of a deadreckon Run"),
        (["--", sys.executable, "-c", "1 / 0"], "ZeroDivisionError"),
    ],
)
def test_a_command_that_cannot_be_checked_is_bad_input(words, message, cli):
    ended = cli("verify", *words)
    assert ended.status == 2
    assert message in ended.err
