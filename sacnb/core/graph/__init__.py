"""The whole update as one graph of torch's operators.

`record.py` watches one update, with its backward passes and Adam steps. `simplify.py` removes the needless operators,
`forks.py` splits the graph into futures, and `convert.py` hands it to TorchScript or torch.compile.
"""
