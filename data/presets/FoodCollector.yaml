# The sizes of Unity's FoodCollector example with its SAC settings.
observations: [[5, 40, 40]]
continuous: 3
branches: [2]
batch_size: 256
hidden_units: 256
num_layers: 1
init_entcoef: 0.05
buffer_size: 2048
steps_per_update: 10
max_steps: 2000000
