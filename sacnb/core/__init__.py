"""What all algorithms and engines share: batches, plans, state and storage, and the protocols between them."""
