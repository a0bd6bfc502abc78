"""What the meter reports. It stands apart, so that showing a result imports nothing of the link to Unity."""

from dataclasses import dataclass, field

from sacnb.measure.timings import Number

BLOCKS = 8  # in a whole reading
TRAINER = -1  # its lane; a player's is its number
Span = tuple[str, int, Number, Number]  # activity, lane, start, end


@dataclass
class Reading:
    """A step is one agent's decision."""

    steps_per_second: Number
    interval: tuple[Number, Number] | None  # 95%
    blocks: list[Number]  # steps per second in each
    update_seconds: Number  # for each step
    update_stall_seconds: Number  # the part of that in which the players stand still
    unity_ms: Number | None  # from a reply to the player's next message; only sacnb's link sees it
    trainer_cores: Number
    player_cores: Number
    timeline: list[Span] = field(default_factory=list)
