# The sizes of Unity's Hallway example with its SAC settings.
observations: [105, 3]
branches: [5]
batch_size: 512
hidden_units: 128
num_layers: 2
memory_size: 128
sequence_length: 64
init_entcoef: 0.1
buffer_size: 200000
steps_per_update: 10
max_steps: 4000000
