"""Shows a run: its log, status, progress, metrics and page."""
