"""Runs the command as `python -m ppl_bandits.service`."""

from ppl_bandits.service.commands import main

if __name__ == "__main__":
    main()
