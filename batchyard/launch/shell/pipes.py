"""Make a shell line fail when any program in a pipe fails, unless its reader just stopped reading early.

bash's pipefail alone would also fail `seq 1000000 | head -1`, whose writer dies of SIGPIPE, and so skip what follows
`&&`. So pipefail is turned off for a pipe that is known to be read only in part.
"""

import re

_PIPE = re.compile(r"(?<![|>])\|(?!\|)")
_EARLY_READER = re.compile(r"\b(head|grep|sed|awk|read|true)\b")
# bash calls this before it starts each member of a pipe, and the setting at the last one counts. $1 keeps $_.
_SWITCH = (
    "_by_switch() { case $BASH_COMMAND in "
    "head|head\\ *|true|read|read\\ *|grep\\ -[qml]*|grep\\ -[a-zA-Z][qml]*|grep\\ *\\ -[qm]*|"
    "sed\\ *q|sed\\ *q[\\'\\\"\\;}]*|awk\\ *exit*) [[ ! -o pipefail ]] || _by_off=1; set +o pipefail;; "
    "tee\\ *|cat|wc*|sort*|cut\\ *|tr\\ *|xargs*|sed\\ *|awk\\ *|grep\\ *|_by_*) ;; "
    "*) [[ -z ${_by_off-} ]] || set -o pipefail; _by_off=;; esac; }; "
    "set -T; trap '_by_switch \"$_\"' DEBUG; "
)
# The last pipe is judged by its members' own statuses, whatever its reader is. 141 is death by SIGPIPE.
_VERDICT = """

_by_all=("$?" "${{PIPESTATUS[@]}}") _by_off_last=${{_by_off-}}; trap - DEBUG; set +ex; _by_status=${{_by_all[0]}}
if ((_by_all[-1] == 0)) && [[ $_by_status == {forgiven} || $_by_status$_by_off_last == 01 ]]; then
    _by_status=0
    for _by_one in "${{_by_all[@]:1}}"; do ((_by_one == 0 || _by_one == 141)) || _by_status=$_by_one; done
fi
exit "$_by_status"
"""


def with_strict_pipes(line: str) -> str:
    """Return the line as a script with strict pipes. The prefix has no newline, so errors keep their line numbers."""
    if not (pipe := _PIPE.search(line)):
        return line
    rest = line[pipe.end() :]
    # After `&&`, a status of 141 may mean that the rest of the line was never run.
    verdict = _VERDICT.format(forgiven="none" if "&&" in rest else 141)
    # An open here-document, or a trailing backslash, would swallow the code that is added after the line.
    is_open = "<<" in line or line.endswith("\\")
    return f"set -o pipefail; {_SWITCH if _EARLY_READER.search(rest) else ''}{line}{'' if is_open else verdict}"
