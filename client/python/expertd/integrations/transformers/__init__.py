"""The parts of `expertd.transformers`."""
