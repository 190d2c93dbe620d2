"""Who works on what, and when to step: one policy for each mode."""
