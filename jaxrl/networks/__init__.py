"""Torsos, heads, linear features and optimizers, and the contract for a network of your own."""
