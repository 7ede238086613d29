"""A run's saved progress, which has one file for each finished step of the run.

Attacks plan only from the outcomes so far, so entering the same outcomes again brings any attack back to
where it was. No attack has to save its own state. If the attack asks for another step than the saved
one, as after an upgrade, the remaining files are set aside, and only their witnesses are kept.

The files lie in `progress/`, which is deleted once the finished report is saved. This is format 3. Of
formats 1 and 2, and of a run by an earlier version of its attack, only the witnesses are kept. Each file
is a NumPy `.npz` without pickles, which is written whole and then renamed. Its `header` is JSON, stored as
bytes, with the `format_version`, and as `settings` the run's description, which must match for it to resume.

- `step-NNNNNN.npz` is one finished step. It holds the step's `title`, the images `chosen` for it, a hash
  of its `plan`, its `seconds`, and parts named `0/...`, `1/...` and so on. Each part counts its passes in
  `bill`. The first steps are the clean pass and the gradient check, and the others are the attack's
  rounds, whose parts are `engine.rounds.Outcome` values with the witnesses.
- `cohort-NNNNNN-HASH.npz` is one thread's search within an unfinished step. It holds the outcome of its
  tries so far and, unless they have finished, their state.
- `earlier-NNNNNN-....npz` is one of those files that no longer fitted the plan at step NNNNNN, or
  that came after a step which was deleted.
"""

import hashlib
import time
import zipfile
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from a3jax.core.errors import InputError
from a3jax.core.settings import as_data, digest_of
from a3jax.engine import archive
from a3jax.engine.archive import Arrays
from a3jax.engine.batches import BatchSizes
from a3jax.engine.hosts import Hosts
from a3jax.engine.rounds import Round
from a3jax.output import folders
from a3jax.output.folders import Folder

FORMAT_VERSION = 3
FOLDER = "progress"
CLEAN_PASS = "clean pass"  # the title of the first step
_ALL_FILES = ("step-*.npz", "earlier-*.npz", "cohort-*.npz")


class Step(NamedTuple):
    """What a step is asked to do. A saved step is replayed only if all of this is the same."""

    title: str
    chosen: np.ndarray  # the ids of its images
    plan: str = ""  # a hash of its kernels and targets

    @classmethod
    def of(cls, round_: Round, eps: float) -> "Step":
        plan = digest_of(as_data([(len(group.ids), group.kernels) for group in round_.tries])).encode()
        return cls(f"{round_.attack} {round_.restart} at {eps!r}", round_.ids, _digest(plan, round_.targets))

    @property
    def identity(self) -> list[str]:
        return [str(self.title), str(self.plan), _digest(b"", self.chosen)]


class SavedRun(NamedTuple):
    format_version: int
    settings: dict[str, Any]
    clean_pass: list[Arrays]  # its parts, or none if that step was deleted


class Journal:
    """Saves and replays a run's steps, if it has a folder.

    The leading host saves the finished steps, and each host saves its own searches within the current one.
    """

    def __init__(
        self,
        out_dir: Folder | None = None,
        settings: Mapping[str, Any] | None = None,
        hosts: Hosts | None = None,
    ) -> None:
        self._out_dir, self._hosts = out_dir, hosts or Hosts(together=False)
        self._settings = archive.to_json(archive.from_json(settings or {}))  # as they will be read back
        self.keeps = self.replaying = self._may_hold_earlier = out_dir is not None
        self._position, self._timed_at = 0, time.perf_counter()
        self._asked: list[str] = []  # the step in progress, to which a saved search must belong
        self._saved: Arrays = {}  # what the folder holds for that step
        self._searches: set[Folder] = set()
        self._handed_over: set[str] = set()
        self.seconds = 0.0  # the time that the steps so far took, in whichever process did them
        self.replayed_seconds = 0.0  # the part of that in earlier processes

    def entry(self, step: Step, work: Callable[[], Arrays]) -> Arrays:
        """Reads the next step's results if they are saved, and else gets them from `work` and saves them."""
        self._look_up(step)
        if entry := self._saved:
            self.replayed_seconds += float(entry["seconds"])
        else:
            entry = work() | {name: np.asarray(value) for name, value in step._asdict().items()}
            entry["seconds"] = np.asarray(time.perf_counter() - self._timed_at)
            if self.keeps:
                self._write_step(entry)
        self.seconds += float(entry["seconds"])
        self._position, self._saved, self._timed_at = self._position + 1, {}, time.perf_counter()
        return entry

    def may_hold_earlier_witnesses(self, step: Step) -> bool:
        """Whether the leading host should ask for `earlier_witnesses` before this step. All hosts agree."""
        self._look_up(step)
        may_hold, self._may_hold_earlier = self._may_hold_earlier, self.replaying
        return may_hold

    def earlier_witnesses(self) -> Iterator[tuple[str, np.ndarray, np.ndarray]]:
        """Yields an attack's name, image ids and witnesses from each set-aside file that is not yet read."""
        for path in _files(self._out_dir, "earlier-*.npz"):
            if _position_of(path) <= self._position and path.name not in self._handed_over:
                self._handed_over.add(path.name)
                entry = _read(path)[1]
                attack = str(entry.get("title", "")).rsplit(" ", 3)[0]
                for part in archive.unnest(entry) or [entry]:  # of a step, or of a search
                    if len(part.get("witnesses", ())):
                        ids = part["ids"]
                        has_witness = np.isin(ids, part["worse"]) if "worse" in part else part["has_witness"]
                        yield attack, ids[has_witness], part["witnesses"]

    def read_search(self, numbers: np.ndarray, sizes: BatchSizes) -> Arrays:
        if not self.keeps or not (path := self._search_path(numbers, sizes)).exists():
            return {}
        self._searches.add(path)
        return _read(path)[1]

    def write_search(self, numbers: np.ndarray, sizes: BatchSizes, state: Arrays) -> None:
        self._searches.add(path := self._search_path(numbers, sizes))
        self._write(path, state)

    def _path(self, kind: str, suffix: str = "") -> Folder:
        assert self._out_dir is not None
        return self._out_dir / FOLDER / f"{kind}-{self._position:06d}{suffix}.npz"

    def _search_path(self, numbers: np.ndarray, sizes: BatchSizes) -> Folder:
        layout = archive.from_json([self._settings, self._asked, sizes.large, sizes.small])
        return self._path("cohort", f"-{_digest(layout.tobytes(), numbers)[:16]}")

    def _look_up(self, step: Step) -> None:
        """Reads the next saved step. If that is another one, the replay ends and the rest is set aside."""
        self._asked = step.identity
        if self.replaying and not self._saved:
            self._saved = self._hosts.from_leader(self._read_step)
        if self._saved and Step._make(self._saved[name] for name in Step._fields).identity != self._asked:
            self._saved, self._may_hold_earlier = {}, True
            if self._hosts.leads:
                set_aside(self._out_dir, self._position)
        self.replaying = bool(self._saved)

    def _read_step(self) -> Arrays:
        if (path := self._path("step")).exists():
            return _read(path)[1]
        # Steps after a deleted one are set aside, as they may not follow from the one that takes its place.
        later = [path for path in _files(self._out_dir) if _position_of(path) > self._position]
        # So are searches with other settings, as a search can't be continued on other hardware.
        searches = _files(self._out_dir, self._path("cohort", "-*").name)
        foreign = [path for path in searches if _read(path)[0]["settings"] != self._settings]
        _rename_as_earlier(later + foreign, self._position)
        return {}

    def _write_step(self, entry: Arrays) -> None:
        if self._hosts.leads:
            self._write(self._path("step"), entry)
        while self._searches:
            self._searches.pop().unlink(missing_ok=True)

    def _write(self, path: Folder, arrays: Mapping[str, Any]) -> None:
        header = archive.from_json({"format_version": FORMAT_VERSION, "settings": self._settings})
        folders.confirm_lock(path)
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            with folders.replacing(path) as file:
                np.savez(file, header=header, **arrays)
        except OSError as error:
            raise InputError(
                f"Progress can't be saved in {path.parent}: {error.strerror or error}. What was saved before "
                "is intact. Mend that, and run the same command to resume."
            ) from error


def saved_run(out_dir: Folder) -> SavedRun | None:
    """The run whose progress the folder holds."""
    paths = [path for pattern in _ALL_FILES for path in _files(out_dir, pattern)]
    if not paths:
        return None
    header, entry = _read(paths[0])
    if entry.get("title") != CLEAN_PASS:
        first_steps = [path for path in paths if "step-000000" in path.name]
        entry = _read(first_steps[0])[1] if first_steps else {}
    return SavedRun(header["format_version"], header["settings"], archive.unnest(entry))


def holds_progress(out_dir: Folder) -> bool:
    return bool(_files(out_dir))


def set_aside(out_dir: Folder, position: int) -> None:
    """Renames the files from this step on, so that they are never replayed and their witnesses are kept."""
    _rename_as_earlier([path for path in _files(out_dir) if _position_of(path) >= position], position)


def discard(out_dir: Folder) -> None:
    """Deletes the journal's files, and no others."""
    folders.confirm_lock(folder := out_dir / FOLDER)
    for path in reversed(_files(out_dir, "step-*.npz*", "cohort-*.npz*", "earlier-*.npz")):
        path.unlink(missing_ok=True)
    if folder.exists() and not any(folder.iterdir()):
        folder.rmdir()


def _rename_as_earlier(paths: list[Folder], position: int) -> None:
    # The last goes first. If the process is killed midway, the step that didn't match then starts this again.
    for path in sorted(paths, key=lambda path: (-_position_of(path), path.name.startswith("step"))):
        folders.confirm_lock(path)
        is_renamed = path.name.startswith("earlier")
        rest = path.stem.split("-", 2)[2] if is_renamed else f"{path.stem}-{time.time_ns():x}"
        if (name := f"earlier-{position:06d}-{rest}.npz") != path.name:
            path.replace(path.with_name(name))


def _digest(text: bytes, integers: np.ndarray) -> str:
    return hashlib.sha256(text + integers.astype("<i8").tobytes()).hexdigest()


def _position_of(path: Folder) -> int:
    number = path.stem.split("-")[1]
    return int(number) if number.isdecimal() else -1


def _files(out_dir: Folder, *patterns: str) -> list[Folder]:
    """The files in `progress/` that match a pattern. With no pattern, all of the journal's files."""
    # Not `glob`, which would take brackets in the folder's own name for a pattern.
    paths = folder.iterdir() if (folder := out_dir / FOLDER).exists() else ()
    return sorted(path for path in paths if any(map(path.match, patterns or _ALL_FILES)))


def _read(path: Folder) -> tuple[dict[str, Any], Arrays]:
    """A file's header and its arrays."""
    try:
        arrays = archive.unpack(path.read_bytes())
        header = archive.to_json(arrays.pop("header"))
        version, _ = header["format_version"], header["settings"]
    except folders.StoreError:
        raise
    except (OSError, ValueError, KeyError, TypeError, EOFError, RuntimeError, zipfile.BadZipFile) as error:
        raise InputError(
            f"The saved state {path} is damaged ({type(error).__name__}: {error}). Delete that file, and the "
            "same command resumes the run with the witnesses of all the others."
        ) from error
    if version not in range(1, FORMAT_VERSION + 1):
        raise InputError(
            f"{path} has format {version!r}, and this a3jax reads up to {FORMAT_VERSION}. Upgrade a3jax."
        )
    return header, arrays
