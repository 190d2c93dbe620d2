"""What the server and its workers agree on. It imports neither."""
