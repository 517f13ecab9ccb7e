#!/usr/bin/env bash
# Trains under Slurm, one task a rank. Before the time limit it saves and goes back into the queue.
#
#   sbatch --nodes=8 --ntasks-per-node=8 --gpus-per-node=8 --cpus-per-task=8 --time=24:00:00 \
#       launch/slurm.sh CONFIG [key=value ...]
#
# Submit it from megadeep's environment, or set CONTAINER_IMAGE. With RESTARTS=N, it also requeues after up to N
# failures. docs/clusters.md lists the variables that it reads.
#SBATCH --job-name=megadeep
#SBATCH --signal=B:USR1@600
#SBATCH --requeue
#SBATCH --open-mode=append
set -uo pipefail

refuse() {
    echo "slurm.sh: error: $1" >&2
    exit 2
}

[[ -n ${SLURM_JOB_ID:-} && $# -gt 0 && ${RESTARTS:-0} =~ ^(0|[1-9][0-9]*)$ ]] ||
    refuse "usage: [RESTARTS=N] sbatch [its options] launch/slurm.sh CONFIG [key=value ...]"

# One task of a job array has the array's own id, and requeueing that id would requeue all its tasks.
job=${SLURM_ARRAY_JOB_ID:-$SLURM_JOB_ID}${SLURM_ARRAY_TASK_ID:+_$SLURM_ARRAY_TASK_ID}

# --wait ends the other ranks if one exits before they have met.
options=(--wait=300) command=("${MEGADEEP:-megadeep}" train "$@")

# NCCL needs each rank to see all the job's GPUs on its node, so a binding such as --gpus-per-task's is undone.
# Slurm 22 answers --gpu-bind=none by dropping CUDA_VISIBLE_DEVICES, which can show the ranks other jobs' GPUs.
# There it is enough that srun does not hear of the binding.
if [[ ${SLURM_GPUS_PER_TASK:-}${SLURM_GPU_BIND:-}${SLURM_TRES_BIND:-} || ${SLURM_TRES_PER_TASK:-} == *gpu* ]]; then
    if [[ $(srun --version) == *\ 2[0-2].* ]]; then
        unset SLURM_GPUS_PER_TASK SLURM_GPU_BIND
    else
        options+=(--gpu-bind=none)
    fi
fi

# The counts of a list such as 72(x2),36, in rising order.
counts() { tr , '\n' <<<"$1" | sed 's/(.*//' | sort -n; }

# By default the ranks share out all CPUs of the job. An #SBATCH line would instead confine them on a whole node,
# and clash with --cpus-per-gpu.
cpus=${SLURM_CPUS_PER_TASK:-} tasks_per_node=$(counts "${SLURM_TASKS_PER_NODE:-1}" | tail -n1)
placed=${SLURM_CPUS_PER_GPU:-}${SLURM_THREADS_PER_CORE:-}${SLURM_HINT:-}${SLURM_OVERCOMMIT:-}
if [[ -z $cpus$placed && -n ${SLURM_NTASKS:-}${SLURM_NTASKS_PER_NODE:-} ]]; then
    cpus=$(($(counts "${SLURM_JOB_CPUS_PER_NODE:-0}" | head -n1) / tasks_per_node))
fi
if ((${cpus:-0} > 0)); then options+=(--cpus-per-task="$cpus"); fi

if [[ -n ${CONTAINER_IMAGE:-} ]]; then
    [[ $PWD != *[,:]* ]] || refuse "a container cannot mount ${PWD@Q}; submit from a folder without , or :"
    mounts=$PWD:$PWD${CONTAINER_MOUNTS:+,$CONTAINER_MOUNTS}
    [[ $CONTAINER_IMAGE == *.sif ]] && runtime=apptainer || runtime=pyxis
    export PYTHONNOUSERSITE=1  # A torch in the mounted home folder would hide the image's.
    case ${CONTAINER_RUNTIME:=$runtime} in
        pyxis)
            options+=(--container-image="$CONTAINER_IMAGE" --container-mounts="$mounts" --container-workdir="$PWD")
            export LOCAL_WORLD_SIZE=$tasks_per_node  # enroot's PyTorch hook sets torchrun's other variables.
            ;;
        apptainer | singularity)
            command=("$CONTAINER_RUNTIME" exec --nv --bind "$mounts" --pwd "$PWD" "$CONTAINER_IMAGE" "${command[@]}")
            ;;
        *) refuse "CONTAINER_RUNTIME=$CONTAINER_RUNTIME must be pyxis, apptainer or singularity" ;;
    esac
fi
read -ra extra <<<"${SRUN_OPTIONS:-}"

# A save, a validation or a mirror may outlast the warning. Slurm's own end of the job would not requeue it.
requeue_at_the_last_minute() {
    local end
    end=$(SLURM_TIME_FORMAT=%s squeue --noheader --jobs="$job" --format=%e 2>/dev/null)
    [[ $end =~ ^[0-9]+$ ]] || end=${SLURM_JOB_END_TIME:-$(($(date +%s) + 540))}
    while (($(date +%s) < end - 60)); do sleep 1; done
    echo "still running a minute before the time limit; requeueing"
    scontrol requeue "$job"
}

out_of_time=false cancelled=false step= last_minute=
on_warning() {
    out_of_time=true
    [[ -z $step ]] || kill -USR1 "$step"
    if [[ -z $last_minute ]]; then
        requeue_at_the_last_minute &
        last_minute=$!
    fi
}
trap on_warning USR1
# Slurm signals the ranks itself, and they need this script to wait.
trap 'cancelled=true; [[ -z $last_minute ]] || kill "$last_minute" 2>/dev/null' TERM

srun "${options[@]}" "${extra[@]}" "${command[@]}" &
step=$!
while kill -0 "$step" 2>/dev/null; do wait "$step"; done
wait "$step"
status=$?
[[ -z $last_minute ]] || kill "$last_minute" 2>/dev/null

failures=slurm-$SLURM_JOB_ID.failures
if $cancelled || ((status == 2)); then
    exit "$status"
elif ((status == 75)); then
    echo "the mirror is slow or down, and nothing is lost; requeueing"
    scontrol requeue "$job"
elif $out_of_time; then
    echo "ended with status $status before the time limit; requeueing"
    scontrol requeue "$job" || exit 1
elif ((status != 0 && ${RESTARTS:-0} > 0)); then
    echo "$(date -Is) status $status on $SLURM_JOB_NODELIST" >>"$failures"
    if (($(wc -l <"$failures") <= RESTARTS)); then
        echo "failed with status $status; requeueing"
        scontrol requeue "$job"
    fi
fi
exit "$status"
