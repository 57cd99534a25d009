"""deadreckon show DIR"""

import json
from pathlib import Path

from deadreckon import files
from deadreckon.cli.parsing import Parser
from deadreckon.run import folder as folders
from deadreckon.run.config import plain_config
from deadreckon.run.journal import read_rows
from deadreckon.train.results import agent_of, read_pruned, read_summary
from deadreckon.types import Record
from deadreckon.wording import number, printable, score_line, typed


def main(arguments: list[str]) -> None:
    parser = Parser("show")
    parser.add_argument("dir", type=Path, help="a run's folder, also one of your own loop")
    parser.add_json()
    options = parser.read(arguments)
    state = _state(options.dir)
    if options.json:
        print(json.dumps(plain_config(state)))
        return
    agent = agent_of(state["config"])
    print(typed(options.dir) + (f" ({printable(agent)})" if agent else ""))
    status = "Finished" if state["finished"] else "Unfinished" if agent else "Logged"
    status = "Stopped" if state["pruned"] else status
    print(f"{status} at step {state['step']:,}, after {state['seconds']:,.0f} s of training.")
    if state["pruned"]:
        print(f"Pruned by its sweep, for its validation scores up to step {state['pruned']:,}.")
    if state["summary"] and "score" in state["summary"]:
        print(score_line(state["summary"]))
    print(f"Checkpoints: {', '.join(map(str, state['checkpoints'])) or 'none'}.")
    if best := state["best"]:
        step, score = (printable(number(best[key])) for key in ("step", "validation_score"))
        print(f"Best policy: step {step}, with a validation score of {score}.")
    for reason in state["inexact"]:
        print(f"A resume was inexact: {printable(reason)}.")
    if state["latest"]:
        print("\nLatest metrics")
    for name, value in state["latest"].items():
        print(f"  {printable(name):<28} {printable(number(value))}")
    if agent and not state["finished"] and not state["pruned"]:
        print(f"\nTo continue: deadreckon resume {typed(options.dir)}")


def _state(folder: Path) -> Record:
    launches = folders.read_provenance(folder)["launches"]
    pruned, checkpoints = read_pruned(folder), folders.checkpoint_steps(folder)
    summary = None if pruned else read_summary(folder)
    latest = _latest(folder / "metrics.jsonl")
    seconds = _latest(folder / "timing.jsonl").get("seconds")
    return {
        "folder": folder,
        "finished": summary is not None,
        "pruned": pruned,
        "step": max([latest.pop("step", 0), *checkpoints]),
        "seconds": seconds if isinstance(seconds, int | float) else 0,
        "checkpoints": checkpoints,
        "inexact": [reason for launch in launches for reason in launch.get("inexact", [])],
        "summary": summary,
        "best": _best(folder / "best" / "policy.json"),
        "latest": latest,
        "config": folders.read_config(folder),
    }


def _best(path: Path) -> Record | None:
    match path.is_file() and files.read_json(path):
        case {"step": int(step), "validation_score": float(score)}:
            return {"step": step, "validation_score": score}
    return None


def _latest(journal: Path) -> Record:
    rows = read_rows(journal) if journal.exists() else []
    return {name: value for row in rows for name, value in row.items()}
