# The sizes of Unity's GridWorld example, and where its settings differ from ML-Agents' defaults.
shapes:
  observations: [[3, 64, 84]]
  branches: [5]
sac:
  batch_size: 128
  hidden_units: 128
  num_layers: 1
  init_entcoef: 0.5
  steps_per_update: 10
  reward_signals: [{name: extrinsic, gamma: 0.9}]
ppo:
  batch_size: 32
  buffer_size: 256
  hidden_units: 128
  num_layers: 1
  time_horizon: 5
  reward_signals: [{name: extrinsic, gamma: 0.9}]
