"""Calls under torch.compile."""
