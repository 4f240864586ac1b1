"""The fused training loops and evaluation, for any algorithm."""
