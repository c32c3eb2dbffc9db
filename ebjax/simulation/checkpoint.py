"""A study's finished replicates on disk, in the formats that docs/simulation.md describes.

Every file appears whole or not at all, and `study.json` names a cell before any of its replicates is saved.
Processes may share a folder: they take turns to add their cells, and a cell never changes its number.
"""

import json
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
lazy from filelock import FileLock

from ebjax.errors import DataError
from ebjax.files import atomically
from ebjax.inference.intervals import Evidence
from ebjax.runtime.machine import Vector
from ebjax.simulation.cells import Cell, spelt
from ebjax.simulation.planner import Planner, Provenance, marked_runs
from ebjax.simulation.study import FIELDS, CellRecord, Description, Study

FORMAT = 2
_CHUNK = re.compile(r"(\d+)-(\d+)-(\d+)(?:\.(\w+))?\.npy")
_SAMPLED = 64  # replicates at each end of a cell, which are checked after an upgrade


@dataclass
class Checkpoint:
    folder: Path
    stored: Description  # of every cell that the folder has held
    # By cell, as `spelt`: the last code that was known to give its saved numbers.
    confirmed: dict[str, Provenance] = field(default_factory=dict)
    # Cells to recompute when they next run: their files have, or may yet gain, other code's intervals or format.
    outdated: set[str] = field(default_factory=set)
    _places: dict[str, int] = field(init=False)  # by cell: its place in `stored`, which numbers its files

    def __post_init__(self) -> None:
        self._places = {spelt(cell.values): place for place, cell in enumerate(self.stored.cells)}

    @classmethod
    def read(cls, folder: str | os.PathLike[str]) -> Checkpoint:
        try:
            manifest = json.loads((Path(folder) / "study.json").read_text(encoding="utf-8"))
            if (version := manifest["format"]) not in (1, FORMAT):
                raise DataError(
                    f"{folder} has checkpoint format {version}, and this ebjax reads up to {FORMAT}. Upgrade it."
                )
            manifest = _from_format_1(manifest) if version == 1 else manifest
            cells = [CellRecord(**cell) for cell in manifest["cells"]]
            outcomes = list(map(tuple, manifest["outcomes"]))
            stored = Description(cells, outcomes, manifest["logged"], manifest["seed"], manifest["level"])
            confirmed = {cell: Provenance(**by) for cell, by in manifest.get("confirmed", {}).items()}
            return cls(Path(folder), stored, confirmed, set(manifest.get("outdated", ())))
        except (OSError, json.JSONDecodeError, KeyError, TypeError) as error:
            raise DataError(f"{folder} is not a readable checkpoint: {error}") from None

    @classmethod
    def open(cls, path: str | os.PathLike[str], study: Description, planner: Planner) -> Checkpoint:
        """Start a checkpoint, or confirm that the one there is of this study and add what is new to it."""
        folder = Path(path)
        self = cls._of_study(folder, study)
        # This traces every cell of the folder, so it comes before the lock is held.
        if not self._in_doubt(study, planner) and self._has_all_of(study):
            return self  # with nothing written, so that a finished study opens from a read-only folder
        with _naming_failures(folder):
            folder.mkdir(parents=True, exist_ok=True)
            turn = FileLock(folder / ".lock").acquire()
        with turn:
            self = cls._of_study(folder, study)  # which another process may have added to
            self._confirm(study, planner)
            self._add(study)
            self.confirmed = {spelt(cell): planner.plan(cell).provenance for cell in self.cells}
            self._write_manifest()
        return self

    @classmethod
    def _of_study(cls, folder: Path, study: Description) -> Checkpoint:
        """What the folder holds, if it describes the same study."""
        # Looked for first: another process writes `study.json` before them.
        has_chunks = any(_CHUNK.fullmatch(file.name) for file in folder.glob("*.npy"))
        if not (folder / "study.json").exists():
            if has_chunks or folder.is_file():
                raise DataError(f"{folder} exists and is not a checkpoint. Choose a new folder.")
            return cls(folder, study._replace(cells=[]))
        self = cls.read(folder)
        if (self.stored.outcomes, self.stored.logged) != (study.outcomes, study.logged):
            raise self._refusal("its estimators or outcomes differ")
        for name in "seed", "level":
            if getattr(self.stored, name) != getattr(study, name):
                raise self._refusal(f"it has another {name}")
        for cell in study.cells:
            saved = self._record(cell.values) or cell
            if (saved.truth, saved.variances) != (cell.truth, cell.variances):
                raise self._refusal("its truth or its variances differ")
        return self

    @property
    def cells(self) -> list[Cell]:
        return [record.values for record in self.stored.cells]

    def _has_all_of(self, study: Description) -> bool:
        for cell in study.cells:
            saved = self._record(cell.values)
            if saved is None or saved.replicates < cell.replicates:
                return False
        return True

    def _in_doubt(self, study: Description, planner: Planner) -> list[Cell]:
        """The cells that other code saved, in today's grid or not; and the outdated cells that are in it."""
        to_renew = self.outdated & {spelt(cell.values) for cell in study.cells}
        found = []
        for cell in self.cells:
            key = spelt(cell)
            try:
                provenance = planner.plan(cell).provenance
            except DataError as error:
                raise self._refusal(f"this code cannot run its cell {key}") from error
            if self.confirmed.get(key) != provenance or key in to_renew:
                found.append(cell)
        return found

    def _confirm(self, study: Description, planner: Planner) -> None:
        """Cells in doubt must prove that today's code gives their numbers. Nothing is saved unless all do."""
        in_grid = {spelt(cell.values) for cell in study.cells}
        cells = self._to_recompute(study, planner)
        results, done = self.load(cells)
        for cell, marks in zip(cells, done, strict=True):
            if self._is_edited(cell, planner) and not marks.any() and spelt(cell) not in in_grid:
                raise DataError(
                    f"Other code began the cell {spelt(cell)} of {self.folder}, and may be about to save it. If that "
                    "run is over, and this is the same study, run it once with that cell in the grid."
                )

        with_other_limits = set()
        for span, found in planner.stream(cells, done, "Checking"):
            saved = results[span.job][span.first : span.first + span.size]
            if not _agree(found, saved, ["value", "se", "truth"]):
                raise self._refusal("draw or an estimator now gives other numbers")
            if not _agree(found, saved, ["low", "high"]):
                with_other_limits.add(span.job)
            saved[:] = found

        # A cell outside the grid keeps its files' names if it can, since another process may be adding to them.
        for job, cell in enumerate(cells):
            key = spelt(cell)
            record = self.stored.cells[self._places[key]]
            is_format_1 = not record.code
            limits_differ = job in with_other_limits
            if key in in_grid or (limits_differ and self._is_edited(cell, planner)):
                self.outdated.discard(key)
                self._put(record._replace(code=planner.plan(cell).provenance.code))
                for first, last in marked_runs(done[job]):
                    self.save(cell, first, results[job][first:last])
            elif limits_differ or is_format_1 or not done[job].all():
                self.outdated.add(key)

    def _to_recompute(self, study: Description, planner: Planner) -> list[Cell]:
        """An edit of the user's may touch one replicate in a million. If only ebjax is new, a sample may do."""
        in_full = []
        by_sample = []
        for cell in self._in_doubt(study, planner):
            if self._has_same_source(cell, planner) and spelt(cell) not in self.outdated:
                by_sample.append(cell)
            else:
                in_full.append(cell)
        return in_full + self._failing_a_sample(by_sample, planner)

    def _is_edited(self, cell: Cell, planner: Planner) -> bool:
        """A cell from a release that kept no digest of the user's code is neither edited nor known to be the same."""
        return spelt(cell) in self.confirmed and not self._has_same_source(cell, planner)

    def _has_same_source(self, cell: Cell, planner: Planner) -> bool:
        before = self.confirmed.get(spelt(cell))
        return before is not None and before.source == planner.plan(cell).provenance.source

    def _failing_a_sample(self, cells: list[Cell], planner: Planner) -> list[Cell]:
        saved, sampled = self.load(cells)
        for marks in sampled:
            marks[np.flatnonzero(marks)[_SAMPLED:-_SAMPLED]] = False
        failing = set()
        for span, found in planner.stream(cells, sampled, "Checking"):
            results = saved[span.job][span.first : span.first + span.size]
            if not _agree(found, results, ["value", "se", "truth", "low", "high"]):
                failing.add(span.job)
        return [cells[place] for place in sorted(failing)]

    def _add(self, study: Description) -> None:
        for cell in study.cells:
            saved = self._record(cell.values) or cell
            self._put(saved._replace(replicates=max(saved.replicates, cell.replicates)))

    def _record(self, cell: Cell) -> CellRecord | None:
        place = self._places.get(spelt(cell))
        return None if place is None else self.stored.cells[place]

    def _put(self, record: CellRecord) -> None:
        """In its cell's place, or else last."""
        place = self._places.setdefault(spelt(record.values), len(self.stored.cells))
        self.stored.cells[place : place + 1] = [record]

    def _write_manifest(self) -> None:
        manifest = {
            "format": FORMAT,
            **self.stored._asdict(),
            "cells": [cell._asdict() for cell in self.stored.cells],
            "outdated": sorted(self.outdated),
            "confirmed": {cell: by._asdict() for cell, by in self.confirmed.items()},
        }
        with _naming_failures(path := self.folder / "study.json"), atomically(path) as scratch:
            scratch.write_text(json.dumps(manifest, indent=1), encoding="utf-8")

    def _refusal(self, difference: str) -> DataError:
        return DataError(
            f"The checkpoint {self.folder} is of a different study: {difference}. Choose a new folder. "
            "load_study still opens this one."
        )

    def save(self, cell: Cell, first: int, results: Vector) -> None:
        place = self._places[spelt(cell)]
        path = self.folder / f"{place}-{first}-{len(results)}.{self.stored.cells[place].code}.npy"
        with _naming_failures(path), atomically(path) as scratch:
            np.save(scratch, results)

    def load(self, cells: Sequence[Cell], replicates: int | None = None) -> tuple[list[Vector], list[Vector]]:
        """The first `replicates` of these cells, or all, and which are done. Those in a damaged file are not."""
        places = [self._places[spelt(cell)] for cell in cells]
        records = [self.stored.cells[place] for place in places]
        records = [record._replace(replicates=replicates or record.replicates) for record in records]
        results, done = self.stored._replace(cells=records).empty()
        wanted = {(place, self.stored.cells[place].code): position for position, place in enumerate(places)}
        for path in sorted(self.folder.glob("*.npy")):
            name = _CHUNK.fullmatch(path.name)
            if name is None or (position := wanted.get((int(name[1]), name[4] or ""))) is None:
                continue
            rows = slice(int(name[2]), int(name[2]) + int(name[3]))
            with suppress(ValueError, EOFError, FileNotFoundError):
                block = np.load(path).reshape(int(name[3]), len(self.stored.outcomes), -1)
                block = block if name[4] else _widened(block)
                results[position][rows] = block[: len(results[position][rows])]
                done[position][rows] = True
        return results, done


def _agree(found: Vector, saved: Vector, names: list[str]) -> bool:
    """In these `FIELDS`, to within what another device's rounding of a float32 draw can do."""
    fields = [FIELDS.index(name) for name in names]
    allowed = 1e-4 * np.nan_to_num(saved[..., [FIELDS.index("se")]])
    return bool(np.isclose(found[..., fields], saved[..., fields], 1e-4, allowed, equal_nan=True).all())


@contextmanager
def _naming_failures(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise DataError(
            f"Cannot write {path}: {error.strerror or error}. What was saved before is safe: "
            "mend that, and run the study again to resume."
        ) from error


def _from_format_1(old: dict[str, Any]) -> dict[str, Any]:
    cells = [
        {
            "values": values,
            "variances": variances,
            "truth": truth * len(old["estimators"]),
            "replicates": old["replicates"],
            "code": "",
        }
        for values, variances, truth in zip(old["cells"], old["variances"], old["truth"], strict=True)
    ]
    outcomes = [(estimator, outcome) for estimator in old["estimators"] for outcome in old["outcomes"]]
    return {"cells": cells, "outcomes": outcomes, "logged": [], "seed": old["seed"], "level": 0.95}


def _widened(block: Vector) -> Vector:
    """Format 1's estimates, standard errors and degrees of freedom, with the t intervals that they gave."""
    value, se, freedom = np.moveaxis(block, -1, 0)
    evidence = Evidence.normal(value, se)._replace(freedom=freedom)
    fields = [*evidence, *evidence.limits(0.95), np.zeros_like(se), np.full_like(se, np.nan)]
    assert len(fields) == len(FIELDS)
    return np.stack(fields, axis=-1)


def load_study(checkpoint: str | os.PathLike[str]) -> Study:
    """A study from its checkpoint, without its code. If it is still running, the replicates saved so far."""
    found = Checkpoint.read(checkpoint)
    return Study(found.stored, *found.load(found.cells))
