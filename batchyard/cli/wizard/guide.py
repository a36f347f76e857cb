"""Ask, check, show the plan, and carry it out."""

from batchyard.cli.launch import launch
from batchyard.cli.wizard import interview
from batchyard.cli.wizard.asking import confirm
from batchyard.console.messages import command_line, print_problems
from batchyard.launch.control.carry_out import carry_out
from batchyard.launch.plan.planner import Planner
from batchyard.launch.plan.submission import checked_submission
from batchyard.launch.remote.hints import has_host
from batchyard.spec.errors import Refused


def guide(given: list[str]) -> int:
    what = interview.ask_what_to_run()
    for_primus = "action=primus" in what
    where = [] if any(word.startswith("cluster=") for word in given) else interview.ask_where()
    words = [*what, *where, *given, *interview.ask_overrides(for_primus=for_primus), *interview.ask_variables()]
    typed_token = interview.ask_token()

    while not _show_plan(words):
        if not (more := interview.ask_overrides(for_primus=for_primus, after_refusal=True)):
            return 2
        words = _amended(words, more)
    try:
        return launch(words) if confirm("\nStart?", default=True) else 0
    finally:
        print(f"\nTo do the same without questions{', export HF_TOKEN and run' * typed_token}:\n{command_line(*words)}")


def _show_plan(words: list[str]) -> bool:
    """Whether it passes the checks."""
    planner, dry = Planner(), [*words, "dry_run=true"]
    print("\nSummary", *(f"  {word}" for word in words), sep="\n", flush=True)
    try:
        if has_host(words, planner.composer):
            return launch(dry) == 0
        carry_out(checked_submission(planner.plan(dry)), scripts=False)
    except Refused as refusal:
        print_problems(refusal.problems)
        return False
    return True


def _amended(words: list[str], more: list[str]) -> list[str]:
    """A new word replaces the one with its key, and ~KEY only takes that away."""
    keys = {word.partition("=")[0].lstrip("~") for word in more}
    return [word for word in words if word.partition("=")[0] not in keys] + [word for word in more if word[0] != "~"]
