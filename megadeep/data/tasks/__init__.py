"""What a sample holds: packed text, masked text or a sentence pair."""
