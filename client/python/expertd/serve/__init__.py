"""The `expertd-serve` command, which runs the daemon and vLLM together."""
