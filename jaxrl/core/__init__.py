"""What every other part speaks of: spaces, transitions, settings and the environment contract."""
