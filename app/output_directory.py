"""The output directory of a command, which is validated before any work starts."""

from collections.abc import Collection, Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fairveil.repetition.comparison import format_comparison
from fairveil.reporting import terminal
from fairveil.reporting.document import Block
from fairveil.simulation.results.io import (
    check_output_directory,
    create_free_directory,
    find_free_directory,
)

if TYPE_CHECKING:
    from fairveil.simulation.execution.job_store import JobStore

RESULTS_DIRECTORY = Path("results")
MAX_SUMMARY_LINES, TRUNCATION_HINT = 43, "the full tables: --full."


class OutputDirectory:
    """The directory `out`, or else the first unused one called `name` under `results`.

    `files` are the names that will be written, and the last of them is the JSON record. A sweep
    that repeats the result in `original` neither resumes nor replaces it without `overwrite`.
    """

    def __init__(
        self,
        out: Path | None,
        name: str,
        files: Collection[str],
        overwrite: bool,
        original: Path | None = None,
    ) -> None:
        self._original = original.resolve() if original else None
        self._path, self._name, self._file_names, self._overwrite = out, name, files, overwrite
        self._job_store: JobStore | None = None
        self._record_name = [*files][-1]

    def check_writable(self) -> OutputDirectory:
        """Raise `InputError` unless the files may be written, and return this object."""
        check_output_directory(self._find_directory(), self._file_names, self._overwrite)
        return self

    def open_job_store(self, fingerprint: str) -> JobStore:
        """Return the job store for `fingerprint`, preferring a directory that already has it."""
        from fairveil.simulation.execution.job_store import JobStore

        candidates = [self._path] if self._path else sorted(RESULTS_DIRECTORY.glob("*"))
        resumable = [
            directory
            for directory in candidates
            if JobStore(directory, fingerprint).path.exists()
            and directory.resolve() != self._original
        ]
        self._path = resumable[0] if resumable else self._reserve_directory()
        self._job_store = JobStore(self._path, fingerprint)
        # A partial result that this sweep wrote may be replaced without `overwrite`.
        if self._path.resolve() != self._original:
            self._overwrite |= self._job_store.has_written(self._path / self._record_name)
        self.check_writable()
        return self._job_store

    def save_result(self, result: Any) -> Path:
        """Save `result` and return its directory. Keep the stored jobs only if a cell failed."""
        directory = self._reserve_directory()
        result.save(directory, overwrite=self._overwrite)
        if self._job_store and result.failures:
            self._job_store.mark_written(directory / self._record_name)
        elif self._job_store:
            self._job_store.delete_files()
        return directory

    def save_and_print(self, result: Any, summary: Iterable[Block], is_full: bool) -> None:
        """Save `result` and print `summary`, which is truncated to one screen unless `is_full`."""
        try:
            directory = self.save_result(result)
        finally:
            # The summary is printed even if saving fails, for example on a full disk.
            terminal.print_blocks(summary) if is_full else terminal.print_blocks(
                summary, MAX_SUMMARY_LINES, TRUNCATION_HINT
            )
        for line in format_comparison(result.record):
            print(line)
        print(f"Wrote {directory / 'report.html'}, with its tables beside it.")

    def _find_directory(self) -> Path:
        """Return the directory that would be used, without creating it."""
        return self._path or find_free_directory(RESULTS_DIRECTORY, self._name)

    def _reserve_directory(self) -> Path:
        """Return the directory. Create a default one, so that no concurrent command takes it."""
        return self._path or create_free_directory(RESULTS_DIRECTORY, self._name)
