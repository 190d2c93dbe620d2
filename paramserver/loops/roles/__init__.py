"""What a script is when it runs: alone, the server, or a worker."""
