"""The limits that a container or a job scheduler puts on this process, under cgroup v1 or v2."""

from __future__ import annotations

from pathlib import Path

from .interruptions import tolerating


def _words(path: Path) -> list[str]:
    with tolerating(OSError, ValueError):
        return path.read_text().split()
    return []


def _number(path: Path) -> int | None:
    words = _words(path)
    return int(words[0]) if words and words[0].isdigit() else None


def _table(path: Path) -> dict[str, int]:
    words = _words(path)
    return {name: int(value) for name, value in zip(words[::2], words[1::2], strict=False) if value.isdigit()}


class Cgroups:
    quota_cores: float | None
    memory_bytes: int | None
    _quota_folder: Path | None
    _memory_folder: Path | None

    def __init__(
        self, root: Path = Path("/sys/fs/cgroup"), membership: Path = Path("/proc/self/cgroup")
    ) -> None:
        self._root = root
        self._groups = [word.split(":", 2)[1:] for word in _words(membership) if word.count(":") >= 2]
        quotas = [(cores, folder) for folder in self._folders("cpu") if (cores := _quota_cores(folder))]
        self.quota_cores, self._quota_folder = min(quotas) if quotas else (None, None)
        limits = [
            (limit, folder)
            for folder in self._folders("memory")
            if (limit := _number(folder / "memory.max") or _number(folder / "memory.limit_in_bytes"))
            and limit < 1 << 60  # v1 spells "no limit" as a huge number
        ]
        self.memory_bytes, self._memory_folder = min(limits) if limits else (None, None)

    def _folders(self, controller: str) -> list[Path]:
        """The process's group and its ancestors, whose limits apply too."""
        folders = []
        for controllers, group in self._groups:
            if controllers == "" or controller in controllers.split(","):
                parts = Path(group).parts[1:]
                for mount in {
                    self._root / controllers,
                    self._root / controller if controllers else self._root,
                }:
                    folders += [mount.joinpath(*parts[:depth]) for depth in range(len(parts) + 1)]
        return folders

    def throttled_s(self) -> float:
        table = _table(self._quota_folder / "cpu.stat") if self._quota_folder else {}
        return table.get("throttled_usec", 0) / 1e6 + table.get("throttled_time", 0) / 1e9

    def available_bytes(self) -> int | None:
        folder = self._memory_folder
        if folder is None or self.memory_bytes is None:
            return None
        used = _number(folder / "memory.current") or _number(folder / "memory.usage_in_bytes") or 0
        table = _table(folder / "memory.stat")
        prefix = "total_" if "total_inactive_file" in table else ""
        file_cache = table.get(f"{prefix}inactive_file", 0) + table.get(f"{prefix}active_file", 0)
        return max(0, self.memory_bytes - used + file_cache)


def _quota_cores(folder: Path) -> float | None:
    words = _words(folder / "cpu.max") or _words(folder / "cpu.cfs_quota_us") + _words(
        folder / "cpu.cfs_period_us"
    )
    if len(words) == 2 and all(word.isdigit() for word in words) and int(words[1]):
        return int(words[0]) / int(words[1])
    return None
