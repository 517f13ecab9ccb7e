# Sourced by tests/run.sh: creates and activates an environment with torch $torch on Python $python.

prefix=$PWD/.venv-torch-$torch-python-$python
if [[ ! -f $prefix/has-torch ]]; then
    rm -rf "$prefix"
    conda=$(type -P micromamba || type -P mamba || type -P conda || true)
    if [[ -n $conda ]]; then
        echo "+ $conda create $prefix, with conda-forge's CPU build of torch $torch"
        "$conda" create --quiet --yes --prefix "$prefix" --override-channels --channel conda-forge \
            "python=$python" "pytorch=$torch=cpu*" pip
    else
        echo "+ pip install torch==$torch.*, which takes several GB; with micromamba on PATH, a CPU build is used"
        "python$python" -m venv "$prefix"
        "$prefix/bin/pip" install --quiet "torch==$torch.*"
    fi
    touch "$prefix/has-torch"
fi

# An editable install would overwrite the extension that .venv keeps in the checkout. That one serves every torch.
build=(MEGADEEP_SKIP_CUDA=1 CXXFLAGS=-O1)
if compgen -G "_megadeep_native.cpython-${python/./}-*.so" >/dev/null && [[ -d .venv ]]; then
    (source launch/environment.sh)
    build=(CXX=false)
fi
export PATH=$prefix/bin:$PATH PYTHONPATH=$PWD
source launch/install_once.sh
install_once megadeep env -u PYTHONPATH "${build[@]}" pip install --quiet ".[test]" pytest-xdist
python -c 'import sys, torch; print("torch", torch.__version__, "on Python", sys.version.split()[0])'
