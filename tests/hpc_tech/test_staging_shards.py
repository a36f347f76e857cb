import subprocess
import zipfile

from batchyard.data_tools.fingerprints import fingerprint
from batchyard.hpc_tech.staging.shell import Shell, Ssh
from batchyard.launch.remote import stage
from batchyard.launch.remote.forward import staged_places
from batchyard.launch.remote.inputs import specs_of, with_names
from batchyard.launch.remote.site import Site
from batchyard.runs.folder import Root
from batchyard.spec.data import DataSpec

from support.reading import PAIRS, read, table


class Copying(Ssh):
    """Runs its scripts here, and sends with rsync, to this machine."""

    _command, bytes_sent = Shell._command, 0

    def __init__(self):
        pass

    def send(self, sources, folder, *options):
        subprocess.run(["rsync", "-rL", *options, *sources, f"{folder}/"], check=True)


def test_globs_and_files_in_archives_are_the_same_data_on_the_site(cli, user, monkeypatch, tiny_model):
    user.write("my data/a/0.tsv", table(PAIRS[:1]))
    user.write("my data/b/1.tsv", table(PAIRS[1:3]))
    user.write("my data/b/private.txt", "not to be sent")
    user.write("tests/0.tsv", table(PAIRS[2:3]))
    with zipfile.ZipFile(user.cwd / "all.zip", "w") as archive:
        archive.writestr("dev.tsv", table(PAIRS[3:]))
    site = Site(Copying(), Root(user.root))
    monkeypatch.setattr(Site, "open", lambda spec: site)
    monkeypatch.setattr(stage, "stage_environment", lambda *_: site.root)
    monkeypatch.setattr(Root, "python", "python", raising=False)
    monkeypatch.setattr(stage, "link_to", lambda *_: None)
    words = [
        "experiment=mt-train",
        f"model.name={tiny_model}",
        "cluster=slurm",
        "data.path=my data/*/*.tsv",
        "data.validation=all.zip/dev.tsv",
        "data.exclude=[tests]",
    ]
    stage.stage(words)

    (spec,) = specs_of(words)
    names = {one.name: one.named_at(place) for one, place in staged_places([spec], site).items()}
    there = with_names(spec.data.model_dump(), lambda key, name: names[name], "data")
    assert read(**there) == [*PAIRS[:2], PAIRS[3]]
    assert fingerprint(DataSpec(**there), "") == fingerprint(spec.data, "")
    assert not list(user.root.rglob("private.txt"))
