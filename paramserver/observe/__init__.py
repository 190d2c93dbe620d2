"""What people see of a run: progress, advice, metrics, the live page, and the `check` and `status` commands."""
