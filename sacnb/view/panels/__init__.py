"""The widgets of the notebooks."""

from sacnb.view.panels.kernel import prepare_worker

prepare_worker()  # before this process imports torch, so that the two imports run side by side
