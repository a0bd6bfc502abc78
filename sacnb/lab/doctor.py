"""`sacnb doctor`: make the plugin's own checks before a long run, without Unity."""

from collections.abc import Iterator
from dataclasses import dataclass
from importlib import import_module, metadata

from sacnb.core.aliases import NamedTexts
from sacnb.core.errors import describe
from sacnb.core.files import PathLike
from sacnb.core.text import version_of
from sacnb.unity.keys import OLDEST_MLAGENTS, UPGRADE_ADVICE

from .readers.config import read_config
from .report import Report, Reported, bullets, paragraph, summary, table
from .stored import installed_versions

PACKAGES = ("mlagents", "mlagents-envs", "torch", "numpy", "numba", "protobuf", "grpcio", "setuptools")
PIP = "Run: python -m pip install"


@dataclass
class Checkup(Reported):
    """The versions, what would train, and the problems, each with the command or the change that mends it."""

    versions: NamedTexts
    problems: list[str]
    behaviors: list[list[str]]

    @property
    def exit_code(self) -> int:
        return 1 if self.problems else 0

    def report(self) -> Report:
        verdict = "would not train here as asked" if self.problems else "is registered, and can train here"
        versions = ", ".join(f"{name} {version}" for name, version in self.versions.items())
        trained = table(self.behaviors and [["behaviour", "loop", "device", "update"], *self.behaviors])
        return Report([summary([f"The plugin {verdict}."]), bullets(self.problems)], [trained, paragraph(versions)])


def _installation_problems(versions: NamedTexts) -> Iterator[str]:
    """Yield what keeps `mlagents-learn` from starting with the plugin."""
    if "mlagents" not in versions:
        yield f"ML-Agents is not installed here. Activate the environment that trains, or add it. {PIP} mlagents==1.1.0"
    elif version_of(versions["mlagents"]) < OLDEST_MLAGENTS:
        yield f"This is ML-Agents {versions['mlagents']}. {UPGRADE_ADVICE} {PIP} mlagents==1.1.0"
    elif version_of(versions.get("protobuf", "")) > (3, 20):
        yield f"ML-Agents' messages do not load with protobuf {versions['protobuf']}. {PIP} protobuf==3.20.3"
    else:
        if not metadata.entry_points(group="mlagents.trainer_type", name="sacnb"):
            yield f"The plugin is not registered. Go to sacnb's folder. {PIP} --no-deps ."
        try:
            import_module("mlagents.trainers.learn")
        except Exception as error:
            package = '"setuptools<80"' if "pkg_resources" in str(error) else "mlagents==1.1.0"
            yield f"ML-Agents does not start ({describe(error)}). {PIP} {package}"


def doctor(config: PathLike | None = None) -> Checkup:
    """Check this environment, and what a run with the config would get. Raise if the config cannot be read."""
    if config:
        read_config(config)
    versions = installed_versions(*PACKAGES)
    if problems := list(_installation_problems(versions)):
        return Checkup(versions, problems, [])
    from sacnb.unity.plugin.dry_run import dry_run

    return Checkup(versions, *dry_run(config))
