"""`neurocl train`, as a script for `accelerate launch`."""

import sys

from neurocl.cli import main

if __name__ == "__main__":
    main(["train", *sys.argv[1:]])
