from redline.lab.compare.live.command import Command
from redline.lab.compare.runs.stamp import Stamp, stamped
from tests.lab.compare.made_up import codes, compared, record, repeats


def listed(comparison):
    return [(one.name, one.a, one.b, one.cause) for one in comparison.differences["B"]]


def explained(**settings):
    """Each setting as (value, requested, source)."""
    info = {
        name: {"value": value, "requested": requested, "source": source, "reason": "no room"}
        for name, (value, requested, source) in settings.items()
    }
    values = {name: entry["value"] for name, entry in info.items()}
    return repeats(settings=values, server_info={"settings": info})


def launched(command, **settings):
    stamp = Stamp(id="x", side=0, label="", launch=Command.parse(command).parts)
    return [stamped(run, stamp) for run in repeats(settings=settings)]


def test_one_changed_setting_is_listed_without_a_warning():
    comparison = compared(
        repeats(settings={"port": 1, "random_seed": 5, "max_total_num_tokens": 900}),
        repeats(
            settings={"port": 2, "random_seed": 6, "max_total_num_tokens": 800}
            | {"chunked_prefill_size": 512}
        ),
    )
    assert listed(comparison) == [
        ("chunked_prefill_size", 256, 512, True),
        ("max_total_num_tokens", 900, 800, False),
        ("port", 1, 2, False),
        ("random_seed", 5, 6, False),
    ]
    assert "several-differences" not in codes(comparison)


def test_a_baseline_from_an_older_build_is_a_second_difference():
    comparison = compared(
        repeats(server_version="0.9"), repeats(settings={"chunked_prefill_size": 512, "new": 1})
    )
    assert listed(comparison) == [
        ("server", "0.9", "1", True),
        ("chunked_prefill_size", 256, 512, True),
        ("new", None, 1, False),
    ]
    assert comparison.warnings[0].code == "several-differences"
    assert "server version, chunked_prefill_size" in comparison.warnings[0].message


def test_another_workload_is_listed_with_the_lengths_that_follow():
    comparison = compared(repeats(), repeats(lengths=(256, 64)))
    assert listed(comparison) == [
        ("random_output_len", 128, 64, True),
        ("mean_output_tokens", 128, 64, False),
    ]
    assert "workloads-differ" in codes(comparison)


def test_outputs_that_came_out_shorter_are_a_difference():
    comparison = compared(repeats(), repeats(total_output_tokens=32 * 64))
    assert listed(comparison) == [("mean_output_tokens", 128, 64, True)]


def test_single_runs_at_different_loads_are_compared_with_a_warning():
    comparison = compared([record(1, 8)], [record(1, 16)])
    assert ("max_concurrency", 8, 16, True) in listed(comparison)
    assert "workloads-differ" in codes(comparison)


def test_a_derived_setting_is_not_a_second_cause():
    a = explained(running=(8, 8, "user"), graphs=(8, None, "derived"))
    b = explained(running=(32, 32, "user"), graphs=(32, None, "derived"))
    assert listed(compared(a, b)) == [("running", 8, 32, True), ("graphs", 8, 32, False)]


def test_two_requests_that_were_limited_to_one_value_have_no_effect():
    comparison = compared(
        explained(running=(9, 32, "limited")), explained(running=(9, 64, "limited"))
    )
    assert listed(comparison) == [("running", 32, 64, False)]
    assert comparison.warnings[0].message.endswith("no effect: both run with 9; no room.")


def test_sglangs_silent_limit_is_seen():
    a, b = (
        repeats(settings={"max_running_requests": 26}, server_info={"max_running_requests": asked})
        for asked in (48, 96)
    )
    assert "turned 96 into 26" in compared(a, b).warnings[0].message


def test_a_flag_that_sglang_never_reads_gets_no_credit():
    a, b = (repeats(settings={"num_continuous_decode_steps": steps}) for steps in (1, 4))
    assert "no-effect" in codes(compared(a, b))


def test_launch_commands_hold_the_causes_and_settings_follow():
    comparison = compared(
        launched("serve --tp 1 --port 1", tp_size=1, graphs=256),
        launched("serve --tp 4 --port 2", tp_size=4, graphs=512),
    )
    assert [one for one in listed(comparison) if one[3]] == [("--tp", "1", "4", True)]
    assert {one[0] for one in listed(comparison)} == {"--tp", "--port", "tp_size", "graphs"}


def test_an_environment_variable_is_a_difference():
    comparison = compared(launched("serve --a 1", a=1), launched("FAST=1 serve --a 2", a=2))
    assert listed(comparison) == [("a", 1, 2, True), ("FAST", None, "1", True)]
    assert "several-differences" in codes(comparison)


def test_a_launch_flag_that_changes_no_setting_has_no_effect():
    comparison = compared(launched("serve", fused=True), launched("serve --fused", fused=True))
    assert "no-effect" in codes(comparison)


def test_a_server_that_tells_no_settings_is_not_called_equal():
    comparison = compared(repeats(), repeats(server_settings={}))
    assert (listed(comparison), codes(comparison)[0]) == ([], "settings-unknown")
