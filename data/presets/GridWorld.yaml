# The sizes of Unity's GridWorld example with its SAC settings.
observations: [[3, 64, 84]]
branches: [5]
batch_size: 128
hidden_units: 128
num_layers: 1
init_entcoef: 0.5
steps_per_update: 10
reward_signals: [{name: extrinsic, gamma: 0.9}]
