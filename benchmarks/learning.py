"""Does it learn? The ball task with the baseline and `fast`, and Gymnasium's Pendulum-v1 with `fast`."""

import argparse

import gymnasium
import numpy as np
from mlagents_envs import base_env as api

import sacnb
from sacnb.lab.training.ball import ball_workload

SOLVED_RETURN = 19  # of at most 20

BALL_STEPS = 20_000
PENDULUM_STEPS = 30_000


class Pendulum(api.BaseEnv):
    def __init__(self, seed: int) -> None:
        self.env = gymnasium.make("Pendulum-v1")
        self.seed = seed
        sensor = api.ObservationSpec((3,), (api.DimensionProperty.NONE,), api.ObservationType.DEFAULT, "state")
        self.spec = api.BehaviorSpec([sensor], api.ActionSpec(1, ()))

    @property
    def behavior_specs(self) -> api.BehaviorMapping:
        return api.BehaviorMapping({"Pendulum": self.spec})

    def _show(self, obs: np.ndarray, reward: float, final: np.ndarray | None = None) -> None:
        agent = np.zeros(1, np.int32)
        rewards = np.float32([reward])
        self.decision = api.DecisionSteps([obs[None]], rewards, agent, None, agent, 0 * rewards)
        self.ending = api.TerminalSteps.empty(self.spec)
        if final is not None:  # Pendulum ends by its time limit only
            self.ending = api.TerminalSteps([final[None]], rewards, np.ones(1, bool), agent, agent, 0 * rewards)

    def reset(self) -> None:
        self._show(self.env.reset(seed=self.seed)[0], 0)

    def step(self) -> None:
        obs, reward, _, truncated, _ = self.env.step(self.torque)
        self._show(*((self.env.reset()[0], reward, obs) if truncated else (obs, reward)))

    def set_actions(self, behavior_name: str, action: api.ActionTuple) -> None:
        self.torque = 2 * action.continuous[0]

    def set_action_for_agent(self, behavior_name: str, agent_id: int, action: api.ActionTuple) -> None:
        self.set_actions(behavior_name, action)

    def get_steps(self, behavior_name: str) -> tuple[api.DecisionSteps, api.TerminalSteps]:
        return self.decision, self.ending

    def close(self) -> None:
        self.env.close()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["ball", "pendulum"])
    only = parser.parse_args().only
    for seed in range(3):
        for discrete in [False, True] * (only != "pendulum"):
            for variant in ("baseline", "fast"):
                run = sacnb.train(
                    sacnb.BallBalance(discrete, seed=seed),
                    ball_workload(),
                    variant,
                    steps=BALL_STEPS,
                    seed=seed,
                )
                verdict = "solved" if run.recent_return() >= SOLVED_RETURN else "NOT solved"
                mode = "discrete" if discrete else "continuous"
                print(f"ball, {mode}, seed {seed}: {verdict} in {run.total_seconds:.1f} s; {run}", flush=True)
        if only != "ball":
            workload = sacnb.Workload("Pendulum", [3], 1, hidden_units=64, learning_rate=1e-3)
            run = sacnb.train(Pendulum(seed), workload, "fast", steps=PENDULUM_STEPS, seed=seed)
            print(f"Pendulum, seed {seed}: {run}", flush=True)


if __name__ == "__main__":
    main()
