"""`python MaxText/generate_param_only_checkpoint.py CONFIG key=value...`"""

import sys
from pathlib import Path

if __name__ == "__main__":
    if not __package__:  # Our folders must not shadow other libraries' modules.
        sys.path[0] = str(Path(__file__).resolve().parents[1])
    from MaxText.cli import main

    sys.exit(main(["generate_param_only_checkpoint", *sys.argv[1:]]))
