"""What is timed: settings, shapes and data. Nothing here imports torch."""
