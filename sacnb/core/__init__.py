"""The core library: workloads, networks, SAC and PPO, the optimizations, the learner and the equivalence check.

Importing this package registers the algorithms' descriptions and does not import torch. The other parts import the
names of errors, files, interrupts, rows, text and workloads from here. docs/core.md is a tour.
"""

from .errors import InputError, NotFiniteError, RefusedError, SacnbError, SacnbWarning, describe
from .files import (
    FORMAT_VERSION,
    MAX_CHECKPOINT_MEGABYTES,
    MEGABYTE,
    PathLike,
    check_writable,
    example_folder,
    prefix_errors,
    read_checkpoint,
    read_json,
    read_limited,
    read_stored,
    remove_partial_files,
    replacing,
    shipped,
    starting_point,
    user_path,
    write_atomically,
)
from .interrupts import Callback, SaveShield, current_reaction, interrupts_deferred, interrupts_kept, on_interrupt
from .ppo import PpoDescription
from .rows import (
    column_shapes,
    named_observations,
    observations_in,
    padded,
    synthetic_rows,
    synthetic_transitions,
    transition_shapes,
)
from .sac import SacDescription
from .text import counted, duration, duration_range, plain_table, significant, suggestion, version_of
from .workload import (
    DEFAULTS,
    DESCRIPTIONS,
    LARGEST,
    LARGEST_IMAGE_SIDE,
    REWARD_SIGNALS,
    SETTINGS,
    SMALLEST_IMAGE_SIDE,
    UNFIT_CHECKPOINT,
    Array,
    Arrays,
    Columns,
    Description,
    NamedFloats,
    NamedTexts,
    NamedValues,
    Names,
    RewardSignal,
    Setting,
    Shape,
    Shapes,
    Workload,
    as_workload,
    check_setting_names,
    default_settings,
    description_of,
    format_shapes,
    network_settings,
    parse_shapes,
    parse_sizes,
    plugin_trainers,
    preset_names,
    read_preset,
    register_algorithm,
    trained_by,
)

# Modules outside `core` that add optimizations to the catalogue. They load when the catalogue does.
EXTENSIONS: list[str] = []

register_algorithm(SacDescription())
register_algorithm(PpoDescription())
