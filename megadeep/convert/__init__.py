"""From one checkpoint to a run folder with another model, tensor by tensor."""
