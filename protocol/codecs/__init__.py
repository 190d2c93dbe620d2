"""Lossy forms of a tensor, and the error feedback that makes up for them."""
