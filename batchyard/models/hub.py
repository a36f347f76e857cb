"""Fetch the little that planning needs from the Hub: a model's config, and with it its commit."""

import contextlib

from batchyard.models import locate
from batchyard.models.source import folder_of
from batchyard.spec.errors import Problem
from batchyard.spec.memo import forget, remembered


@remembered
def answers(name: str, revision: str | None) -> bool:
    """Return whether the Hub answers for this model. With no network, a download would retry for half a minute."""
    import huggingface_hub as hub
    from huggingface_hub import errors

    try:
        return bool(hub.get_hf_file_metadata(hub.hf_hub_url(name, "config.json", revision=revision), timeout=3))
    except errors.RemoteEntryNotFoundError:
        return True
    except (OSError, ValueError, errors.HTTPError):
        return False


@remembered
def download_config(name: str, revision: str | None) -> list[Problem]:
    """Download a model's config into the Hub's cache, and return the problem if that fails."""
    import huggingface_hub as hub
    from huggingface_hub import errors

    try:
        for config in locate.CONFIGS:
            with contextlib.suppress(errors.RemoteEntryNotFoundError):
                hub.hf_hub_download(name, config, revision=revision)
                forget(folder_of)
                return []
    except errors.GatedRepoError:
        fix = f"Ask for access at https://huggingface.co/{name}, then run `hf auth login` or export HF_TOKEN."
        return [Problem("model.name", name, "this model is gated", fix, "model")]
    except (OSError, ValueError, errors.HfHubHTTPError, errors.EntryNotFoundError):
        pass
    reason = "not a folder, a run, or a model that the Hub gives this machine"
    return [Problem("model.name", name, reason, "Check the spelling, the network and HF_TOKEN.", "model")]
