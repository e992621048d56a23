"""What `python -m swarmgate` and the PyInstaller binary run."""

import multiprocessing

if __name__ == "__main__":
    multiprocessing.freeze_support()  # In the binary, multiprocessing's children start here too.
    from swarmgate.cli import main

    main()
