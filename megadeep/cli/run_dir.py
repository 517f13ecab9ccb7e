"""`python -m megadeep.cli.run_dir CONFIG [key=value ...]` prints the run folder, for launch scripts."""

import sys

from megadeep.checkpoint.run_config import load_config
from megadeep.errors import UserError
from megadeep.text import printable

if __name__ == "__main__":
    try:
        print(load_config("".join(sys.argv[1:2]), sys.argv[2:]).run.dir)
    except UserError as error:
        print(f"megadeep: error: {printable(str(error))}", file=sys.stderr)
        sys.exit(error.exit_status)
