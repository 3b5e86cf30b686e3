#!/bin/bash
# Trains a job across as many allocations as it takes. Its arguments are those of `troupe train`:
#
#   sbatch --nodes=4 --gpus-per-node=8 --time=4:00:00 stages/slurm.sbatch job.toml
#
#SBATCH --job-name=troupe
#SBATCH --ntasks-per-node=1
# Each stage needs a core, and a task would otherwise get only one.
#SBATCH --exclusive
#SBATCH --requeue
#SBATCH --open-mode=append
# The seconds before the time limit must cover a checkpoint.
#SBATCH --signal=USR1@300

for attempt in 1 2 3; do
    # `--wait` ends a process that is frozen, a minute after the others have given it up.
    srun --whole --wait=60 troupe train "$@"
    status=$?
    case $status in
        # SIGUSR1, SIGUSR2 or SIGXCPU, and so a checkpoint: go on in the next allocation.
        138 | 140 | 152) exec scontrol requeue "$SLURM_JOB_ID" ;;
        # Finished, unusable as it is, or stopped on purpose.
        0 | 2 | 129 | 130 | 143) break ;;
        *) echo "attempt $attempt ended with status $status" >&2 ;;
    esac
done
exit "$status"
