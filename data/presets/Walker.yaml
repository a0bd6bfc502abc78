# The sizes of Unity's Walker example with its SAC settings.
observations: [243]
continuous: 39
batch_size: 1024
hidden_units: 256
num_layers: 3
normalize: true
buffer_size: 2000000
steps_per_update: 30
max_steps: 15000000
reward_signals: [{name: extrinsic, gamma: 0.995}]
