"""Computes one share of a parallel call. The server and the workers run the same code."""
