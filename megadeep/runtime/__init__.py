"""What a process needs to run as a rank: launchers, process groups, a heartbeat, a device and a console."""
