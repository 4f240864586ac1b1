"""What to run: `train`, `resume`, `load` and config files."""
