"""The program that one element of a job array runs."""

import os
import sys
from pathlib import Path

import msgspec

from lmshard.errors import LmshardError
from lmshard.format.atomic import write_file
from lmshard.runner.executors.cpus import usable_cpus
from lmshard.runner.executors.local import LocalExecutor, WorkerDied
from lmshard.runner.task import FAILED, SCRATCH, Task


def main(files: Path, element: str) -> None:
    tasks = msgspec.msgpack.decode((files / f"{element}.tasks").read_bytes(), type=list[Task])
    try:
        for outcome in LocalExecutor(usable_cpus()).run(tasks):
            if outcome:
                print("done", outcome[0].name, flush=True)
    except WorkerDied as error:  # worth another attempt
        sys.exit(str(error))
    except LmshardError as error:
        write_file(files.parent / FAILED / element, str(error).encode(errors="replace"), files.parent / SCRATCH)
        sys.exit(str(error))


if __name__ == "__main__":
    main(Path(sys.argv[1]), os.environ["SLURM_ARRAY_TASK_ID"])
