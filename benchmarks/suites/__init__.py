"""One module a suite. Each has `CASES`: names, and the functions that measure them."""
