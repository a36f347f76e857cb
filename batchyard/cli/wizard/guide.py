"""The wizard's main loop: ask the questions, check the answers, show the plan, and launch it."""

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
    """Run the wizard, starting from the overrides on its command line, and return the exit status."""
    what = interview.ask_what_to_run()
    for_primus = "action=primus" in what
    where = [] if any(override.startswith("cluster=") for override in given) else interview.ask_where()
    overrides = [*what, *where, *given, *interview.ask_overrides(for_primus=for_primus), *interview.ask_variables()]
    typed_token = interview.ask_token()

    while not _show_plan(overrides):
        if not (more := interview.ask_overrides(for_primus=for_primus, after_refusal=True)):
            return 2
        overrides = _amended(overrides, more)
    try:
        return launch(overrides) if confirm("\nStart?", default=True) else 0
    finally:
        first = ", export HF_TOKEN and run" if typed_token else ""
        print(f"\nTo do the same without questions{first}:\n{command_line(*overrides)}")


def _show_plan(overrides: list[str]) -> bool:
    """Print the overrides and a dry run of them, and return whether they pass the checks."""
    planner, dry = Planner(), [*overrides, "dry_run=true"]
    print("\nSummary", *(f"  {override}" for override in overrides), sep="\n", flush=True)
    try:
        if has_host(overrides, planner.composer):
            return launch(dry) == 0
        carry_out(checked_submission(planner.plan(dry)), scripts=False)
    except Refused as refusal:
        print_problems(refusal.problems)
        return False
    return True


def _amended(overrides: list[str], more: list[str]) -> list[str]:
    """Apply more overrides. Each replaces an earlier one with the same key, and ~KEY only removes that one."""
    keys = {override.partition("=")[0].lstrip("~") for override in more}
    kept = [override for override in overrides if override.partition("=")[0] not in keys]
    return kept + [override for override in more if override[0] != "~"]
