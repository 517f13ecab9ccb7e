#!/usr/bin/env bash
# Trains under Slurm, one task a rank. Before the time limit it saves and goes back into the queue.
#
#   sbatch --nodes=8 --ntasks-per-node=8 --gpus-per-node=8 --time=24:00:00 launch/slurm.sh CONFIG [key=value ...]
#
# Submit it from megadeep's environment. With RESTARTS=N, it also requeues after up to N failures.
#SBATCH --job-name=megadeep
#SBATCH --signal=B:USR1@600
#SBATCH --requeue
#SBATCH --open-mode=append
set -uo pipefail

if [[ -z ${SLURM_JOB_ID:-} || $# -eq 0 || ! ${RESTARTS:-0} =~ ^(0|[1-9][0-9]*)$ ]]; then
    echo "usage: [RESTARTS=N] sbatch [its options] launch/slurm.sh CONFIG [key=value ...]" >&2
    exit 2
fi

out_of_time=false cancelled=false step=
trap 'out_of_time=true; [[ -z $step ]] || kill -USR1 "$step"' USR1
trap 'cancelled=true' TERM  # Slurm signals the ranks itself, and they need this script to wait.

# --wait ends the other ranks if one exits before they have met.
srun --wait=300 ${SLURM_CPUS_PER_TASK:+--cpus-per-task="$SLURM_CPUS_PER_TASK"} megadeep train "$@" &
step=$!
while kill -0 "$step" 2>/dev/null; do wait "$step"; done
wait "$step"
status=$?

failures=slurm-$SLURM_JOB_ID.failures
if $cancelled; then
    exit "$status"
elif ((status == 0)) && $out_of_time; then
    echo "saved before the time limit; requeueing"
    scontrol requeue "$SLURM_JOB_ID" || exit 1
elif ((status != 0 && status != 2 && ${RESTARTS:-0} > 0)); then
    echo "$(date -Is) status $status on $SLURM_JOB_NODELIST" >>"$failures"
    if (($(wc -l <"$failures") <= RESTARTS)); then
        echo "failed with status $status; requeueing"
        scontrol requeue "$SLURM_JOB_ID"
    fi
fi
exit "$status"
