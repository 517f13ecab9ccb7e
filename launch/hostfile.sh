#!/usr/bin/env bash
# Runs a megadeep command on the hosts of a DeepSpeed hostfile, whose lines are `HOST slots=RANKS`.
#
#   launch/hostfile.sh HOSTFILE train CONFIG [key=value ...]               # through pdsh and ssh
#   NODE_RANK=0 launch/hostfile.sh HOSTFILE train CONFIG [key=value ...]   # without ssh: once on each host
#
# docs/clusters.md lists the variables that it reads and forwards.
set -euo pipefail

refuse() {
    echo "hostfile.sh: error: $1" >&2
    exit 2
}

(($# >= 2)) || refuse "usage: launch/hostfile.sh HOSTFILE train|doctor|eval ..."
[[ -f $1 ]] || refuse "no hostfile $1"
command -v deepspeed >/dev/null || refuse "deepspeed is not on PATH; activate megadeep's environment"
python=$(dirname "$(command -v deepspeed)")/python
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

# DeepSpeed takes neither a byte-order mark nor a comment after a host.
sed -e '1s/^\xEF\xBB\xBF//' -e 's/#.*//' -e 's/\r$//' -e '/^[[:space:]]*$/d' -- "$1" >"$scratch/hostfile"
if bad=$(grep -m1 -Ev '^\s*[A-Za-z0-9_][A-Za-z0-9_.-]*\s+slots=[1-9][0-9]*\s*$' "$scratch/hostfile"); then
    refuse "$1: expected 'HOST slots=RANKS', not ${bad@Q}"
fi
mapfile -t hosts < <(awk '{ print $1 }' "$scratch/hostfile")
((${#hosts[@]})) || refuse "$1 names no host"
twice=$(printf '%s\n' "${hosts[@]}" | sort | uniq -d | head -n1)
[[ -z $twice ]] || refuse "$1 names $twice twice"
shift

run_folder=
if [[ $1 == train ]]; then  # This also shows a mistake in the config before any host is called.
    run_folder=$("$python" -m megadeep.cli.run_dir "${@:2}")
fi

flags=(--hostfile "$scratch/hostfile" --master_port "${MASTER_PORT:-29500}" --log_level warning)
flags+=(--master_addr "${MASTER_ADDR:-${hosts[0]}}")
words=("$@")

# Text inside the double quotes that DeepSpeed adds, and past pdsh's own substitutions.
quotable() { sed -e 's/[\\$`]/\\&/g' -e 's/%/%%/g' <<<"$1"; }

prepare_for_pdsh() {
    command -v pdsh >/dev/null || refuse "pdsh is not installed; or set NODE_RANK and start each host yourself"
    local path index word name
    for path in "$(pwd -P)" "$python"; do
        [[ $path =~ ^[[:alnum:]_@+=:,./-]+$ ]] || refuse "pdsh cannot carry the path ${path@Q}; use a plain one"
    done
    for index in "${!words[@]}"; do
        word=${words[index]}
        [[ -n $word && $word != *[[:cntrl:]]* ]] || refuse "pdsh cannot carry the argument ${word@Q}"
        if [[ $word == *' '* ]]; then
            words[index]=$(quotable "$word")
        else
            words[index]=$(sed -e "s/'/'\\\\''/g" -e 's/%/%%/g' -e "s/.*/'&'/" <<<"$word")
        fi
    done

    local forwarded="(NCCL|TORCH|PYTORCH|GLOO|UCX|FI|OMP|CUBLAS)_.*|PYTHON.*|DS_ACCELERATOR|(LD_LIBRARY_)?PATH"
    forwarded+="|CUDA_(HOME|DEVICE_.*)|HF_HOME|WANDB_(MODE|ENTITY|BASE_URL)${FORWARD:+|${FORWARD//[ ,]/|}}"
    export DS_ENV_FILE=$scratch/environment
    cat ~/.deepspeed_env .deepspeed_env 2>/dev/null | grep = >"$DS_ENV_FILE" || true
    for name in $(compgen -e | grep -Ex "$forwarded"); do
        [[ ${!name} != *[[:cntrl:]]* ]] || refuse "pdsh cannot carry the value of $name"
        echo "$name=$(quotable "${!name}" | sed 's/"/\\"/g')" >>"$DS_ENV_FILE"
    done

    # Without these, ssh would wait for ever for a password, or for a host that has vanished.
    export PDSH_SSH_ARGS_APPEND="${PDSH_SSH_ARGS_APPEND:-} -o BatchMode=yes -o ServerAliveInterval=10"
    PDSH_SSH_ARGS_APPEND+=" -o ServerAliveCountMax=12"
    pdsh -R ssh -S -u 60 -w "$(IFS=,; echo "${hosts[*]}")" "cd $(pwd -P) && $python -c 'import megadeep'" ||
        refuse "the hosts named above cannot be reached, or lack this folder or this environment"
    flags+=(--force_multi --no_ssh_check)
}

if [[ -z ${NODE_RANK:-} ]]; then
    prepare_for_pdsh
elif [[ $NODE_RANK =~ ^(0|[1-9][0-9]*)$ ]] && ((NODE_RANK < ${#hosts[@]})); then
    flags+=(--no_ssh --node_rank "$NODE_RANK")
else
    refuse "NODE_RANK=$NODE_RANK must be from 0 to $((${#hosts[@]} - 1))"
fi

command=(deepspeed "${flags[@]}" --module megadeep "${words[@]}")
if [[ -z $run_folder ]]; then
    "${command[@]}"
    exit
fi

# DeepSpeed would answer a signal by killing every launcher of this user on these hosts, mid-save.
asked=false job=
on_signal() {
    if $asked; then
        echo "not waiting; $run_folder/STOP stays for the ranks on other hosts" >&2
        [[ -z $job ]] || kill -KILL -- "-$job"
        exit 130
    fi
    asked=true
    mkdir -p "$run_folder" && touch "$run_folder/STOP" && echo "asked the run to save and stop" >&2
}
trap on_signal INT TERM HUP
setsid --wait "${command[@]}" &
job=$! status=0
while kill -0 "$job" 2>/dev/null; do wait "$job" || true; done
wait "$job" || status=$?
if $asked; then rm -f "$run_folder/STOP"; fi  # A job that failed has not removed it.
exit "$status"
