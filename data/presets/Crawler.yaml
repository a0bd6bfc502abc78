# The sizes of Unity's Crawler example, and where its settings differ from ML-Agents' defaults.
shapes:
  observations: [126, 32]
  continuous: 20
sac:
  batch_size: 256
  hidden_units: 512
  num_layers: 3
  normalize: true
  buffer_size: 500000
  steps_per_update: 20
  max_steps: 5000000
  reward_signals: [{name: extrinsic, gamma: 0.995}]
ppo:
  batch_size: 2048
  buffer_size: 20480
  hidden_units: 512
  num_layers: 3
  normalize: true
  time_horizon: 1000
  max_steps: 10000000
  reward_signals: [{name: extrinsic, gamma: 0.995}]
