"""Train one PyTorch model on whatever machines share a LAN."""
