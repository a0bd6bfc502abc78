# The sizes of Unity's Crawler example with its SAC settings.
observations: [126, 32]
continuous: 20
batch_size: 256
hidden_units: 512
num_layers: 3
normalize: true
buffer_size: 500000
steps_per_update: 20
max_steps: 5000000
reward_signals: [{name: extrinsic, gamma: 0.995}]
