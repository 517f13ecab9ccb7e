#!/usr/bin/env bash
# Installs megadeep into .venv and trains configs/tiny.yaml on 2 pipeline stages under DeepSpeed's launcher.
# Arguments are config overrides, such as train.steps=100.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."
source launch/environment.sh

# Each stage needs a GPU of its own.
device=$(python -c 'import torch; print("cuda" if torch.cuda.device_count() >= 2 else "cpu")')
exec megadeep train configs/tiny.yaml parallel.pipeline=2 "run.device=$device" "$@"
