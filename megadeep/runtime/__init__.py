"""A process's life as a rank: launch, process groups, health, the choice of device, the console."""
