"""The client's ops, one module for each group."""
