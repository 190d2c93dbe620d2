#!/bin/bash
# sbatch deploy/train.sbatch train.py [ARGS]
#
# Submit it from a folder that every node shares. Task 0 serves, and the others work.

#SBATCH --job-name=paramserver
#SBATCH --ntasks=3
#SBATCH --cpus-per-task=1
#SBATCH --time=12:00:00
# A job that is preempted, or loses a node, starts again. A script that calls join() resumes from its checkpoint.
#SBATCH --requeue
#SBATCH --open-mode=append

# The run outlives a dead worker, unless srun ends the other tasks with it.
srun --cpus-per-task="$SLURM_CPUS_PER_TASK" --kill-on-bad-exit=0 --wait=0 --label python -u "$@"
