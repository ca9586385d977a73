"""What the adapters for other frameworks share, and a package for each."""
