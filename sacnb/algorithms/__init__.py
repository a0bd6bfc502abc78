"""What an update computes."""
