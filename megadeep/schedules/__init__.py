"""Pipeline schedules as data, without torch. The engine runs them, and `plan` and the config read them."""
