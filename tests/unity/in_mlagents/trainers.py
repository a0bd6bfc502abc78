"""Real ML-Agents trainers, driven in this process."""

from mlagents.plugins import all_trainer_settings, all_trainer_types
from mlagents.plugins.trainer_type import get_default_trainer_types
from mlagents.trainers.agent_processor import AgentManager, AgentManagerQueue
from mlagents.trainers.behavior_id_utils import BehaviorIdentifiers
from mlagents.trainers.settings import RunOptions, TrainerSettings

from sacnb.core.description import plugin_trainers
from sacnb.lab.training.ball import NAME
from sacnb.unity import plugin


def behaviors_of(config):
    get_default_trainer_types()
    for registry, own in zip((all_trainer_types, all_trainer_settings), plugin.trainer_types(), strict=True):
        registry.update(own)
    TrainerSettings.default_override = None
    return RunOptions.from_dict(config).behaviors


def trainer_for(spec, folder, load=False, name=NAME, seed=0, **behavior):
    settings = behaviors_of({"behaviors": {name: behavior}})[name]
    trainer = all_trainer_types[settings.trainer_type](name, 1, settings, True, load, seed, str(folder))
    identifiers = BehaviorIdentifiers.from_name_behavior_id(name)
    trainer.add_policy(identifiers, trainer.create_policy(identifiers, spec))
    return trainer


def play(trainer, env, steps, listener=None, horizon=None):
    """As ML-Agents' controller does. A `listener` gets the same trajectories."""
    horizon = horizon or trainer.parameters.time_horizon
    manager = AgentManager(trainer.policy, NAME, trainer.stats_reporter, horizon, False)
    trainer.subscribe_trajectory_queue(manager.trajectory_queue)
    if listener:
        manager.publish_trajectory_queue(queue := AgentManagerQueue(NAME, maxlen=0))
        listener.subscribe_trajectory_queue(queue)
    manager.add_experiences(*env.get_steps(NAME), 0, trainer.policy.get_action(env.get_steps(NAME)[0]).empty())
    for _ in range(steps):
        decided = trainer.policy.get_action(env.get_steps(NAME)[0])
        env.set_actions(NAME, decided.env_action)
        env.step()
        manager.add_experiences(*env.get_steps(NAME), 0, decided)
        for each in (trainer, listener) if listener else [trainer]:
            each.advance()


def reward_networks(trainer):
    signals = trainer.optimizer.reward_signals.values()
    return {name: network for signal in signals for name, network in signal.get_modules().items()}


def copy_modules(source, target):
    for name, network in reward_networks(target).items():
        network.load_state_dict(reward_networks(source)[name].state_dict())


def stock_state(trainer):
    """That of a stock trainer, as a learner loads it."""
    ours = all_trainer_types[plugin_trainers()[trainer.get_trainer_name()]]
    return ours.stock_type(trainer.optimizer, ours.algorithm).read_state()
