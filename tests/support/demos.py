"""Writes `.demo` files as Unity does."""

import io

import numpy as np
from google.protobuf.internal.encoder import _VarintBytes
from mlagents_envs.communicator_objects.agent_info_action_pair_pb2 import AgentInfoActionPairProto
from mlagents_envs.communicator_objects.brain_parameters_pb2 import BrainParametersProto
from mlagents_envs.communicator_objects.demonstration_meta_pb2 import DemonstrationMetaProto
from mlagents_envs.communicator_objects.observation_pb2 import ObservationProto
from PIL import Image

PIXELS = np.random.default_rng(0).integers(0, 256, (5, 22, 24), dtype=np.uint8)


def raw(values, **fields):
    values = np.asarray(values, np.float32)
    return ObservationProto(shape=values.shape, float_data={"data": values.ravel().tolist()}, **fields)


def png(pixels, shape, **fields):
    """`pixels` are bytes shaped (channels, height, width); every three channels make one PNG."""
    planes = np.concatenate([pixels, np.zeros((-len(pixels) % 3, *pixels.shape[1:]), np.uint8)])
    content = io.BytesIO()
    for first in range(0, len(planes), 3):
        Image.fromarray(planes[first : first + 3].transpose(1, 2, 0)).save(content, "PNG")
    return ObservationProto(shape=shape, compression_type=1, compressed_data=content.getvalue(), **fields)


def step(observations, continuous=(), discrete=(), old=(), **info):
    action = {"continuous_actions": continuous, "discrete_actions": discrete, "vector_actions_deprecated": old}
    return AgentInfoActionPairProto(agent_info={"observations": observations, **info}, action_info=action)


def demo_bytes(steps, continuous=0, branches=(), old=False, name="Agent?team=0"):
    def delimited(message):
        return _VarintBytes(message.ByteSize()) + message.SerializeToString()

    if old:
        sizes = {
            "vector_action_size_deprecated": branches or [continuous],
            "vector_action_space_type_deprecated": int(not branches),
        }
    else:
        sizes = {
            "action_spec": {
                "num_continuous_actions": continuous,
                "num_discrete_actions": len(branches),
                "discrete_branch_sizes": branches,
            }
        }
    header = delimited(DemonstrationMetaProto(api_version=1, demonstration_name="made", number_steps=len(steps)))
    body = [delimited(BrainParametersProto(brain_name=name, **sizes)), *map(delimited, steps)]
    return b"".join([header.ljust(33, b"\0"), *body, header])
