"""expertd's plugin for SGLang. docs/vllm.md describes it."""
