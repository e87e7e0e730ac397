"""Grouped GEMMs for training mixture-of-experts models."""
