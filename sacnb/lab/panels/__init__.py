"""Notebook panels, and the widgets that they are built from."""
