"""Notices what a `join` script does in a turn that the server never hears of, and that would train silently wrong."""
