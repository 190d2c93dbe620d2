"""`join`: every machine runs the script, and the workers run the body of its loops."""
