"""Moves messages and bytes between processes. Nothing here imports torch."""
