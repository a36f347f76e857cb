"""Measure how much of a text is written in a script, which is named by its ISO 15924 code, such as `Cyrl`."""

import regex

# Codes for a variant of a script, which Unicode does not tell apart.
_FAMILIES = {"Hans": "Hani", "Hant": "Hani", "Hang": "Kore", "Hira": "Jpan", "Kana": "Jpan", "Aran": "Arab"}
# Codes for a mixture of Unicode's scripts.
_MIXTURES = {"Jpan": ("Hani", "Hira", "Kana"), "Kore": ("Hani", "Hang")}


def family_of(script: str) -> str:
    return _FAMILIES.get(script, script)


def share_of(script: str, text: str) -> float:
    """Return the share of a text's letters that are in a script, or 0 for a script that Unicode lacks.

    It goes by bytes, so that a Chinese character weighs more than a Latin letter.
    """
    letters, family = regex.sub(r"[^\p{Letter}\p{Mark}]+", "", text), family_of(script)
    wanted = "".join(rf"\p{{Script_Extensions={part}}}" for part in _MIXTURES.get(family, (family,)))
    try:
        found = regex.sub(f"[^{wanted}]+", "", letters) if script else ""
    except regex.error:
        return 0.0
    return len(found.encode()) / (len(letters.encode()) or 1)
