"""Lengths of time as users and Slurm write them."""

import re

_UNITS = {"d": 86400, "h": 3600, "m": 60, "s": 1}


def to_seconds(text: str) -> int:
    """Read `90m`, `1h30m`, `2d`, or one of Slurm's forms, in which a bare number is minutes."""
    text = text.strip().lower()
    if re.fullmatch(r"(\d+(\.\d+)?[dhms])+", text):
        return round(sum(float(count) * _UNITS[unit] for count, unit in re.findall(r"([\d.]+)([dhms])", text)))
    if match := re.fullmatch(r"(?:(\d+)-)?(\d+(?::\d+){0,2})", text):
        days, fields = match[1], [int(field) for field in match[2].split(":")]
        scales = (3600, 60, 1) if days or len(fields) == 3 else (60, 1)
        return int(days or 0) * 86400 + sum(field * scale for field, scale in zip(fields, scales, strict=False))
    raise ValueError("not a length of time. Write it like 90m, 12h, 2d, 12:00:00 or 1-12:00:00")


def to_text(seconds: float) -> str:
    """Write seconds in the shortest form that `to_seconds` reads back, with hours as the largest unit."""
    minutes, rest = divmod(round(seconds), 60)
    parts = zip((*divmod(minutes, 60), rest), "hms", strict=True)
    return "".join(f"{count}{unit}" for count, unit in parts if count) or "0s"


def to_rough_text(seconds: float) -> str:
    """Write an estimate without false precision, such as `3 h 10 min`."""
    if seconds < 90:
        return f"{round(seconds)} s"
    minutes = seconds / 60
    unit = 1 if minutes < 120 else 10 if minutes < 600 else 60
    parts = zip(divmod(round(minutes / unit) * unit, 60), ("h", "min"), strict=True)
    return " ".join(f"{count} {name}" for count, name in parts if count)
