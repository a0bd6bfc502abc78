# The sizes of Unity's PushBlock example, and where its settings differ from ML-Agents' defaults.
shapes:
  observations: [105, 105]
  branches: [7]
sac:
  batch_size: 128
  hidden_units: 256
  num_layers: 2
  init_entcoef: 0.05
  steps_per_update: 10
  max_steps: 2000000
ppo:
  batch_size: 128
  buffer_size: 2048
  beta: 0.01
  hidden_units: 256
  num_layers: 2
  max_steps: 2000000
