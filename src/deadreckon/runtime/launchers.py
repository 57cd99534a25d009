"""This process's place in a job, from the variables that torchrun or SLURM's srun has set."""

import os
import re


def rank() -> int:
    return int(os.environ.get("SLURM_PROCID" if under_srun() else "RANK", 0))


def world_size() -> int:
    return int(os.environ.get("SLURM_STEP_NUM_TASKS" if under_srun() else "WORLD_SIZE", 1))


def local_rank() -> int:
    """This process's number on its own machine."""
    return int(os.environ.get("SLURM_LOCALID" if under_srun() else "LOCAL_RANK", 0))


def local_world_size() -> int:
    """How many of the job's processes share a machine."""
    name = "SLURM_STEP_TASKS_PER_NODE" if under_srun() else "LOCAL_WORLD_SIZE"
    return int(re.split(r"\D", os.environ.get(name, "1"))[0])  # SLURM writes "4(x2),3".


def under_srun() -> bool:
    """Whether srun started this as one of several tasks, with no torchrun in between.

    SLURM_NTASKS would not do: a batch script has it too, and is one process. `srun --pty` gives a
    shell to its first task alone. WORLD_SIZE=1 keeps the tasks apart.
    """
    if "SLURM_STEP_NUM_TASKS" not in os.environ or "RANK" in os.environ:
        return False
    alone = "SLURM_PTY_PORT" in os.environ or os.environ.get("WORLD_SIZE") == "1"
    return not alone and int(os.environ["SLURM_STEP_NUM_TASKS"]) > 1


def meeting_point() -> str:
    """Where the ranks find each other, as `init_process_group` takes it."""
    if not under_srun():
        return "env://"
    # Each job step gets a port of its own, below those that the system hands out.
    job, step = (int(os.environ.get(name, 0)) for name in ("SLURM_JOB_ID", "SLURM_STEP_ID"))
    port = os.environ.get("MASTER_PORT") or 20_000 + (job * 17 + step) % 12_000
    return f"tcp://{os.environ.get('MASTER_ADDR') or _first_host()}:{port}"


def _first_host() -> str:
    if os.environ.get("SLURM_STEP_NUM_NODES") == "1":
        return "127.0.0.1"
    # A list such as "gpu[07-09,12],cpu3" starts with gpu07.
    return re.sub(r"\[(\d+)[^\]]*\]", r"\1", os.environ["SLURM_STEP_NODELIST"]).split(",")[0]
