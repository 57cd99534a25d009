#!/bin/bash
# A job that saves before its time limit, and goes back into the queue until it has finished:
#
#     sbatch examples/requeue.sbatch python examples/distributed.py --device cuda
#
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=4
#SBATCH --gpus-per-node=4
#SBATCH --time=04:00:00
# Five minutes before the limit, every task gets SIGUSR1. That must cover one step and one save.
#SBATCH --signal=USR1@300
#SBATCH --requeue
#SBATCH --open-mode=append

# Each task is one rank. With these options, srun waits for all of them to save.
srun --kill-on-bad-exit=0 --wait=0 "$@"
status=$?
if [ "$status" -eq 75 ]; then # It was stopped, and can resume.
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
