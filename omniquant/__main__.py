"""Entry point of ``python -m omniquant``, for when the ``omniquant`` script is not on ``PATH``."""

from omniquant.cli import main

if __name__ == "__main__":
    main()
