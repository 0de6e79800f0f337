"""Brings the packages that a GPU image lacks to a machine with no network.

`download` runs in the project's environment, and takes its versions. `install` runs on the machine. It needs only pip,
and unpacks the wheels that the machine lacks under build/gpu, for PYTHONPATH. Its environment stays as it is.
"""

import argparse
import re
import shutil
import subprocess
import sys
import tomllib
from collections.abc import Iterable
from importlib.metadata import distribution, distributions
from pathlib import Path

ROOT = Path(__file__).parents[1]
# Under any other name than site-packages, dill tries to pickle pyarrow by value, and `datasets` fails.
WHEELS, UNPACKED = ROOT / ".wheels", ROOT / "build" / "gpu" / "site-packages"
# Too large to bring, or bound to the image's own build of torch or transformers.
ON_THE_IMAGE = (
    "torch",
    "triton",
    "transformers",
    "huggingface-hub",
    "accelerate",
    "peft",
    "numpy",
    "pandas",
    "pyarrow",
)
UNUSED = ("wandb", "math-verify")  # nothing in `make gpu` logs to wandb or grades an answer
PEERS = ("liger-kernel==0.8.7",)
# pip matches each exactly.
PLATFORMS = ("manylinux_2_28_x86_64", "manylinux_2_27_x86_64", "manylinux_2_17_x86_64", "manylinux2014_x86_64")


def download(python: str, also: Iterable[str]) -> None:
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    left_out = {*UNUSED, *ON_THE_IMAGE} - set(also)
    needed = _with_requirements([*project["dependencies"], *project["optional-dependencies"]["trl"]], left_out)
    pins = [f"{name}=={distribution(name).version}" for name in sorted(needed)]
    shutil.rmtree(WHEELS, ignore_errors=True)  # two versions of a package would stop `install`
    platforms = [f"--platform={each}" for each in PLATFORMS]
    _pip("download", "--only-binary=:all:", f"--python-version={python}", *platforms, f"--dest={WHEELS}", *pins, *PEERS)
    sizes = [each.stat().st_size for each in WHEELS.iterdir()]
    print(f"{WHEELS} holds {len(sizes)} wheels, {sum(sizes) / 2**20:.0f} MiB")


def install() -> None:
    shutil.rmtree(UNPACKED, ignore_errors=True)
    # Another version will not do: the image's may be older than our wheels require.
    present = tuple(f"{_canonical(each.name).replace('-', '_')}-{each.version}-" for each in distributions())
    if lacking := [each for each in WHEELS.glob("*.whl") if not each.name.lower().startswith(present)]:
        _pip("install", "--no-index", "--no-compile", "--no-cache-dir", f"--target={UNPACKED}", *map(str, lacking))


def _with_requirements(requirements: Iterable[str], left_out: set[str]) -> set[str]:
    """The names of these installed packages, and of all that they require in turn."""
    from packaging.requirements import Requirement

    seen, waiting = set(), list(map(Requirement, requirements))
    while waiting:
        requirement = waiting.pop()
        name = _canonical(requirement.name)
        for extra in {"", *requirement.extras}:
            if name not in left_out and (name, extra) not in seen:
                seen.add((name, extra))
                listed = map(Requirement, distribution(name).requires or ())
                waiting += [each for each in listed if not each.marker or each.marker.evaluate({"extra": extra})]
    return {name for name, _ in seen}


def _canonical(name: str) -> str:
    return re.sub(r"[-_.]+", "-", name).lower()


def _pip(command: str, *arguments: str) -> None:
    quietly = ["--quiet", "--disable-pip-version-check", "--no-deps"]
    subprocess.run([sys.executable, "-m", "pip", command, *quietly, *arguments], check=True)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.wheels", description=__doc__)
    parser.add_argument("command", choices=("download", "install"))
    parser.add_argument("--python", default="3.12", help="the image's version")
    parser.add_argument("--also", nargs="+", default=(), choices=ON_THE_IMAGE, help="what this image lacks too")
    options = parser.parse_args()
    if options.command == "download":
        download(options.python, options.also)
    else:
        install()


if __name__ == "__main__":
    main()
