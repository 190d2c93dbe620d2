"""`parallel`: the script runs once, on the server, and workers compute shares of its calls."""
