"""Speed and accuracy measurements. Run them from the root of the checkout."""
