"""How an update is computed."""
