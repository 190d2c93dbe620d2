"""Pulls weights, hands shares to the script, and pushes gradients."""
