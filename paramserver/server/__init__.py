"""Carries out what the core decides: sockets, tensors, the optimizer and the run directory."""
