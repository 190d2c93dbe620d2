"""What shows whether the machines of a `join` run train the same experiment."""
