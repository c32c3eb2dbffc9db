"""A study's finished replicates on disk, in the formats that docs/simulation.md describes.

Every file appears whole or not at all, and `study.json` names only files that were written before it.
"""

import json
import os
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from ebjax.errors import DataError
from ebjax.files import atomically
from ebjax.inference.intervals import Evidence
from ebjax.runtime.batch import Span
from ebjax.runtime.machine import Vector
from ebjax.simulation.cells import spelt
from ebjax.simulation.study import FIELDS, CellRecord, Description, Study

FORMAT = 2
_CHUNK = re.compile(r"(\d+)-(\d+)-(\d+)(?:\.(\w+))?\.npy")
Stream = Callable[[Mapping[int, Vector], str], Iterator[tuple[Span, Vector]]]


@dataclass
class Checkpoint:
    folder: Path
    stored: Description  # of every cell that the folder has held

    @classmethod
    def read(cls, folder: str | os.PathLike[str]) -> "Checkpoint":
        try:
            manifest = json.loads((Path(folder) / "study.json").read_text(encoding="utf-8"))
            if (version := manifest["format"]) not in (1, FORMAT):
                raise DataError(
                    f"{folder} has checkpoint format {version}, and this ebjax reads up to {FORMAT}. Upgrade it."
                )
            manifest = _from_format_1(manifest) if version == 1 else manifest
            cells, outcomes = (
                [CellRecord(**cell) for cell in manifest["cells"]],
                list(map(tuple, manifest["outcomes"])),
            )
            return cls(
                Path(folder),
                Description(cells, outcomes, *(manifest[name] for name in ("logged", "seed", "level"))),
            )
        except (OSError, json.JSONDecodeError, KeyError, TypeError) as error:
            raise DataError(f"{folder} is not a readable checkpoint: {error}") from None

    @classmethod
    def open(cls, path: str | os.PathLike[str], study: Description, stream: Stream) -> "Checkpoint":
        """Start a checkpoint, or confirm that the one there is of this study and add what is new to it."""
        folder = Path(path)
        if (folder / "study.json").exists():
            self = cls.read(folder)
        elif folder.is_file() or any(_CHUNK.fullmatch(file.name) for file in folder.glob("*.npy")):
            raise DataError(f"{folder} exists and is not a checkpoint. Choose a new folder.")
        else:
            self = cls(folder, study._replace(cells=[]))
        for name in "outcomes", "logged", "seed", "level":
            if getattr(self.stored, name) != getattr(study, name):
                raise self._refusal(
                    f"it has another {name}"
                    if name in ("seed", "level")
                    else "its estimators or outcomes differ"
                )
        known = {spelt(cell.values): cell for cell in self.stored.cells}
        old = {
            place: known[key]
            for place, cell in enumerate(study.cells)
            if (key := spelt(cell.values)) in known
        }
        if any(
            (cell.truth, cell.variances) != (study.cells[place].truth, study.cells[place].variances)
            for place, cell in old.items()
        ):
            raise self._refusal("its truth or its variances differ")

        redone = self._redo(
            {place: cell for place, cell in old.items() if cell.code != study.cells[place].code}, stream
        )
        for place, cell in enumerate(study.cells):
            known[spelt(cell.values)] = cell._replace(
                replicates=max(cell.replicates, old.get(place, cell).replicates)
            )
        before, self.stored = self.stored, self.stored._replace(cells=list(known.values()))
        for span, results in redone:
            self.save(study.cells[span.job], span.first, results)
        if self.stored != before:
            manifest = {
                "format": FORMAT,
                **self.stored._asdict(),
                "cells": [cell._asdict() for cell in known.values()],
            }
            with self._writing("study.json") as scratch:
                scratch.write_text(json.dumps(manifest, indent=1), encoding="utf-8")
        return self

    def _redo(self, cells: Mapping[int, CellRecord], stream: Stream) -> list[tuple[Span, Vector]]:
        """Cells saved by other code, such as an earlier release, must prove that it gave the same numbers."""
        saved, done = self.load(self.stored._replace(cells=list(cells.values())))
        by_cell, redone = dict(zip(cells, saved, strict=True)), []
        for span, found in stream(dict(zip(cells, done, strict=True)), "Checking"):
            old = by_cell[span.job][span.first : span.first + span.size, :, :2]
            # Another device may round a float32 draw differently.
            if not np.isclose(
                found[..., :2], old, 1e-4, 1e-4 * np.nan_to_num(old[..., 1:]), equal_nan=True
            ).all():
                raise self._refusal("draw or an estimator now gives other numbers")
            redone.append((span, found))
        return redone

    def _refusal(self, difference: str) -> DataError:
        return DataError(
            f"The checkpoint {self.folder} is of a different study: {difference}. Choose a new folder. "
            "load_study still opens this one."
        )

    def _places(self) -> dict[str, int]:
        return {spelt(cell.values): place for place, cell in enumerate(self.stored.cells)}

    @contextmanager
    def _writing(self, name: str) -> Iterator[Path]:
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            with atomically(self.folder / name) as scratch:
                yield scratch
        except OSError as error:
            raise DataError(
                f"Cannot write {self.folder / name}: {error.strerror or error}. What was saved before is safe: "
                "mend that, and run the study again to resume."
            ) from error

    def save(self, cell: CellRecord, first: int, results: Vector) -> None:
        with self._writing(
            f"{self._places()[spelt(cell.values)]}-{first}-{len(results)}.{cell.code}.npy"
        ) as scratch:
            np.save(scratch, results)

    def load(self, study: Description) -> tuple[list[Vector], list[Vector]]:
        """The results of these cells, and which replicates are done. Those in a damaged file are not."""
        (results, done), places = study.empty(), self._places()
        wanted = {(places[spelt(cell.values)], cell.code): place for place, cell in enumerate(study.cells)}
        for path in sorted(self.folder.glob("*.npy")):
            if (name := _CHUNK.fullmatch(path.name)) and (
                place := wanted.get((int(name[1]), name[4] or ""))
            ) is not None:
                rows = slice(int(name[2]), int(name[2]) + int(name[3]))
                with suppress(ValueError, EOFError, FileNotFoundError):
                    block = np.load(path).reshape(int(name[3]), len(study.outcomes), -1)
                    results[place][rows] = (block if name[4] else _widened(block))[
                        : len(results[place][rows])
                    ]
                    done[place][rows] = True
        return results, done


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
    return Study(found.stored, *found.load(found.stored))
