"""Schedules of many sizes."""

import random
from typing import get_args

from megadeep.schedules.schedule import Schedule, ScheduleName


def random_cases(seed, each=12):
    """Schedules, with counts of micro-batches that are often below the ranks, or no multiple of them."""
    pick = random.Random(seed).randint
    for name in get_args(ScheduleName) * each:
        schedule = Schedule.of(name, pick(2, 9), pick(1, 5))
        yield schedule, schedule.least_micro_batches + pick(0, 4 * schedule.ranks)
