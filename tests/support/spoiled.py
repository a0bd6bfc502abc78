"""The ball task, but one value that it sends is far too large."""

from sacnb.lab.training.ball import BallBalance


class SpoiledBall(BallBalance):
    def __init__(self, kind, value, at=100, **options):
        self.kind = kind
        self.value = value
        self.countdown = at
        super().__init__(**options)

    def step(self):
        super().step()
        self.countdown -= 1
        if not self.countdown:
            values = self._decisions.reward if self.kind == "reward" else self._decisions.obs[0]
            values[...] = self.value
