# The sizes of Unity's PushBlock example with its SAC settings.
observations: [105, 105]
branches: [7]
batch_size: 128
hidden_units: 256
num_layers: 2
init_entcoef: 0.05
steps_per_update: 10
max_steps: 2000000
