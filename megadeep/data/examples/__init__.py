"""Fine-tuning records to tokens: their forms, their text under a chat template, and what counts in it."""
