import pytest
from configs import CLEAN, SEVERAL

import sacnb


@pytest.fixture
def load(tmp_path):
    def load(content, **options):
        (path := tmp_path / "größe.yaml").write_bytes(content if isinstance(content, bytes) else content.encode())
        return sacnb.load_workload(config=path, **{"observations": [4], "continuous": 1} | options)

    return load


def test_values_and_defaults(load):
    workload = load(CLEAN)
    assert (workload.name, workload.batch_size, workload.max_steps, workload.normalize) == (
        "Läufer",
        64,
        5_000_000,
        True,
    )
    assert (workload.memory_size, workload.sequence_length, workload.hidden_units, workload.tau) == (
        128,
        16,
        128,
        0.005,
    )


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.replace("\n", "\r\n"),
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.replace("0.0003", "3e-4").replace("5000000", "5.0e6").replace("true", "True"),
        CLEAN + "    self_play: {window: 10}\nenv_settings: {num_envs: 4}\n",
    ],
    ids=["crlf", "bom", "utf-16", "spellings", "other sections"],
)
@pytest.mark.filterwarnings("error")
def test_ordinary_ways_of_saving_change_nothing(load, content):
    assert load(content) == load(CLEAN)


def test_defaults_anchors_and_the_choice_of_behaviour(load):
    with pytest.raises(sacnb.InputError, match="choose one of Striker, Goalie"):
        load(SEVERAL)
    striker = load(SEVERAL, behavior="Striker?team=1")
    assert (striker.batch_size, striker.tau, load(SEVERAL, behavior="Goalie").batch_size) == (48, 0.1, 32)
    assert [signal.name for signal in striker.reward_signals] == ["extrinsic", "curiosity"]
    assert "outside the timed update" in striker.notes[0]


@pytest.mark.parametrize(
    ("old", "new", "hint"),
    [
        ("batch_size", "batchsize", "did you mean 'batch_size'"),
        ("      batch_size", "    batch_size", "belongs under hyperparameters"),
    ],
)
def test_an_unknown_key_gets_a_warning(load, old, new, hint):
    with pytest.warns(sacnb.SacnbWarning, match=hint):
        assert load(CLEAN.replace(old, new)).batch_size == 128


@pytest.mark.parametrize("trainer", ["ppo", "sacnb_ppo"])
def test_ppo_has_its_own_defaults_and_schedules(load, trainer):
    plain = load(f"behaviors: {{A: {{trainer_type: {trainer}, time_horizon: 9}}}}")
    assert (plain.trainer_type, plain.batch_size, plain.buffer_size, plain.time_horizon) == ("ppo", 1024, 10_240, 9)
    assert "tau" not in plain.settings()
    assert sacnb.Workload(**plain.settings()) == plain
    constant = f"behaviors: {{A: {{trainer_type: {trainer}, hyperparameters: {{learning_rate_schedule: constant}}}}}}"
    assert (plain.beta_schedule, load(constant).beta_schedule) == ("linear", "constant")
    assert load(f"default_settings: {{max_steps: 5}}\n{constant}").epsilon_schedule == "linear"  # as in ML-Agents


def test_a_setting_of_the_other_algorithm_is_named(load):
    with pytest.warns(sacnb.SacnbWarning, match="'beta'.*the other algorithm's"):
        load(CLEAN.replace("batch_size: 64", "beta: 0.1"))
    with pytest.raises(sacnb.InputError, match="tau is a setting of SAC"):
        sacnb.load_workload("3DBall", trainer_type="ppo", tau=0.1)


def test_a_workload_can_be_loaded_again_from_its_source():
    ppo = sacnb.load_workload("Hallway", trainer_type="ppo")
    for workload in (ppo, ppo.resized(beta=0.5), ppo.resized(trainer_type="sac")):
        assert sacnb.load_workload(**workload.source).settings() == workload.settings()


def test_a_repeated_section_gets_a_warning(load):
    with pytest.warns(sacnb.SacnbWarning, match="'hyperparameters' is given again at line 11"):
        assert load(CLEAN + "    hyperparameters: {tau: 0.1}\n").batch_size == 128


def test_a_runs_checkpoint_goes_when_the_network_changes():
    given = {"run": sacnb.example_folder() / "run", "observations": [8], "continuous": 2}
    workload = sacnb.load_workload(**given)
    assert "checkpoint" in workload.resized(batch_size=8).source
    assert sacnb.build(workload).global_step >= 48_000
    with pytest.warns(sacnb.SacnbWarning, match="left out"):
        for changed in (workload.resized(hidden_units=8), sacnb.load_workload(**given, hidden_units=8)):
            assert sacnb.build(changed).global_step == 0
            assert "left out" in changed.notes[0]


BOMB = "a0: &a0 [1, 1]\n" + "".join(f"a{n}: &a{n} [*a{n - 1}, *a{n - 1}]\n" for n in range(1, 60))


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "is empty"),
        ("just words", "not a trainer config"),
        (CLEAN.replace("sac", "ppo").replace("0.0003", "0.0003\n      lambd: high"), "lambd must be a number"),
        (CLEAN.replace("sac", "poca"), "a POCA config"),
        ("default:\n  trainer: sac\n  batch_size: 8\n", "old config format"),
        (CLEAN.replace("0.0003", "0,0003"), "learning_rate must be a number"),
        (CLEAN.replace("64", "-1"), "batch_size must be a whole number from 1"),
        (CLEAN.replace("64", "8"), "exceeds batch_size"),
        (CLEAN.replace("      batch", "\tbatch"), "line 7.*not tabs"),
        (CLEAN.encode("cp1252"), "not YAML text in UTF-8"),
        ("behaviors: !!python/object/apply:os.getcwd []", "not valid YAML"),
        ("[" * 5000, "nested more than"),
        (BOMB, "expands to more than"),
        ("behaviors: &a {x: *a}", "contains it"),
        ("#" * 2**21, "limit for its kind"),
    ],
    ids=lambda value: repr(value)[:24],
)
def test_bad_configs_are_named(load, content, cause):
    with pytest.raises(sacnb.InputError, match=f"größe.yaml: .*{cause}"):
        load(content)


def test_a_network_too_large_for_this_machine_loads_and_is_refused_when_built(load):
    workload = load(CLEAN.replace("normalize: true", "hidden_units: 90000"))
    with pytest.raises(sacnb.InputError, match="need about"):
        sacnb.build(workload)


def test_sizes_are_adjustable_and_checked():
    assert sacnb.load_workload("gridworld", batch_size=8).resized(num_layers=3).source == {
        "preset": "gridworld",
        "batch_size": 8,
        "num_layers": 3,
    }
    for arguments, cause in [
        ({"batchsize": 8}, "did you mean"),
        ({"observations": [[3, 10, 10]]}, "20 to 4096 pixels"),
        ({"branches": []}, "no actions"),
    ]:
        with pytest.raises(sacnb.InputError, match=cause):
            sacnb.load_workload("GridWorld", **arguments)


def test_a_missing_relative_path_says_where_it_starts(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for kind in ("config", "demo", "run"):
        with pytest.raises(sacnb.InputError) as relative:
            sacnb.load_workload(**{kind: "gone"})
        with pytest.raises(sacnb.InputError) as absolute:
            sacnb.load_workload(**{kind: tmp_path / "gone"})
        assert f"starts from {tmp_path}" in str(relative.value)
        assert "starts from" not in str(absolute.value)


def test_a_recording_of_another_behaviour_gets_a_note(tmp_path):
    (config := tmp_path / "sac.yaml").write_text("behaviors: {Walker: {trainer_type: sac}}", encoding="utf-8")
    with pytest.warns(sacnb.SacnbWarning, match="those of 'Walker', but the recording is of 'Ball'"):
        workload = sacnb.load_workload(config=config, demo=sacnb.example_folder() / "Ball.demo")
    assert "Walker" in workload.notes[0]


def test_values_count_as_mlagents_trains_with_them(load, tmp_path):
    frozen = load("behaviors: {A: {trainer_type: ppo, max_steps: 0, network_settings: {num_layers: 0}}}")
    assert (frozen.max_steps, frozen.num_layers) == (0, 1)
    assert sacnb.inspect_file(tmp_path / "größe.yaml")["behaviors"]["A"]["max_steps"] == 0
    with pytest.warns(sacnb.SacnbWarning, match="normalize is 'false', which counts as True"):
        assert load(CLEAN.replace("true", '"false"')).normalize


def test_sacnbs_keys_under_a_stock_trainer_get_a_warning(load):
    with pytest.warns(sacnb.SacnbWarning, match="mlagents-learn ignores optimizations in Läufer, unless"):
        load(CLEAN.replace("batch_size: 64", "optimizations: fast"))


@pytest.mark.parametrize("units", [0, 90_000])
def test_inspect_reads_sizes_that_sacnb_cannot_build(tmp_path, units):
    (path := tmp_path / "c.yaml").write_text(CLEAN.replace("normalize: true", f"hidden_units: {units}"), "utf-8")
    found = sacnb.inspect_file(path)
    assert found["behaviors"]["Läufer"]["hidden_units"] == units
    assert "sacnb cannot time Läufer here" in found["warnings"][0]
