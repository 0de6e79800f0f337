"""The peers' released packages, kept apart in `.peers/`. Build it with `python -m benchmarks.peers`.

They are installed without their dependencies, so they run on the same torch as we do, in the same process.
"""

import importlib
import subprocess
import sys
from pathlib import Path
from types import ModuleType

FOLDER = Path(__file__).parents[1] / ".peers"
PEERS = ("skyrl==0.5.0", "verl==0.9.1", "trl==1.20.0", "liger-kernel==0.8.7")
# What the measured modules import beyond this project's own dependencies.
THEIR_IMPORTS = (
    "cloudpickle==3.1.3",
    "codetiming==1.4.0",
    "importlib-metadata==10.2.0",
    "jaxtyping==0.3.11",
    "loguru==0.8.0",
    "msgpack==1.2.4",
    "pyvers==0.2.3",
    "ray==2.61.0",
    "tensordict==0.10.0",
    "zipp==4.1.2",
)
# Their `__init__` files load SkyRL's whole trainer and patch CUDA libraries. The measured function needs neither.
PACKAGES_NOT_INITIALISED = ("skyrl.backends", "skyrl.backends.skyrl_train")


class PeerMissing(Exception):
    """The message says why, for `Row.skipped`."""


def load_peer(module: str) -> ModuleType:
    if FOLDER.is_dir() and str(FOLDER) not in sys.path:
        sys.path.append(str(FOLDER))
        for name in PACKAGES_NOT_INITIALISED:
            sys.modules[name] = ModuleType(name)
            sys.modules[name].__path__ = [str(FOLDER.joinpath(*name.split(".")))]
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise PeerMissing(f"{error}; run `python -m benchmarks.peers`") from error


def install() -> None:
    # SkyRL declares Python 3.12, but the modules measured here run on 3.11.
    options = ["--quiet", "--upgrade", "--no-deps", "--ignore-requires-python", "--target", str(FOLDER)]
    subprocess.run([sys.executable, "-m", "pip", "install", *options, *PEERS, *THEIR_IMPORTS], check=True)
    (FOLDER / ".gitignore").write_text("*\n")


if __name__ == "__main__":
    install()
