"""Tensors as they travel and are summed."""
