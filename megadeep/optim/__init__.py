"""The sharded optimizer: flat buffers, their transfers, AdamW and Muon, and the learning rates."""
