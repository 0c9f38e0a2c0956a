"""`python -m softmax_lab` is the same as `softmax-lab`."""

from softmax_lab.cli.main import main

if __name__ == "__main__":
    main()
