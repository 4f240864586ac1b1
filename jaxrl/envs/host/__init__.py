"""Environments that run outside JAX. Worker processes import no JAX from here."""
