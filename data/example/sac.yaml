# The ball task with the SAC settings of Unity's 3DBall example, and a shorter run.
behaviors:
  Ball:
    trainer_type: sac
    max_steps: 48000
    time_horizon: 1000
    summary_freq: 12000
    hyperparameters:
      batch_size: 64
      buffer_size: 200000
      steps_per_update: 10
      init_entcoef: 0.5
    network_settings:
      normalize: true
      hidden_units: 64
      num_layers: 2
