# The sizes of Unity's FoodCollector example, and where its settings differ from ML-Agents' defaults.
shapes:
  observations: [[5, 40, 40]]
  continuous: 3
  branches: [2]
sac:
  batch_size: 256
  hidden_units: 256
  num_layers: 1
  init_entcoef: 0.05
  buffer_size: 2048
  steps_per_update: 10
  max_steps: 2000000
ppo:
  batch_size: 1024
  buffer_size: 10240
  hidden_units: 256
  num_layers: 1
  max_steps: 2000000
