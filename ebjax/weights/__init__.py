"""Weighers: pure JAX functions from data and row weights to weights. Failure is a status here too."""
