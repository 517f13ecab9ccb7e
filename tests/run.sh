#!/usr/bin/env bash
# Installs megadeep into .venv and runs the tests. Arguments go to pytest.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."
source launch/environment.sh

# Oracles for the tests only. Their own pins would replace torch.
install_once peers pip install --quiet --no-deps torchscale==0.3.0 fairscale==0.4.13 megatron-core==0.16.1
# Apart, because it would replace tokenizers 1 with an older version. The tests need both.
install_once transformers pip install --quiet --no-deps --upgrade --target .venv/transformers \
    transformers==5.27.1 tokenizers==0.23.3 regex typer annotated-doc shellingham
# Many tests wait for ranks to start or to time out, so two files run at once.
OMP_WAIT_POLICY=passive exec pytest --numprocesses=2 --dist=loadfile "$@"
