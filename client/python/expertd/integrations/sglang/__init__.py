"""The ops under SGLang's names."""
