"""Finished ML-Agents runs: where their time went, what to change, and how soon they could end."""
