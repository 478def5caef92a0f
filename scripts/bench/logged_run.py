"""logged_run LOG ARGUMENTS: the command line, with a line in LOG for the start and end of each task of a worker."""

import json
import sys
import time
from typing import Any

from lmshard.runner.process import configure_libraries


def main(log: str) -> None:
    configure_libraries()
    from lmshard import cli
    from lmshard.runner import local

    run_task = local.run_task

    def logged(task: Any) -> bytes | None:
        start = time.time()
        receipt = run_task(task)
        with open(log, "a") as file:
            print(json.dumps([task.stage, start, time.time()]), file=file)
        return receipt

    local.run_task = logged
    cli.main()


if __name__ == "__main__":
    main(sys.argv.pop(1))
