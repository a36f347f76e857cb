"""Tell which variables plainly hold a credential, whose value must reach no file."""

import os
import re

_NAME = re.compile(
    r"(TOKEN|SECRETS?|PASSWORD|PASSWD|PASSPHRASE|CREDENTIALS?|CONNECTION_?STRING"
    r"|(^|_)(PASS|PAT|JWT|CREDS|AUTH|AUTHORIZATION|AUTH_CONFIG|COOKIE|WEBHOOK(_URL)?)|._PWD"
    r"|(API|ACCESS|ACCOUNT|APP|AUTH|ENCRYPTION|LICENSE|LOGIN|MASTER|PRIVATE|SECRET|SIGNING|SSH|STORAGE|TOKEN)_?KEY)"
    r"(_?(\d+|B64|BASE(64)?|JSON|PEM|VALUE))?$"
)
# These name a credential only if the value is as random as one, as in OPENAI_KEY or HF_TOKEN_WRITE.
_DOUBTFUL_NAME = re.compile(r"(^|_)KEY$|(^|_)(TOKEN|SECRET|PASSWORD|API_KEY)_")
_RANDOM = re.compile(r"(?=.*\d)(?=.*[A-Za-z])[\w+/=.:~-]{20,}")
# A tokenizer's tokens, rates, and names for things that are not the secret itself.
_HARMLESS_NAME = re.compile(
    r"(^|_)(BOS|EOS|EOT|PAD|UNK|SEP|CLS|MASK|STOP|START|END|IMAGE|SPECIAL|PER|FIRST|NEXT|LAST|MAX|MIN)_TOKEN$"
    r"|(^|_)(PUBLIC|CACHE|GPG|SORT|BATCHYARD|S3|OBJECT)_KEY$|(^|_)(FORWARD|BACKWARD|FIRST|SECOND|PER)_PASS$"
    r"|_(PATH|FILE|DIR|NAME|ID|ARN|URL|CACHE)$(?<!WEBHOOK_URL)"
)
_SWITCH = re.compile(r"|[01]|true|false|yes|no|on|off|none", re.I)
_FILE_NAME = re.compile(r"(~|\.{0,2})/[\w./ @-]*\.[a-z0-9]{2,6}")
_PASSWORD_IN_TEXT = re.compile(
    r"://[^\s/:@]*:(?!\$\{?[A-Z_]+\}?@)([^\s/]+)@|://([\w-]{20,})@"
    r"|(?:^|[;?& ])(?:password|pwd|accountkey|sharedaccesskey|sig|(?:access_|private_)?token|api_?key)=([^\s;&$]{4,})",
    re.I,
)
_KNOWN_FORM = re.compile(
    r"-----BEGIN [A-Z ]*PRIVATE KEY|\b(hf_[A-Za-z]{34}\b|gh[pousr]_\w{36}|github_pat_\w{22}|glpat-[\w-]{20})"
)


def passwords_in(value: str) -> list[str]:
    """Find the passwords inside a URL or a connection string."""
    return [found[found.lastindex or 0] for found in _PASSWORD_IN_TEXT.finditer(value)]


def is_credential(name: str, value: str | None = None) -> bool:
    """Tell whether a variable plainly holds a credential, by its name, or by its value if that is known."""
    if value and (passwords_in(value) or _KNOWN_FORM.search(value)):
        return True
    name = name.upper().replace("-", "_")
    if _HARMLESS_NAME.search(name):
        return False
    if value is None:
        return bool(_NAME.search(name))
    is_named = _NAME.search(name) or (_DOUBTFUL_NAME.search(name) and _RANDOM.fullmatch(value))
    return bool(is_named) and not _SWITCH.fullmatch(value) and not _is_path(value)


def _is_path(value: str) -> bool:
    """Tell whether a value is a path, as that of GOOGLE_APPLICATION_CREDENTIALS is. Base64 has slashes too."""
    return bool(_FILE_NAME.fullmatch(value)) or (value.startswith("/") and os.path.exists(value))  # noqa: PTH110
