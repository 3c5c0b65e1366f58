"""Ways to look at a run. None imports torch."""
