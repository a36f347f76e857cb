"""Download models and data sets from the Hugging Face Hub, and put them in a site's cache."""

import contextlib
import shlex
from collections.abc import Iterator, Sequence
from pathlib import Path

import huggingface_hub as hub
from huggingface_hub import errors

from batchyard.console.messages import warn
from batchyard.data_tools.readers import hub_subsets
from batchyard.hpc_tech.staging import listings
from batchyard.launch.remote.inputs import HubInput
from batchyard.launch.remote.site import Site
from batchyard.models import adapters, comet_checkpoints, locate
from batchyard.runs.folder import Root
from batchyard.spec.errors import Problem, Refused, nearest
from batchyard.spec.metrics import checkpoint_name
from batchyard.spec.spec import Spec

_BESIDE_WEIGHTS = ["*.json", "*.txt", "*.model", "*.spm", "*.jinja"]
# Mistral's repositories hold the weights a second time, for its own library.
_UNREAD = ["*/*", "consolidated*"]


def download(wanted: HubInput) -> Iterator[tuple[HubInput, Path]]:
    """Download a model or data set into this machine's cache, unless it is there, and yield its snapshot folder.

    An adapter is followed by its base model.
    """
    try:
        folder = _model(wanted) if wanted.kind == "model" else _dataset(wanted)
    except errors.GatedRepoError:
        fix = "Ask for access on its Hub page, then run `hf auth login` or export HF_TOKEN."
        raise Refused(Problem("", None, f"The {wanted.kind} {wanted.name} is gated", fix)) from None
    except Refused:
        raise
    # The client lets through the errors of its HTTP library, and the plain RuntimeErrors of its downloader.
    except Exception as error:
        message = str(error).strip().partition("\n")[0] or type(error).__name__
        reason = f"The {wanted.kind} {wanted.name} cannot be downloaded: {message}"
        raise Refused(Problem("", None, reason, "Check the spelling, the network and HF_TOKEN.")) from None
    yield wanted, folder
    if (base := locate.adapter_base(folder)) and base != wanted.name:
        yield from download(HubInput("model", base, adapters.trained_on(folder).revision))


def checkpoints_of(specs: Sequence[Spec]) -> dict[str, str]:
    """Return the checkpoints that the specs' learned metrics need, each with its metric's name."""
    return {checkpoint_name(metric, spec.metric_models): metric for spec in specs for metric in spec.learned_metrics}


def download_checkpoint(name: str, metric: str) -> Iterator[tuple[HubInput, Path]]:
    """Download a COMET checkpoint and its encoder's tokenizer, and yield them as `download` does.

    An absolute path that does not exist here is taken to be the site's.
    """
    if Path(name).is_absolute() and not Path(name).exists():
        return
    checkpoint = comet_checkpoints.find(metric, name, online=True)
    comet_checkpoints.require_files(checkpoint, online=True)
    encoder = comet_checkpoints.download(checkpoint)
    if checkpoint.is_on_hub:
        yield HubInput("model", name), checkpoint.folder
    if locate.is_hub_id(checkpoint.encoder):
        yield HubInput("model", checkpoint.encoder, weights=False), encoder


def _model(wanted: HubInput) -> Path:
    """Download a model and return its folder.

    Many repositories hold the weights in several formats, and one will do.
    """
    folder = locate.local_folder(wanted.name, Root.locate(), wanted.revision)
    if folder and (locate.is_downloaded(folder) or (not wanted.weights and locate.has_tokenizer(folder))):
        return folder
    for weights in ("*.safetensors", "*.bin"):
        patterns = [*_BESIDE_WEIGHTS, *([weights] if wanted.weights else [])]
        folder = Path(
            hub.snapshot_download(
                wanted.name, revision=wanted.revision, allow_patterns=patterns, ignore_patterns=_UNREAD
            )
        )
        if not wanted.weights or any(folder.glob(weights)):
            return folder
    raise ValueError("it has no weights")


def _dataset(wanted: HubInput) -> Path:
    """Download a data set and return its folder. If its card lists the subset's files, only those are fetched."""
    patterns = None
    if wanted.subset:
        subsets = {}
        with contextlib.suppress(errors.EntryNotFoundError):
            card = hub.hf_hub_download(wanted.name, hub_subsets.CARD, repo_type="dataset", revision=wanted.revision)
            subsets = hub_subsets.subsets_in(Path(card))
        if subsets and wanted.subset not in subsets:
            reason = f"{wanted.name} has no such subset"
            raise Refused(Problem("data.subset", wanted.subset, reason, nearest(wanted.subset, subsets)))
        if files := hub_subsets.own_files(subsets, wanted.subset):
            patterns = hub_subsets.download_patterns(files)
    return Path(
        hub.snapshot_download(wanted.name, repo_type="dataset", revision=wanted.revision, allow_patterns=patterns)
    )


def send(wanted: HubInput, snapshot: Path, site: Site) -> None:
    """Copy a snapshot into the site's Hub cache.

    The branch's ref is written last, so that half a snapshot is never found. An existing ref is never moved, since jobs
    read it.
    """
    target, branch = site.hub_cache.joinpath(*snapshot.parts[-3:]), wanted.place(site.hub_cache)
    site.run(shlex.join(["mkdir", "-p", str(target), str(branch.parent)]))
    # A commit's files never change.
    site.ssh.send([f"{snapshot}/"], target, "--size-only")
    kept, mark = snapshot.name, wanted.mark(site.hub_cache)
    if wanted.revision != snapshot.name:
        new, name, marks = map(shlex.quote, (f"{branch}.new", str(branch), str(wanted.marks(site.hub_cache))))
        point = f"rm -rf {marks} && printf %s {snapshot.name} >{new} && mv {new} {name}"
        kept = site.run(f"[ -s {name} ] || {{ {point}; }} && cat {name}").strip()
    if kept != snapshot.name:
        reason = f"{wanted.name} stays at commit {kept[:10]} on the site, since earlier runs may still read it"
        fix = f"To move to {snapshot.name[:10]}, delete {branch} there once they have ended, and stage again."
        if site.missing([mark]):
            raise Refused(Problem("data.subset", wanted.subset, f"is not staged, and {reason}", fix))
        warn(reason, fix)
    elif wanted.subset or (wanted.kind == "dataset" and wanted.revision == kept):
        site.write(mark, "" if wanted.subset else kept)
    if wanted.kind == "dataset":
        # A data set that lost a shard would still load, so its files are listed. A model has its own index.
        site.run(listings.write_line(wanted.listing(site.hub_cache)))
