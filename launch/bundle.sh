#!/usr/bin/env bash
# Collects what a host with torch but no network needs to install and test megadeep. --help lists the options.
#
#   launch/bundle.sh DIR [--python 3.12] [--have FREEZE] [--lean]
#   pip install --no-index --find-links DIR megadeep               # on that host
set -euo pipefail
exec "${PYTHON:-python3}" "$(dirname "${BASH_SOURCE[0]}")/bundle.py" "$@"
