import pytest

from redline.lab.records import RunWarning
from redline.lab.report.contents import build_report
from redline.lab.report.inputs import read_inputs
from tests.lab.compare.made_up import record, repeats, rounds_of, write_runs

ACTIVE = (
    '=1+1"><img src=x onerror="document.title=1"></title></svg><script>document.title=1</script>'
    " | *a* _b_ `c` [d](e) ![f](g) &amp; {{ 7 * 7 }} http://example.invalid\n# h\x1b[2J"
)


@pytest.fixture
def report_of(tmp_path):
    def report_of(title="Report", **files):
        paths = [write_runs(tmp_path / name, runs) for name, runs in files.items()]
        return build_report(read_inputs(paths)[0], title)

    return report_of


@pytest.fixture
def tuning_report(report_of):
    """A sweep of one comparison in which B is a quarter faster, and has a warning at 64 users."""

    def measure(host, workload, salt):
        users = workload.max_concurrency
        queue = RunWarning("server-queueing", "32 waited.", command="redline bench")
        return record(
            (1.25 if host == "b" else 1) * (1 + salt * ord(host) % 7 / 500),
            users,
            settings={"chunked_prefill_size": 512 if host == "b" else 256, "port": ord(host)},
            warnings=[queue] * (host == "b" and users == 64),
        )

    rounds = rounds_of(measure, users=(1, 8, 64))
    rounds.run((4,))
    return report_of(runs=[run for series in rounds.series for run in series.runs])


@pytest.fixture
def active_text():
    """As it must be shown."""
    return ACTIVE.replace("\n", "\\n").replace("\x1b", "\\x1b")


@pytest.fixture
def hostile_report(report_of):
    """Every text that a server or a user can put into a record is markup and a formula."""
    texts = dict.fromkeys(["tag", "model", "server_version", "backend", "dataset_name"], ACTIVE)
    hostile = repeats(
        settings={ACTIVE: ACTIVE, "chunked_prefill_size": ACTIVE},
        warnings=[RunWarning(ACTIVE, ACTIVE, command=ACTIVE)],
        failures={ACTIVE: 1},
        **texts,
    )
    return report_of(ACTIVE, plain=repeats(), hostile=hostile)
