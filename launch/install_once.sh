# install_once NAME COMMAND... runs the command unless it has already succeeded, with the same build inputs, in the
# environment whose python is on PATH.
install_once() {
    local stamp inputs
    stamp=$(dirname "$(command -v python)")/../installed-$1
    shift
    inputs=$({ echo "$PWD $*"; find pyproject.toml setup.py csrc -type f ! -name '*.pyc' | sort | xargs cat; } | cksum)
    if [[ ! -f $stamp || $(<"$stamp") != "$inputs" ]]; then
        echo "+ $*"
        "$@"
        echo "$inputs" >"$stamp"
    fi
}
