# Sourced from the repository's root: creates .venv if needed, installs megadeep into it, and activates it.
# PYTHON picks the interpreter, and TORCH the torch requirement, of a new .venv.

if [[ ! -f pyproject.toml ]]; then
    echo "error: this script installs megadeep from a checkout; an installed one needs only: megadeep train tiny" >&2
    exit 2
fi
if [[ ! -f .venv/bin/activate ]]; then
    "${PYTHON:-python3}" -c 'import sys; sys.exit(sys.version_info < (3, 11) and "megadeep needs Python 3.11 or newer")'
    "${PYTHON:-python3}" -m venv .venv || { rm -rf .venv; exit 1; }
fi
source .venv/bin/activate
source launch/install_once.sh

# A torch that the user has put there, built for their CUDA, stays.
if ! python -c 'import importlib.util, sys; sys.exit(not importlib.util.find_spec("torch"))'; then
    echo "+ pip install ${TORCH:=torch==2.13.0}"
    pip install --quiet "$TORCH"
fi
install_once megadeep pip install --quiet --editable ".[dev]"
