import numpy as np
import pytest
from demos import PIXELS, demo_bytes, png, raw, step
from probing import all_rows

import sacnb
from sacnb.lab.readers.demo import read_demo

IMAGE = PIXELS / np.float32(255)


@pytest.fixture
def write(tmp_path):
    def write(steps, file="made.demo", **actions):
        (path := tmp_path / file).write_bytes(demo_bytes(steps, **actions or {"continuous": 1}))
        return path

    return write


def counting(count):
    return [step([raw([number])], [0.5]) for number in range(count)]


def test_transitions_stay_inside_their_episodes(write):
    steps = [step([raw([number]), raw([])], [number / 10], reward=number) for number in range(10)]
    steps[2].agent_info.done = steps[5].agent_info.done = steps[5].agent_info.max_step_reached = True
    steps[7].action_info.Clear()
    recording = read_demo(write(steps))
    joined = {
        name: np.concatenate([episode[name] for episode in recording.episodes]).ravel().tolist()
        for name in recording.episodes[0]
    }
    assert (recording.behavior, recording.shapes["observations"], recording.records, recording.reward_sum) == (
        "Agent",
        ((1,),),
        10,
        45,
    )
    assert joined["obs/0"] == [0, 1, 3, 4, 6, 8]
    assert joined["next_obs/0"] == [1, 2, 4, 4, 7, 9]  # the interrupted step bootstraps from itself
    assert joined["reward"] == [1, 2, 4, 5, 7, 9]
    assert joined["dones"] == [0, 1, 0, 0, 0, 0]


def test_old_action_fields_and_masks(write):
    steps = [step([raw([0])], old=[2, 0], action_mask=[True, False, False, False, True])] * 2
    (episode,) = read_demo(write(steps, branches=[3, 2], old=True)).episodes
    assert episode["discrete_actions"].tolist() == [[2, 0]]
    assert episode["action_masks"].tolist() == [[0, 1, 1, 1, 0]]
    (episode,) = read_demo(write([step([raw([0])], old=[0.5, -1])] * 2, continuous=2, old=True)).episodes
    assert episode["continuous_actions"].tolist() == [[0.5, -1]]


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        (png(PIXELS, (5, 22, 24)), IMAGE),
        (png(PIXELS, (22, 24, 5), compressed_channel_mapping=[0, 1, 2, 3, 4, -1]), IMAGE),
        (png(PIXELS[:3], (22, 24, 1)), IMAGE[:3].mean(axis=0, keepdims=True)),
        (raw(IMAGE[:3]), IMAGE[:3]),
        (raw(IMAGE[:3].transpose(1, 2, 0)), IMAGE[:3]),
        (raw(IMAGE.transpose(1, 2, 0), dimension_properties=[2, 2, 1]), IMAGE),
    ],
)
def test_images_come_out_channel_first(write, message, expected):
    (episode,) = read_demo(write([step([message], [0])] * 2)).episodes
    np.testing.assert_allclose(episode["obs/0"][0], expected, rtol=1e-6)


def test_an_ambiguous_image_asks_for_a_choice(write):
    path = write([step([raw(IMAGE)], [0])] * 2)
    with pytest.raises(sacnb.InputError, match="--image-layout"):
        read_demo(path)
    assert read_demo(path, "chw").shapes["observations"] == ((5, 22, 24),)
    assert read_demo(path, "hwc").shapes["observations"] == ((24, 5, 22),)


def test_a_folder_joins_its_recordings(write, tmp_path):
    write(counting(3), "a.demo"), write(counting(4), "b.demo")
    assert [len(episode["dones"]) for episode in read_demo(tmp_path).episodes] == [2, 3]
    write([step([raw([0, 0])], [0])] * 2, "c.demo")
    with pytest.raises(sacnb.InputError, match="c.demo: its observations or actions differ"):
        read_demo(tmp_path)


@pytest.mark.parametrize("memory", [{}, {"memory_size": 4, "sequence_length": 8}])
def test_a_recording_shorter_than_a_batch_fills_the_replay_buffer(write, memory):
    sac = sacnb.build(sacnb.load_workload(demo=write(counting(4)), **memory))
    rows = all_rows(sac.replay)
    assert rows["obs/0"][rows["masks"] == 1].ravel().tolist() == [0, 1, 2]
    assert len(sac.replay) == (8 if memory else 3)
    assert np.isfinite(sac.step()["Losses/Value Loss"])


@pytest.mark.parametrize(("cut", "records"), [(0, 9), (3, 8)])
def test_a_recording_that_a_crash_left_without_its_count_is_read_as_far_as_it_is_whole(tmp_path, cut, records):
    header = demo_bytes([], 1)[:33]
    body = demo_bytes(counting(9), 1)[33:]
    body = body[: body.rindex(b"\x08\x01\x12\x04made") - 1 - cut]  # the copy of the header is written on closing
    (path := tmp_path / "crash.demo").write_bytes(header + body)
    with pytest.warns(sacnb.SacnbWarning, match=f"crash.demo has no count.*first {records} steps"):
        assert sacnb.load_workload(demo=path).replay_rows == records - 1


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "is empty"),
        (b"behaviors:\n  Agent: {}\n" * 20, "not a .demo"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS"),
        (demo_bytes([], 1), "no steps"),
        (demo_bytes(counting(1), 1), "no transition"),
        (demo_bytes(counting(9), 1)[:150], "truncated or damaged at step"),
        (demo_bytes([step([raw([np.nan])], [0])] * 2, 1), "at step 1, an observation holds NaN"),
        (demo_bytes([step([raw([0])], discrete=[3])] * 2, branches=[3]), "outside the branches"),
        (demo_bytes([step([{"shape": [3, 9000, 9000]}], [0])] * 2, 1), "impossible shape"),
        (demo_bytes([step([{"shape": [2**30, 2**30]}], [0])] * 2, 1), "would take"),
        (demo_bytes(counting(2), 10**9), "impossible actions"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_recordings_are_named(tmp_path, content, cause):
    (path := tmp_path / "bad.demo").write_bytes(content)
    with pytest.raises(sacnb.InputError, match=f"bad.demo: .*{cause}"):
        sacnb.load_workload(demo=path)
