# The sizes of Unity's 3DBall example with its SAC settings.
observations: [8]
continuous: 2
batch_size: 64
hidden_units: 64
num_layers: 2
normalize: true
init_entcoef: 0.5
buffer_size: 200000
steps_per_update: 10
max_steps: 200000
