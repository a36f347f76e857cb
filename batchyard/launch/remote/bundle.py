"""Send the current code and config files to a site. They are small, so they go with every submission."""

import hashlib
import json
import os
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from batchyard.console.messages import print_or_refuse
from batchyard.hpc_tech.secrets import telltale_values
from batchyard.launch.compose.sources import user_folders
from batchyard.launch.plan.checks import not_overruled
from batchyard.launch.remote import work_folder
from batchyard.launch.remote.inputs import LocalInput
from batchyard.launch.remote.site import Site
from batchyard.launch.snapshot import Snapshot, check_contents, digest_of, package_files, read_user_files
from batchyard.runs.folder import Root

_MAIN = b"from batchyard.cli.at_site import main\n\nraise SystemExit(main())\n"
_CODE_SUFFIXES = (".py", ".sh", ".yaml", ".yml")


@dataclass(frozen=True)
class Bundle:
    """The paths on the site of the code and config files that were sent."""

    code: str
    conf: list[str]
    # The site's counterpart of the user's working folder: jobs start in it, and snapshot their code from it.
    cwd: str
    # Each settings file's path on the site, by its name in the spec.
    settings: dict[str, str]


def send_bundle(
    site: Site, settings: Sequence[LocalInput], secrets: Sequence[str], *, own_code: bool, skipped: Sequence[str] = ()
) -> Bundle:
    """Send batchyard's code, the user's configs and prompts, and the `settings` files.

    With `own_code`, the scripts in the working folder go too, for `work_folder.update` to put in place.
    """
    outputs, left_out = Root.locate().dir, list[str]()
    contents = {"__main__.py": _MAIN} | package_files(outputs)
    conf = {f"conf-{index}": folder for index, folder in enumerate(user_folders())}
    for prefix, folder in conf.items():
        found = read_user_files(folder, outputs, (".yaml",), [])
        contents |= {f"{prefix}/{name}": content for name, content in found.items()}
    names = {one.name: f"settings/{index}/{one.path.name}" for index, one in enumerate(settings)}
    contents |= {names[one.name]: one.path.read_bytes() for one in settings}
    work = {f"prompts/{path.name}": path.read_bytes() for path in Path("prompts").glob("*.yaml")}
    if own_code:
        work |= read_user_files(Path.cwd(), outputs, _CODE_SUFFIXES, left_out)
    contents |= {f"{work_folder.FILES}/{name}": content for name, content in work.items()}
    print_or_refuse(not_overruled(check_contents(contents, left_out, telltale_values(secrets)), skipped))

    listing = {"files": {name: os.access(name, os.X_OK) for name in sorted(work)}, "own_code": own_code}
    contents[work_folder.LISTING] = json.dumps(listing).encode()
    code = site.root.staged_dir / "code" / digest_of(contents)
    cwd = site.root.staged_dir / "work" / hashlib.sha256(os.fsencode(Path.cwd())).hexdigest()[:12]
    with tempfile.TemporaryDirectory() as temporary:
        Snapshot(Path(temporary, "code"), contents).write()
        site.send_version([f"{temporary}/code/"], code, "--checksum")
    sent = [str(code / prefix) for prefix in conf if any(name.startswith(f"{prefix}/") for name in contents)]
    return Bundle(str(code), sent, str(cwd), {name: str(code / place) for name, place in names.items()})
