#!/bin/bash
# Runs a job to its end, over as many time limits as that takes:
#
#   sbatch deploy/slurm/batchgen.sbatch job.yaml
#
#SBATCH --job-name=batchgen
#SBATCH --nodes=2
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --time=4:00:00
# Warn this script two minutes before the time limit.
#SBATCH --signal=B:USR1@120
#SBATCH --requeue
#SBATCH --open-mode=append
# Go on if a node fails, unless it is the first.
#SBATCH --no-kill

this_job=$SLURM_JOB_ID
if [[ $SLURM_ARRAY_TASK_ID ]]; then # the plain id may mean the whole array
    this_job=${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID
fi

stop_and_requeue() {
    kill -USR1 "$driver"
    wait "$driver"
    code=$?
    if ((code > 128)); then # it was stopped, and had not ended by itself
        scontrol requeue "$this_job"
    fi
    exit "$code"
}

# After a preemption Slurm requeues the job by itself, and after scancel nothing should.
stop() {
    kill -TERM "$driver"
    wait "$driver"
    exit
}

# A shell runs its traps only while it waits for a command in the background.
batchgen submit "$@" &
driver=$!
trap stop_and_requeue USR1
trap stop TERM
wait "$driver"
