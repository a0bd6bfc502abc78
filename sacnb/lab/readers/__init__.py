"""Readers for ML-Agents' files: configs, recordings, models, TensorBoard logs and run folders."""
