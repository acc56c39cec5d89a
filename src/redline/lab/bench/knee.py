"""The point of a sweep beyond which more users cost more speed than they add throughput."""

from collections.abc import Sequence
from typing import NamedTuple

from redline.lab.io.tables import counted
from redline.lab.records import RunRecord

__all__ = ["GOOD_SHARE", "Knee", "find_knee"]

GOOD_SHARE = 0.9


class Knee(NamedTuple):
    users: int
    per_user_throughput: float
    output_throughput: float
    saturated: bool  # otherwise it is the sweep's last point, and the true knee may lie beyond
    within_limits: bool  # it was found by the goodput's limits

    @property
    def summary(self) -> str:
        users = counted(self.users, "user")
        limits = f", with {GOOD_SHARE:.0%} of requests within the limits" * self.within_limits
        return (
            f"Serves {users} at {self.per_user_throughput:,.1f} tok/s each "
            f"({self.output_throughput:,.0f} tok/s in all){limits}."
            + " The sweep ends here, so it may serve more."
            * (not self.saturated)
        )


def find_knee(records: Sequence[RunRecord]) -> Knee | None:
    """Of the runs of one sweep, the one with the greatest throughput times speed for each user.

    With latency limits, it is the one with the most users that meets them. A run with failures
    is never the knee.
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
    """A limit that was not reached counts only the users that there were."""
    throughput, latency = record.output_throughput, record.mean_e2e_latency_ms
    speed = record.per_user_throughput
    if not speed and latency and record.completed and record.total_output_tokens:
        speed = record.total_output_tokens / record.completed / latency * 1000
    if not throughput or not speed:
        return None
    mean = max(round(throughput / speed), 1)
    limits = record.max_concurrency, record.peak_in_flight, record.completed
    users = mean if record.request_rate else min(filter(None, limits), default=mean)
    return Knee(users, speed, throughput, False, record.goodput_share is not None)
