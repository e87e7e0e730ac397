"""Inputs, oracles and checks that any test may use."""
