"""Save and verify checkpoints. One counts only once every rank's files are on disk and checksummed."""

import os
import re
import time
import zlib
from collections.abc import Callable, Collection
from dataclasses import dataclass
from pathlib import Path

from batchyard.runs import files
from batchyard.runs.context import Context, Peers
from batchyard.runs.folder import Run
from batchyard.spec.errors import RunError

_MANIFEST = "manifest.json"


@dataclass(frozen=True)
class Checkpoint:
    dir: Path
    step: int
    world_size: int


def saved_checkpoints(run: Run) -> dict[int, Path]:
    """Return a run's checkpoint folders by step, oldest first."""
    matches = (re.fullmatch(r"checkpoint-(\d+)", name) for name in files.names_in(run.checkpoints_dir))
    return dict(sorted((int(match[1]), run.checkpoints_dir / match[0]) for match in matches if match))


def _checksum(path: Path, *, sync: bool = False) -> list[int]:
    size = crc = 0
    with path.open("rb") as file:
        if sync:
            os.fsync(file.fileno())
        while block := file.read(1 << 23):
            size, crc = size + len(block), zlib.crc32(block, crc)
    return [size, crc]


def _damage_of(path: Path, expected: list[int], *, by_size: bool = False) -> str | None:
    if not path.exists():
        return "is missing"
    if (size := path.stat().st_size) != expected[0]:
        return f"has {size} bytes instead of {expected[0]}"
    return None if by_size or _checksum(path) == expected else "has a wrong checksum"


def _checksums(folder: Path) -> dict[str, list[int]]:
    """Return the size and CRC-32 of each file in a checkpoint's manifest, or {} if a user's script wrote that file."""
    manifest = files.read_json(folder / _MANIFEST)
    is_ours = isinstance(manifest, dict) and manifest.keys() >= {"step", "world_size", "files"}
    listed = manifest["files"] if is_ours and isinstance(manifest["files"], dict) else {}
    return listed if all(isinstance(value, list) and len(value) == 2 for value in listed.values()) else {}


def listed_files(folder: Path) -> list[Path]:
    """Return the files that were saved as this checkpoint, with its manifest last."""
    names = list(_checksums(folder))
    return [folder / name for name in (*names, _MANIFEST)] if names else []


def is_whole(folder: Path, *, only: Collection[str] | None = None, by_size: bool = False) -> bool:
    """Return whether a checkpoint's files, or `only` those named, are as they were saved."""
    checksums = _checksums(folder)
    return bool(checksums) and not any(
        _damage_of(folder / name, checksums[name], by_size=by_size) for name in (checksums if only is None else only)
    )


class Checkpoints:
    """A run's checkpoints. It keeps the last `keep`, and those of the steps for which `stays` is true.

    All ranks call its methods together, and share the reading between them.
    """

    def __init__(self, context: Context, keep: int | None, stays: Callable[[int], bool] = lambda step: False) -> None:
        self.context, self.keep, self.stays = context, keep, stays
        # While later steps are in doubt, the last checkpoint up to this one stays too.
        self.good_until: int | None = None
        self.dir = context.run.checkpoints_dir
        # Ranks write here; `commit` moves a whole checkpoint out.
        self.staging_dir = self.dir / "unfinished"

    def commit(self, step: int, peers: Peers) -> None:
        """Checksum the checkpoint that the ranks have written, move it into place, and remove old ones."""
        context, folder = self.context, self.staging_dir / f"checkpoint-{step}"
        peers.barrier()
        # One listing for all: network file systems may show ranks different ones.
        listing = [path for path in folder.rglob("*") if path.is_file()] if context.rank == 0 else None
        share = peers.gather(listing)[0][context.rank :: context.world_size]
        parts = peers.gather({str(path.relative_to(folder)): _checksum(path, sync=True) for path in share})
        if context.rank == 0:
            checksums = {name: checksum for part in parts for name, checksum in part.items()}
            files.write_json(folder / _MANIFEST, {"step": step, "world_size": context.world_size, "files": checksums})
            _checksum(folder / _MANIFEST, sync=True)
            folder.rename(self.dir / folder.name)
            context.saved(step)
            self.discard_unfinished()
            last_good = None if (limit := self.good_until) is None else context.run.last_checkpoint_by(limit)
            for old_step, old in list(saved_checkpoints(context.run).items())[: -self.keep] if self.keep else []:
                if not self.stays(old_step) and old_step != last_good:
                    files.remove_folder(old)
        peers.barrier()

    def discard_unfinished(self) -> None:
        files.remove_folder(self.staging_dir)

    def latest_whole(self) -> Checkpoint | None:
        """Return the checkpoint to resume from, or None if the run never saved one. Damaged ones are set aside."""
        context = self.context
        if context.rank == 0:
            for name in files.names_in(self.staging_dir):
                print(f"{name} was not finished when the last attempt ended; it is not used.")
            self.discard_unfinished()
        saved = context.peers.gather(saved_checkpoints(context.run) if context.rank == 0 else None)[0]
        damaged: dict[Path, str] = {}
        for step, folder in reversed(saved.items()):
            manifest = files.read_json(folder / _MANIFEST)
            if damage := self._find_damage(folder, manifest and manifest["files"]):
                damaged[folder] = f"{folder.name} is damaged: {damage}"
                continue
            if context.rank == 0:
                for bad, message in damaged.items():
                    aside = bad.rename(bad.with_name(f"damaged-{bad.name}-{int(time.time())}"))
                    print(f"{message}. It is set aside as {aside.name}.")
                print(f"Resuming from {folder.name}.")
            return Checkpoint(folder, step, manifest["world_size"])
        self._refuse_to_start_over(list(damaged.values()))
        return None

    def of_another_run(self, folder: Path) -> Checkpoint:
        """Verify a checkpoint that this run branches from."""
        manifest = files.read_json(folder / _MANIFEST)
        if damage := self._find_damage(folder, manifest and manifest["files"]):
            raise RunError(f"{folder} is damaged: {damage}. Restore it, or name another step.")
        return Checkpoint(folder, manifest["step"], manifest["world_size"])

    def _find_damage(self, folder: Path, checksums: dict[str, list[int]] | None) -> str:
        found = [] if checksums else [f"{_MANIFEST} is missing or unreadable"]
        for name, expected in sorted((checksums or {}).items())[self.context.rank :: self.context.world_size]:
            if damage := _damage_of(folder / name, expected):
                found.append(f"{name} {damage}")
        return ", ".join(sorted({damage for part in self.context.peers.gather(found) for damage in part}))

    def _refuse_to_start_over(self, damage: list[str]) -> None:
        earlier = [attempt.progress() for attempt in self.context.run.attempts()]
        saved_step = max((progress.get("saved_step", 0) for progress in earlier), default=0)
        if damage or saved_step:
            cause = "; ".join(damage) or f"the checkpoint of step {saved_step} is gone"
            raise RunError(f"no whole checkpoint is left ({cause}). Restore one, or start over with fresh=true.")
        if self.context.rank == 0 and any(progress.get("step") for progress in earlier):
            print("The last attempt ended before its first checkpoint; starting again from step 0.")
