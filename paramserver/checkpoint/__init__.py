"""The run directory, and saving and resuming a run."""
