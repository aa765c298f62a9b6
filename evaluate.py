"""Compare results: `evaluate.py PATH... -o DIR` as `iarap evaluate`, or `evaluate.py paths=[...] out=DIR`."""

from iarap.cli import run_evaluate_script

if __name__ == "__main__":
    run_evaluate_script()
