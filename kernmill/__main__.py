"""`python -m kernmill` is the `kernmill` command."""

from kernmill.cli import main

if __name__ == "__main__":
    main()
