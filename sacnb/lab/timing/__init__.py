"""Checking, timing and recording variants. Nothing here draws."""
