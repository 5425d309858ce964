"""`python -m layerwise`, which is how torchrun starts it."""

from layerwise.launch.commands.cli import main

if __name__ == "__main__":
    main()
