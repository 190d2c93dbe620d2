"""What only a `join` worker needs: it runs the script's own loop, on a model of its own."""
