# The sizes of Unity's Walker example, and where its settings differ from ML-Agents' defaults.
shapes:
  observations: [243]
  continuous: 39
sac:
  batch_size: 1024
  hidden_units: 256
  num_layers: 3
  normalize: true
  buffer_size: 2000000
  steps_per_update: 30
  max_steps: 15000000
  reward_signals: [{name: extrinsic, gamma: 0.995}]
ppo:
  batch_size: 2048
  buffer_size: 20480
  hidden_units: 256
  num_layers: 3
  normalize: true
  time_horizon: 1000
  max_steps: 30000000
  reward_signals: [{name: extrinsic, gamma: 0.995}]
