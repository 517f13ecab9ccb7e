"""The bytes that a rank sends in a step, with ring collectives."""

from megadeep.config.layout import REPLICAS, Axis, Layout
from megadeep.plan.events import Collective, Event, events_of
from megadeep.plan.passes import message_bytes, stage_work
from megadeep.plan.pools import gathered_share
from megadeep.plan.setting import Setting
from megadeep.plan.step import RankStep

_BYTES_OF_AN_ID = 8


def axis_of(event: Collective, layout: Layout) -> Axis:
    """The kind of a collective's traffic. A group that spans several axes counts under the outermost.

    Context ranks share the optimizer's state as data ranks do, and that counts as `data` traffic.
    """
    if event.group in ("expert", "context"):
        return "expert" if event.group == "expert" else "context"
    return "data" if (axis := layout.outermost(event.ranks)) in REPLICAS else axis


def rank_traffic(setting: Setting, step: RankStep) -> dict[str, int]:
    """Returns the bytes that a rank sends in a step, by axis."""
    layout, count, sent = setting.layout, setting.micro_batches, dict.fromkeys(setting.layout.record, 0)
    by_group: dict[str, Axis] = {}

    def add(events: list[Event], times: int) -> None:
        for event in events:
            if isinstance(event, Collective):
                if event.group not in by_group:
                    by_group[event.group] = axis_of(event, layout)
                sent[by_group[event.group]] += times * event.sent

    add(step.trace(setting.schedule.least_micro_batches).steps[0], 1)  # Its bundles hide their collectives.
    if step.place + 1 < len(step.line):  # Every context rank hands on all the ids.
        ids = setting.micro_batch * setting.spec.seq_len * len(setting.spec.config.stacks)
        sent["pipeline"] += count * _BYTES_OF_AN_ID * ids
    if step.pooled:
        gathers = 2 * gathered_share(setting, step.place)
        sent["data"] += round(
            count * sum(gathers * each.gathering.sent + each.summing.sent for each in step.pooled)
        )
    for stage in step.contents:
        sent["pipeline"] += count * message_bytes(setting.load, stage, sum(stage.linked))
        for times, passes in stage_work(setting, stage):
            add(events_of(sum(passes, ()), layout), count * times)
    return sent
