"""The script that `paramserver demo` runs, and the handwritten digits that it trains on."""
