"""Entry point of `python -m spectre`."""

from spectre.cli.main import main

if __name__ == "__main__":
    main()
