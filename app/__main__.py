"""The entry point of `python -m fairveil`, which equals the `fairveil` command."""

from fairveil.cli import main

main()
