"""What the fork server of CPU ranks imports."""

from tests.preloading import import_all

import_all("cpu")
