"""`accelerate launch train.py --help`. Installed, the same program is `accelerate launch -m trainers`."""

from trainers.cli import run

if __name__ == "__main__":
    run()
