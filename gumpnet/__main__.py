"""The entry point of `python -m gumpnet`."""

from gumpnet.cli.app import main

if __name__ == "__main__":
    main()
