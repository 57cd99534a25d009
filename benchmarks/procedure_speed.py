"""An update and a sampled batch of the procedure planner, at CrossTask's sizes, on one thread."""

import numpy as np
import torch
from harness import header, interleaved, row

import deadreckon as dr
from deadreckon.agents.procedure.agent import ProcedureAgent
from deadreckon.agents.procedure.config import ProcedureConfig
from deadreckon.agents.procedure.policy import ProcedurePlanner
from deadreckon.config.settings import override
from deadreckon.data.procedures import PlanWindows

BATCH, WIDTH, ACTIONS, TASKS = 256, 512, 105, 18

torch.set_num_threads(1)
rng, config = np.random.default_rng(0), ProcedureConfig()
start, goal = rng.standard_normal((2, BATCH, 3, WIDTH), dtype=np.float32)
plan, task = rng.integers(ACTIONS, size=(BATCH, 3)), rng.integers(TASKS, size=BATCH)
windows = PlanWindows(start, goal, plan, task, np.arange(BATCH))
spec = {"width": WIDTH, "actions": range(ACTIONS), "tasks": range(TASKS)}
planner = ProcedurePlanner(config, spec)
planner.fit(windows)
agent = ProcedureAgent(planner)
batches = dr.Batches(windows, BATCH)


def forecast(samples):
    agent.policy.config = override(config, {"sampling.samples": samples})
    return list(agent.policy.forecast(start, goal))


work = {
    "An update": lambda: agent.learn(next(batches)),
    "A sampled batch": lambda: forecast(1),
    f"{config.sampling.samples} sampled batches, for a vote": lambda: forecast(
        config.sampling.samples
    ),
}
header(f"Batch of {BATCH}", "CPU-s")
for name, seconds in interleaved(work).items():
    row(name, seconds)
print(f"\n{sum(p.numel() for p in agent.policy.parameters()):,} parameters")
