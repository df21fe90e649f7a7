"""The faults that the monitoring check has found, as incidents."""

from freshfeed.config import Settings
from freshfeed.serve.lake_reader import LakeReader
from freshfeed.supervision.health import cause_of
from freshfeed.supervision.keeper import Context
from freshfeed.supervision.learning import current_report

PREFIX = "monitoring."


def relay_faults(settings: Settings, context: Context) -> None:
    """Until `stopping` is set."""
    lake, incidents, problem = LakeReader(settings), context.incidents, ""
    while not context.stopping.wait(context.config.check_seconds):
        try:
            report = current_report(settings, lake)
        except Exception as error:  # whatever it is, the parts must stay up; and it is no recovery
            if problem != (problem := cause_of(error)):
                context.say(f"The monitoring report cannot be read. {problem}")
            continue
        faults = {PREFIX + key: text for key, text in report.faults.items()} if report else {}
        for part, text in faults.items():
            incidents.open(part, text)
        for part, text in incidents.open_now().items():
            if part.startswith(PREFIX) and part not in faults:
                incidents.close(part, f'Monitoring no longer finds this: "{text}"')
