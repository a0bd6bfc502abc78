"""Training configs that several tests read."""

CLEAN = """\
behaviors:
  Läufer:
    trainer_type: sac
    max_steps: 5000000
    hyperparameters:
      learning_rate: 0.0003
      batch_size: 64
    network_settings:
      normalize: true
      memory: {sequence_length: 16}
"""
SEVERAL = """\
default_settings:
  trainer_type: sac
  hyperparameters: &shared {batch_size: 32, tau: 0.1}
behaviors:
  Striker?team=0:
    hyperparameters: {<<: *shared, batch_size: 48}
    reward_signals: {curiosity: {strength: 0.1}}
  Goalie:
"""
