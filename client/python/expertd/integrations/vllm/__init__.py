"""The vLLM plugin, and the ops under vLLM's names."""
