"""Where and when an experiment runs: placement, programs, waves, processes and signals."""
