"""Works out what a launch script would pass to Megatron-LM. It starts no process, and writes no file."""
