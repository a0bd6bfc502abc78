"""The analysis tools: file readers, timing, run diagnosis, plots, notebook panels and the command line."""
