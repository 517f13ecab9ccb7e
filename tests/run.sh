#!/usr/bin/env bash
# Installs megadeep into .venv and runs the tests. Other arguments go to pytest.
#
#   tests/run.sh                               the quick tier
#   tests/run.sh --all                         the slow tests too; so does naming a file, or giving -k or -m
#   tests/run.sh --torch 2.8 [--python 3.12]   the quick training, resume and op tests under another torch
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

refuse() {
    echo "run.sh: error: $1" >&2
    exit 2
}

tier=(-m "not slow") folders=(tests/checkpoint tests/engine tests/ops tests/train)
words=() torch= python= prefix=.venv
while (($#)); do
    case $1 in
        -h | --help) exec sed -n '2,6s/^# \?//p' tests/run.sh ;;
        --all) tier=() ;;
        --torch=* | --python=*) set -- "${1%%=*}" "${1#*=}" "${@:2}" && continue ;;
        --torch | --python)
            [[ ${2:-} =~ ^[0-9]+(\.[0-9]+)+$ ]] || refuse "$1 takes a version, as in --torch 2.8 --python 3.12"
            printf -v "${1#--}" %s "$2"
            shift
            ;;
        --deselect | --ignore) words+=("$1" "${2:-}") && shift ;;
        -k* | -m*) tier=() words+=("$1") ;;
        *)
            if [[ $1 != -* && -e ${1%%::*} ]]; then folders=(); fi
            if [[ $1 != -* && -f ${1%%::*} ]]; then tier=(); fi
            words+=("$1")
            ;;
    esac
    shift
done

if [[ -n $torch ]]; then
    python=${python:-3.11}
    source tests/other_torch.sh
else
    [[ -z $python ]] || refuse "--python goes with --torch; PYTHON picks the interpreter of a new .venv"
    folders=()
    source launch/environment.sh
fi

# Oracles for the tests only. Their own pins would replace torch.
install_once peers pip install --quiet --no-deps torchscale==0.3.0 fairscale==0.4.13 megatron-core==0.16.1
# Apart, because it would replace tokenizers 1 with an older version. The tests need both.
install_once transformers pip install --quiet --upgrade --target "$prefix/transformers" transformers==5.27.1
if ((${#tier[@]} == 0)) && [[ -z $torch ]]; then
    # Apart too, with its own numpy and hub client. accelerate would bring another torch.
    install_once lm_eval pip install --quiet --upgrade --target "$prefix/lm_eval" lm_eval==0.4.13
    install_once accelerate pip install --quiet --no-deps --upgrade --target "$prefix/lm_eval" accelerate
fi
# The tests start hundreds of Pythons. Under PYTHONDONTWRITEBYTECODE, each would compile megadeep anew.
python -m compileall -q benchmarks megadeep tests
# Many tests wait for ranks to start or to time out, so two run at once. A worker takes neighbouring tests, which
# share fixtures, and then helps the other.
OMP_WAIT_POLICY=passive exec pytest --numprocesses=2 --dist=worksteal "${tier[@]}" "${words[@]}" "${folders[@]}"
