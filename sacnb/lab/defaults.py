"""The defaults that both the library and `--help` give. This module imports nothing, so the help comes at once."""

PRESET = "3DBall"
TUNING_SECONDS = 60
# trials
TRIAL_SECONDS = 20
UNITY_MS = 4
AGENTS = 12
TRIAL_ALGORITHM = "ppo"
# training
RUN_ID = "sacnb"
RESULTS_DIR = "results"
UNITY_TIMEOUT = 60
ENGINE_DEFAULTS = {  # those of mlagents-learn
    "width": 84,
    "height": 84,
    "quality_level": 5,
    "time_scale": 20,
    "target_frame_rate": -1,
    "capture_frame_rate": 60,
}
