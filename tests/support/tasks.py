"""Small tasks that each need one thing of a trainer. All agents' episodes start and end together."""

import numpy as np
from mlagents_envs import base_env as api
from schedules import SPEC, random_schedule

import sacnb.unity  # noqa: F401  (it lets mlagents-envs 0.28 work with any numpy)

AGENTS = 16
BEST_RETURN = 20  # of the ball task
SOLVED_RETURN = 19


class Task(api.BaseEnv):
    """`scores` has a row for each step. It says how well the agents did, in the task's own way."""

    names = ("Agent?team=0",)
    actions = api.ActionSpec(1, ())
    length = 4

    def __init__(self, seed=0):
        self.random = np.random.default_rng(seed)
        self.parameters = {}
        self.scores = []
        self.chosen = {}
        self.reset()

    @property
    def behavior_specs(self):
        sensor = api.ObservationSpec((2,), (api.DimensionProperty.NONE,), api.ObservationType.DEFAULT, "state")
        return api.BehaviorMapping(dict.fromkeys(self.names, api.BehaviorSpec([sensor], self.actions)))

    def observe(self):
        """The observations, and the choices that are blocked."""
        return np.ones((AGENTS, 2)), None

    def rewards(self):
        """Those of each behaviour, for the actions in `chosen`."""
        raise NotImplementedError

    def reset(self):
        self.age = 0
        self.ended = False
        self.paid = [np.zeros(AGENTS)] * len(self.names)
        self.obs, self.blocked = self.observe()

    def step(self):
        self.paid = self.rewards()
        self.age = (self.age + 1) % self.length
        self.ended = self.age == 0
        self.obs, self.blocked = self.observe()

    def get_steps(self, name):
        number = self.names.index(name)
        ids = np.arange(AGENTS) + number * AGENTS
        obs = np.float32(self.obs)
        paid = np.float32(self.paid[number])
        no_group = np.zeros(AGENTS, np.int32), np.zeros(AGENTS, np.float32)
        masks = None if self.blocked is None else [self.blocked]
        decisions = api.DecisionSteps([obs], 0 * paid if self.ended else paid, ids, masks, *no_group)
        rows = slice(AGENTS if self.ended else 0)
        endings = paid[rows], np.zeros(AGENTS, bool)[rows], ids[rows], *(each[rows] for each in no_group)
        return decisions, api.TerminalSteps([obs[rows]], *endings)

    def set_actions(self, name, action):
        self.chosen[name] = (action.discrete if self.actions.discrete_size else action.continuous)[:, 0]

    def set_action_for_agent(self, name, agent, action):
        raise NotImplementedError

    def close(self):
        pass


class Rivals(Task):
    """Each is paid its own action less the other's, so +1 is best. With the same noise, neither is paid anything."""

    names = ("A?team=0", "B?team=0")

    def rewards(self):
        first, second = (self.chosen[name] for name in self.names)
        self.scores.append(
            [first.mean(), second.mean(), np.cov(first, second, bias=True)[0, 1] / (first.std() * second.std() + 1e-9)]
        )
        return [first - second, second - first]


class Teams(Rivals):
    names = ("Agent?team=0", "Agent?team=1")


class Lessons(Task):
    """The best action is the environment parameter `target`, which the agents cannot see."""

    def rewards(self):
        (chosen,) = self.chosen.values()
        target = self.parameters["target"]
        self.scores.append([chosen.mean(), target])
        return [-np.abs(chosen - target)]


class Recall(Task):
    """The first observation names the choice that is paid at the last step."""

    actions = api.ActionSpec(0, (2,))
    length = 3

    def observe(self):
        if self.age == 0:
            self.cue = self.random.integers(0, 2, AGENTS)
        return np.eye(2)[self.cue] * (self.age == 0), None

    def rewards(self):
        if self.age < self.length - 1:
            return [np.zeros(AGENTS)]
        right = self.chosen[self.names[0]] == self.cue
        self.scores.append([right.mean()])
        return [right]


class Masks(Task):
    """A higher choice pays more, and the highest is often blocked."""

    actions = api.ActionSpec(0, (4,))

    def observe(self):
        blocked = self.random.random((AGENTS, 4)) < [0, 0.3, 0.3, 0.7]
        return np.ones((AGENTS, 2)), blocked

    def rewards(self):
        chosen = self.chosen[self.names[0]]
        best = (np.arange(4) * ~self.blocked).max(axis=1)
        self.scores.append([(chosen == best).mean(), self.blocked[np.arange(AGENTS), chosen].sum()])
        return [chosen / 3]


class Crowd(Task):
    """Agents in groups come, go and decide at random, whatever they do. The last behaviour appears late."""

    names = ("A?team=0", "B?team=0", "Late?team=0")
    late_from = 25

    def __init__(self, seed=0):
        self.schedules = [random_schedule([seed, number], 10**6) for number in range(len(self.names))]
        self.nobody = (api.DecisionSteps.empty(SPEC), api.TerminalSteps.empty(SPEC))
        self.age = 0
        self.steps = dict.fromkeys(self.names, self.nobody)

    @property
    def behavior_specs(self):
        return api.BehaviorMapping(dict.fromkeys(self.names, SPEC))

    def step(self):
        self.age += 1
        for name, schedule in zip(self.names, self.schedules, strict=True):
            if self.age > self.late_from or not name.startswith("Late"):
                self.steps[name] = next(schedule)

    reset = step

    def get_steps(self, name):
        return self.steps[name]

    def set_actions(self, name, action):
        pass


class Match(Crowd):
    names = ("A?team=0", "A?team=1")


class Solo(Crowd):
    names = ("A?team=0",)
