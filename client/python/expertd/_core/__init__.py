"""What every op shares: arrays, staging, options and errors."""
