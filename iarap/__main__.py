"""The entry point of `python -m iarap`."""

from iarap.cli import main

if __name__ == "__main__":
    main()
