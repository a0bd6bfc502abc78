# The sizes of Unity's Hallway example, and where its settings differ from ML-Agents' defaults.
shapes:
  observations: [105, 3]
  branches: [5]
sac:
  batch_size: 512
  hidden_units: 128
  num_layers: 2
  memory_size: 128
  sequence_length: 64
  init_entcoef: 0.1
  buffer_size: 200000
  steps_per_update: 10
  max_steps: 4000000
ppo:
  batch_size: 128
  buffer_size: 1024
  beta: 0.03
  hidden_units: 128
  num_layers: 2
  memory_size: 128
  sequence_length: 64
  max_steps: 10000000
