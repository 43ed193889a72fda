import sys
from pathlib import Path

if __name__ == "__main__":
    # `python -m` searches the current folder first. If that is a run's, its files must replace no library.
    searched = list(sys.path)
    sys.path[:] = [each for each in searched if each != str(Path.cwd())]
    from widefed.io.folder import holds_a_run

    if not holds_a_run(Path.cwd()):
        sys.path[:] = searched
    from widefed.cli.app import main

    main()
