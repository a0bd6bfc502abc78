"""Check and time variants in worker processes, and store the results. Plots are in `sacnb.lab.plots`."""
