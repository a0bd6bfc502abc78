import json
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
from configs import CLEAN
from demos import demo_bytes, raw, step
from places import ROOT
from runs import PLAIN

import sacnb
from sacnb.lab import cli
from sacnb.lab.cli import main
from sacnb.optimizations.catalogue import CATALOGUE


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "sac.yaml").write_text(CLEAN, encoding="utf-8")
    (tmp_path / "bad.yaml").write_text(CLEAN.replace("64", "-4"), encoding="utf-8")
    (tmp_path / "timers.json").write_text(json.dumps(PLAIN), encoding="utf-8")
    (tmp_path / "a.demo").write_bytes(demo_bytes([step([raw([n, 1])], [0.5]) for n in range(30)], 1))


@pytest.mark.windows
@pytest.mark.slow
def test_bench_writes_a_result_and_a_plot(tmp_path, capsys):
    words = "bench --config sac.yaml --demo a.demo --hidden-units 8 --with baseline --with jit_script+fork --rounds 3"
    assert main(f"{words} --seconds 0.01 --out r.json --plot r.png --timers timers.json".split()) == 0
    saved = json.loads((tmp_path / "r.json").read_text(encoding="utf-8"))
    assert [variant["name"] for variant in saved["variants"]] == ["baseline", "baseline", "jit_script+fork"]
    for variant in saved["variants"][1:]:
        assert variant["equivalent"] is True
        if variant["disturbed"]:  # CI runs other tests beside this one
            assert (variant["verdict"], variant["speedup"]) == ("withheld", None)
        else:
            assert variant["speedup"] == pytest.approx(sacnb.load_result("r.json").speedup(variant["label"]).estimate)
    assert saved["variants"][0]["peak_memory_mb"] > 100
    assert any(thread.startswith("fork") for _, thread, *_ in saved["variants"][2]["timeline"])
    assert (tmp_path / "r.png").read_bytes().startswith(b"\x89PNG")
    assert "baseline (control)" in capsys.readouterr().out


@pytest.mark.parametrize("lost", ["r.json", "r.png", "r.html", "the pipe"])
def test_one_output_that_fails_costs_no_other(tmp_path, capsys, monkeypatch, result, lost):
    def measure(*arguments, **options):
        (tmp_path / lost).mkdir()  # after the early check
        return result

    monkeypatch.setattr(sacnb, "bench", measure)
    if lost == "the pipe":
        monkeypatch.setattr(cli, "os", mock.Mock())
        monkeypatch.setattr(sys, "stdout", mock.Mock(write=mock.Mock(side_effect=BrokenPipeError)))
    status = main(["bench", "--out", "r.json", "--plot", "r.png", "--report", "r.html"])
    assert all((tmp_path / name).is_file() for name in {"r.json", "r.png", "r.html"} - {lost})
    if lost != "the pipe":
        printed = capsys.readouterr()
        assert status == 2
        assert "The fastest verified variant is fast" in printed.out
        assert lost in printed.err


def test_list_shows_the_whole_catalogue(capsys):
    assert main(["list"]) == 0
    lines = capsys.readouterr().out.splitlines()[1:]
    assert [line.split()[0].split("[")[0].split("=")[0] for line in lines] == list(CATALOGUE)


def words_for_a_missing_file():
    """Each system has its own."""
    with pytest.raises(FileNotFoundError) as missing:
        Path(__file__).with_name("missing").stat()
    return missing.value.strerror


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("bench 3DBal", "did you mean '3DBall'"),
        ("bench --config missing.yaml", f"missing.yaml: {words_for_a_missing_file()}"),
        ("bench --config sac.yaml", "sac.yaml: a config holds no shapes"),
        ("bench --demo sac.yaml", "sac.yaml: this is a trainer config"),
        ("bench --with jit_trace+jit_script", "cannot be combined"),
        ("bench --rounds 1", "rounds must be"),
        ("bench --plot r.bmp", "r.bmp"),
        ("bench --out sac.yaml/r.json", "r.json"),
        ("bench --checkpoint a.demo", "a.demo: this is a recording"),
        ("tune --budget 0", "budget"),
        ("train --num-envs 257", "--num-envs must be from 1 to 256"),
        ("bench results/gone", "results/gone: not a folder"),
        ("bench . --run .", "give one run"),
        ("inspect run.zip", "unpack it"),
        ("inspect nothing.demo", "nothing.demo"),
        ("inspect bad.yaml", "bad.yaml: Läufer: batch_size must be a whole number from 1"),
        ("inspect checkpoint.pt", "checkpoint.pt: this is a checkpoint"),
        ("bench --config Agent.onnx", "Agent.onnx: this is an exported model"),
    ],
)
def test_bad_input_is_one_line_and_status_2(capsys, words, cause):
    assert main(words.split()) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert cause in line


def test_inspecting_needs_no_torch():
    script = (
        "import sys, sacnb.lab.cli as c; c.main(['inspect', 'a.demo', '--json']); assert 'torch' not in sys.modules"
    )
    finished = subprocess.run([sys.executable, "-c", script], capture_output=True, encoding="utf-8", check=True)
    assert json.loads(finished.stdout)["records"] == 30


def test_the_playground_imports_nothing_of_the_link():
    script = "import sys, sacnb; sacnb.Playground; print('sacnb.unity.players' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", script], encoding="utf-8").strip() == "False"


def test_the_front_door_names_the_plugin_and_the_release(capsys):
    for flag in ("--help", "--version"):
        with pytest.raises(SystemExit):
            main([flag])
    printed = capsys.readouterr().out
    project = ROOT / "pyproject.toml"
    assert "sacnb_ppo" in printed
    assert f'version = "{printed.split()[-1]}"' in project.read_text(encoding="utf-8")


@pytest.mark.parametrize(
    ("flags", "warning"),
    [
        ("--agents 3", "--agents has no effect without --mode act"),
        ("--mode act --updates-per-call 3", "--updates-per-call has no effect without --mode update"),
        ("--sequence-length 4", "--sequence-length has no effect without an LSTM"),
    ],
)
def test_a_flag_without_effect_is_named(capsys, monkeypatch, result, flags, warning):
    monkeypatch.setattr(sacnb, "bench", lambda *arguments, **options: result)
    assert main(["bench", *flags.split()]) == 0
    assert warning in capsys.readouterr().err


def test_bench_times_the_configs_optimizations(monkeypatch, result):
    Path("own.yaml").write_text(CLEAN.replace("batch_size: 64", "optimizations: [jit_trace]"), encoding="utf-8")
    monkeypatch.setattr(sacnb, "bench", bench := mock.Mock(return_value=result))
    assert main(["bench", "3DBall", "--config", "own.yaml"]) == 0
    assert bench.call_args.args[1] == ["fast", "jit_trace"]


def test_the_timers_may_be_a_folder_that_holds_only_them(monkeypatch, result, capsys):
    Path("logs").mkdir()
    Path("timers.json").rename("logs/timers.json")
    monkeypatch.setattr(sacnb, "bench", lambda *arguments, **options: result)
    assert main(["bench", "--timers", "logs"]) == 0
    assert "timers.json took" in capsys.readouterr().out
