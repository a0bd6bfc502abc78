# The sizes of Unity's 3DBall example, and where its settings differ from ML-Agents' defaults.
shapes:
  observations: [8]
  continuous: 2
sac:
  batch_size: 64
  hidden_units: 64
  num_layers: 2
  normalize: true
  init_entcoef: 0.5
  buffer_size: 200000
  steps_per_update: 10
  max_steps: 200000
ppo:
  batch_size: 64
  buffer_size: 12000
  beta: 0.001
  lambd: 0.99
  hidden_units: 128
  num_layers: 2
  normalize: true
  time_horizon: 1000
