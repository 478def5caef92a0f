"""How a job's files reach OUT: lock, stage, commit. Datasets, exports and searches all follow this protocol.

1. Lock. One run at a time holds the output's home folder.
2. Stage. The run writes its files below the work folder, where its record lets the same command resume.
3. Commit. The staged files are moved into place, and the listing that names them comes last: a dataset's manifest, an
   export's list or a search's report. So an output is finished exactly when its listing exists.

A file is lmshard's if the listing names it, or the journal in the work folder does. The journal names each file before
it appears, and until it has been removed. No other file is removed or replaced, and every step can be repeated after a
kill.

A kind of output subclasses `Output`, and says which files it lists and where its files go.
"""

import json
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager

import xxhash

from lmshard.errors import LmshardError
from lmshard.format import layout
from lmshard.format.writing import checksum
from lmshard.runner.slurm import cancel_commands, live_jobs, private_folder
from lmshard.runner.workspace import RECORD, RUN_NAME, JobRecord, Workspace, new_run_name, read_record
from lmshard.storage import Location

_JOURNAL = "owned.json"
_HANDOVER_SECONDS = 120  # a continuation job waits for the lock: the driver that submitted it may still be leaving

Checksums = Mapping[str, str | None]  # by file name; None if the name alone shows that the file is lmshard's


class Output(ABC):
    """The files that one job writes. Their names are relative to `root`. Only the lock's holder may change them."""

    whole_folders: tuple[str, ...] = ()  # these hold no file of the user's, and on a disk they vanish in one step
    remedy = "Move it, or choose another -o"  # for a file that is not lmshard's to replace

    def __init__(self, path: Location, root: Location, home: Location, listing: str) -> None:
        """`path` is what -o named. `home` holds the lock and the work folder."""
        self.path = path
        self.root = root
        self.home = home
        self.listing = listing
        self.work = home / layout.WORK

    @abstractmethod
    def listed(self) -> Checksums:
        """The listing and the files that it names. Nothing if there is no listing of lmshard's."""

    @abstractmethod
    def present(self) -> list[str]:
        """All that lies where this output's files go, whoever wrote it."""

    # Lock

    @contextmanager
    def lock(self, continuing: bool = False) -> Iterator[JobRecord | None]:
        """Gives the record of the unfinished run, if there is one. A run is `continuing` in a continuation job."""
        self.path.require_writable()
        if self.path is self.root and self.path.is_file():
            raise LmshardError(f"{self.path} is a file. Give -o a folder.")
        self.home.make_folder()
        try:
            with self.home.locked(timeout=_HANDOVER_SECONDS if continuing else 0):
                record = read_record(self.work)
                if record and not continuing:
                    self._refuse_live_jobs(record)
                yield record
        finally:
            if self.home is not self.root:
                self.home.remove_if_empty()

    def _refuse_live_jobs(self, record: JobRecord) -> None:
        """Slurm's jobs outlive the driver that held the lock."""
        if jobs := live_jobs(self.work / record.run):
            scancel = "; ".join(" ".join(command) for command in cancel_commands(jobs))
            raise LmshardError(
                f"Slurm jobs of an earlier run are still running or queued for {self.path}. Follow them with "
                f"`lmshard status`, or end them with `{scancel}`."
            )

    def other_version(self, remedy: str = "pass --overwrite to start again") -> LmshardError:
        """The refusal to resume what another version of lmshard began, whose work files may mean something else."""
        return LmshardError(
            f"Another version of lmshard began the unfinished run for {self.path}. Finish it with that version, or "
            f"{remedy}."
        )

    # Which files are lmshard's

    def journal(self) -> Checksums:
        try:
            entries = json.loads((self.work / _JOURNAL).read())
        except (FileNotFoundError, NotADirectoryError):
            return {}
        return dict((entry, None) if isinstance(entry, str) else entry for entry in entries)

    def _write_journal(self, files: Checksums) -> None:
        entries = [[name, expected] if expected else name for name, expected in files.items()]
        self.work.make_folder()
        (self.work / _JOURNAL).write(json.dumps(entries).encode())

    def owned(self) -> Checksums:
        return {**self.journal(), **self.listed()}

    def refuse_unknown_files(self) -> None:
        owned = self.owned()
        for name in self.present():
            if name not in owned:
                raise LmshardError(
                    f"{self.root / name} is in the way: lmshard did not write it, or the list of what it wrote has "
                    f"changed since. {self.remedy}."
                )

    def refuse_changed_files(self) -> None:
        """Reads each file whose checksum is known."""
        owned = self.owned()
        for name in filter(owned.get, self.present()):
            file = self.root / name
            info = file.info()  # an empty file holds nothing to lose, and is what a failed copy in a store leaves
            if info is None or (info.size and checksum(file) != owned[name]):
                raise LmshardError(f"{file} has changed since lmshard wrote it. {self.remedy}.")

    def reserve(self, files: Checksums | None = None) -> None:
        """Put all of lmshard's files in the journal, with these that are about to appear."""
        self.refuse_unknown_files()
        self._write_journal({**self.owned(), **(files or {})})

    # Stage

    def start(self) -> JobRecord:
        """The record of a new run, in place of any unfinished one."""
        self.remove_run()
        self.work.make_folder()
        return JobRecord.fresh()

    def remove_run(self) -> None:
        """Leaves the journal. What a straggler on another node writes afterwards, the next run removes."""
        (self.work / RECORD).remove()
        for name in filter(RUN_NAME.fullmatch, self.work.names()):
            (self.work / name).remove_tree()
            if self.work.is_remote:
                private_folder(self.work / name).remove_tree()
        self.work.remove_unfinished()
        self.work.remove_if_empty()

    # Commit

    def discard(self) -> None:
        """Remove the output's files, the listing first."""
        self.reserve()
        (self.root / self.listing).remove()
        if not self.root.is_remote:
            for folder in self.whole_folders:
                if (self.root / folder).is_folder():
                    self._move_aside(self.root / folder).remove_tree()
        self.remove_files(self.present())
        self._write_journal({})

    def remove_files(self, names: list[str]) -> None:
        """In this order, with the folders that they leave empty."""
        self.root.remove_files(names)
        for folder in filter(None, _by_folder(names)):
            (self.root / folder).flush()  # or a power cut could bring them back, and not the journal
            (self.root / folder).remove_if_empty()
        self.root.flush()

    def commit(
        self,
        workspace: Workspace,
        staged: Mapping[str, Location],
        checksums: Checksums,
        listing: bytes,
        superseded: Sequence[str] = (),
    ) -> None:
        """Give the `staged` files their names, folder by folder in the order given. Then write the listing.

        The `superseded` files, which only the old listing named, go last.
        """
        self.reserve({**dict.fromkeys(staged), **checksums, self.listing: xxhash.xxh3_128_hexdigest(listing)})
        for folder, names in _by_folder(staged).items():
            if folder:
                (self.root / folder).remove_if_empty()
            if folder and not self.root.is_remote and not (self.root / folder).exists():
                assembly = workspace.folder / "assembly"  # where a new folder is filled, so that it appears whole
                _move_files(staged, names, assembly, folder)
                (assembly / folder).move_to(self.root / folder)
            else:
                _move_files(staged, names, self.root, folder)
        self.root.flush()
        self._write_whole(workspace, self.listing, [listing])
        self.root.flush()
        if superseded:
            self.remove_files(list(superseded))
        self.clean_up()

    def commit_folder(self, staged: Location, listing: bytes) -> None:
        """In place of `discard` and `commit`, where `root` holds only lmshard's files and can be renamed."""
        (staged / self.listing).write(listing)
        for name in staged.names():
            if (staged / name).is_folder():
                (staged / name).flush()
        staged.flush()
        if self.root.names():
            self._move_aside(self.root)
        staged.move_to(self.root)
        self.root.parent.flush()
        self.clean_up()

    def clean_up(self) -> None:
        """Remove the work folder. Call when the listing names every file of lmshard's."""
        (self.work / RECORD).remove()
        (self.work / _JOURNAL).remove()
        self.remove_run()

    def _move_aside(self, folder: Location) -> Location:
        """Under a run's kind of name, so that `remove_run` finds it after a kill."""
        aside = self.work / new_run_name()
        folder.move_to(aside)
        return aside

    def _write_whole(self, workspace: Workspace, name: str, chunks: Iterable[bytes]) -> None:
        """By way of the work folder on a disk, where a kill would leave a temporary file in OUT."""
        target = self.root / name
        staged = target if target.is_remote else workspace.finished / target.name
        with staged.writing() as file:
            file.writelines(chunks)
        if staged is not target:
            target.parent.make_folder()
            staged.move_to(target)


def _by_folder(names: Iterable[str]) -> dict[str, list[str]]:
    folders: dict[str, list[str]] = {}
    for name in names:
        folders.setdefault(name.rpartition("/")[0], []).append(name)
    return folders


def _move_files(staged: Mapping[str, Location], names: list[str], root: Location, folder: str) -> None:
    """Move these files of one folder to their names below `root`, unless an earlier attempt did."""

    def move(name: str) -> None:
        source, target = staged[name], root / name
        if not target.is_file() or source.is_file():  # in a store, a copy is whole only once its source is gone
            source.move_to(target)

    (root / folder).make_folder()
    root.map_concurrently(move, names)
    (root / folder).flush()
