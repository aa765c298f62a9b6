"""Run or sweep any job from Hydra overrides: the same as `iarap train`."""

from iarap.cli import run_train_script

if __name__ == "__main__":
    run_train_script()
