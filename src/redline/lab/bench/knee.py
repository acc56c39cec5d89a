"""Finds a sweep's knee: the load beyond which more users lose more speed than throughput gains."""

from collections.abc import Sequence
from typing import NamedTuple

from redline.lab.io.tables import counted
from redline.lab.records import RunRecord

GOOD_SHARE = 0.9


class Knee(NamedTuple):
    users: int
    per_user_throughput: float
    output_throughput: float
    saturated: bool  # False at the sweep's last point, where the true knee may lie beyond
    within_limits: bool  # True if the latency limits of --goodput chose it

    @property
    def summary(self) -> str:
        users = counted(self.users, "user")
        limits = f", with {GOOD_SHARE:.0%} of requests within the limits"
        beyond = "" if self.saturated else " The sweep ends here, so it may serve more."
        return (
            f"Serves {users} at {self.per_user_throughput:,.1f} tok/s each "
            f"({self.output_throughput:,.0f} tok/s in all){limits if self.within_limits else ''}."
            + beyond
        )


def find_knee(records: Sequence[RunRecord]) -> Knee | None:
    """Returns the run of a sweep with the greatest product of throughput and speed per user.

    With latency limits, it is the run with the most users that meets them. A run with failures is
    never the knee.
    """
    points = [(knee, record) for record in records if (knee := _point(record))]
    if len({knee.users for knee, _ in points}) < 2:
        return None
    most = max(knee.users for knee, _ in points)
    points = [(knee, record) for knee, record in points if not record.failed]
    if any(record.goodput_share is not None for record in records):
        good = [knee for knee, record in points if (record.goodput_share or 0) >= GOOD_SHARE]
        best = max(good, key=lambda knee: knee.users, default=None)
    else:
        knees = (knee for knee, _ in points)
        best = max(knees, key=lambda k: k.output_throughput * k.per_user_throughput, default=None)
    return best and best._replace(saturated=best.users < most)


def _point(record: RunRecord) -> Knee | None:
    """Describes one run. If it never reached its concurrency limit, the real peak counts."""
    throughput, speed = record.output_throughput, record.per_user_throughput
    if not throughput or not speed:
        return None
    mean = max(round(throughput / speed), 1)
    limits = record.max_concurrency, record.peak_in_flight, record.completed
    users = mean if record.request_rate else min(filter(None, limits), default=mean)
    if record.agents and not record.request_rate:  # an agent that waits is still a user
        users = min(record.agents, record.max_concurrency or record.agents)
    return Knee(users, speed, throughput, False, record.goodput_share is not None)
