from batchyard.slurm.states import JobState, parse_jobs


def test_arrays_follow_ons_and_line_breaks_in_a_path():
    text = (
        "12_0|RUNNING|None|/a|b/new\nline/job-x\n"
        "12_[1-2,5%2]|CANCELLED by 0|None|/a/job-x\n"
        "20|PENDING|Dependency|/a/job-y\n"
        "9|TIMEOUT|None|/a/job-y\n"
    )
    assert parse_jobs(text) == {
        ("job-x", 0): JobState("12_0", "RUNNING", ""),
        **{("job-x", index): JobState(f"12_{index}", "CANCELLED", "") for index in (1, 2, 5)},
        ("job-y", 0): JobState("20", "PENDING", "Dependency"),
    }
