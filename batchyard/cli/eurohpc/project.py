"""Find the files of the eurohpc-llm-bench project in the current folder, by its `settings.py`."""

import ast
import os
from pathlib import Path

from batchyard.runs import files
from batchyard.spec.errors import Problem, Refused, nearest

_DEFAULTS = {
    "EXPERIMENTS_DIR": "experiments",
    "PROMPTS_DIR": "prompts",
    "MODELS_DIR": "models",
    "DATASETS_DIR": "datasets",
    "DEFAULT_TRAINING_EXPERIMENT": "mt-train-default.yml",
    "DEFAULT_EVALUATION_EXPERIMENT": "mt-eval-default.yml",
    "MACOCU_SENTENCES_FILE": "",
    "MACOCU_DATASET_V1": "",
    "MACOCU_PAIRS_DATASET_NAME": "macocu_train_dset_v1_pairs",
    "MACOCU_TEXT_DATASET_NAME": "macocu_train_dset_v1_text",
}


class Project:
    def __init__(self) -> None:
        self.settings = _DEFAULTS | _read_settings(Path("settings.py"))

    def find(self, name: str, folder: str, *suffixes: str) -> Path | None:
        """Look for `name` as given, and then in the folder that the setting `folder` names.

        With `suffixes` it must be a file, and may lack its suffix. Without them it must be a folder.
        """
        places = (Path(parent, name + end) for parent in (".", self.settings[folder]) for end in ("", *suffixes))
        return next((place for place in places if (os.path.isfile if suffixes else os.path.isdir)(place)), None)

    def require(self, key: str, name: str, folder: str, *suffixes: str) -> Path:
        if found := self.find(name, folder, *suffixes):
            return found
        fix = nearest(Path(name).stem, (Path(other).stem for other in files.names_in(Path(self.settings[folder]))))
        raise Refused(Problem(key, name, f"no such file, here or in {self.settings[folder]}/", fix))

    def model(self, name: object) -> str | None:
        """Return the model's folder if the project has one of this name, and otherwise the name itself."""
        return None if name is None else str(self.find(str(name), "MODELS_DIR") or name)

    def dataset(self, label: str) -> str:
        """Return the folder of one of the original's dataset labels. Any other label is returned as a path."""
        settings, folder = self.settings, Path(self.settings["DATASETS_DIR"])
        known = {
            "macocu": settings["MACOCU_DATASET_V1"],
            "macocu-pairs": folder / settings["MACOCU_PAIRS_DATASET_NAME"],
            **dict.fromkeys(("macocu_v1", "macocu-texts"), folder / settings["MACOCU_TEXT_DATASET_NAME"]),
            "parabstr": folder / "parabstr_final_huggingface_translation_dataset",
        }
        return str(known.get(label.lower()) or label)


def _read_settings(path: Path) -> dict[str, str]:
    """Read the string constants that we need from `settings.py`, without running it. Its Hub token is not read."""
    try:
        statements = ast.parse(path.read_bytes()).body
    except FileNotFoundError:
        return {}
    except (OSError, SyntaxError, ValueError) as error:
        raise Refused(Problem(str(path), None, f"cannot be read: {getattr(error, 'msg', error)}")) from None
    found = {}
    for statement in statements:
        match statement:
            case ast.Assign([ast.Name(name)], ast.Constant(str(value))) if name in _DEFAULTS:
                found[name] = value
            case ast.Assign([ast.Name(name)]) if name in _DEFAULTS:
                raise Refused(Problem(name, None, f"is computed in {path}, which is not run", "Write it as a string."))
    return found
