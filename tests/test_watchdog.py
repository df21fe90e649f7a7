"""The keeper, the alerts and the schedule, on small real processes and loopback receivers."""

import http.server
import json
import os
import re
import shutil
import signal
import socketserver
import ssl
import subprocess
import sys
import threading
import time
from contextlib import ExitStack, contextmanager
from datetime import UTC, date, datetime, timedelta
from pathlib import Path

import psutil
import pyarrow as pa
import pytest
import yaml
from deltalake import write_deltalake
from redis_servers import certificate_in
from serving import eventually
from stand_ins import COMMAND

import freshfeed
from freshfeed.config import load_settings
from freshfeed.errors import FreshfeedError
from freshfeed.lake_format import FORMAT, FORMAT_KEY, STAMP_KEY
from freshfeed.supervision.alerts import Incidents
from freshfeed.supervision.children import Child, stop_leftovers
from freshfeed.supervision.health import WELL, failing, waiting
from freshfeed.supervision.job import run_jobs
from freshfeed.supervision.keeper import Context, Keeper, Part
from freshfeed.supervision.notes import Note
from freshfeed.supervision.schedule import BUSY, NOTHING_NEW, Schedule, due_day
from freshfeed.supervision.trainer import HELD, TOO_FEW, Trainer

QUICK = {"check_seconds": 0.01, "stall_seconds": 0.2, "start_seconds": 0.2, "backoff_seconds": 0.01}
TODAY = datetime.now(UTC).date()
MIDNIGHT = datetime(TODAY.year, TODAY.month, TODAY.day, tzinfo=UTC)
HOURLY = "train --no-replay"


def write_table(settings, name, columns, stamp=None, **options):
    """delta-rs refuses properties that it does not know, so the stamp is put into its log afterwards."""
    path = Path(settings.lake_url, name)
    shutil.rmtree(path, ignore_errors=True)
    properties = {STAMP_KEY: json.dumps(stamp or {})}
    write_deltalake(path, pa.table(columns), **options)
    log = path / "_delta_log" / f"{0:020}.json"
    actions = [json.loads(line) for line in log.read_text().splitlines()]
    for metadata in (action["metaData"] for action in actions if "metaData" in action):
        fields = json.loads(metadata["schemaString"])
        fields["fields"][0]["metadata"] = {FORMAT_KEY: FORMAT}
        metadata |= {"configuration": properties, "schemaString": json.dumps(fields)}
    log.write_text("\n".join(map(json.dumps, actions)))


class Bench(ExitStack):
    def __init__(self, folder):
        super().__init__()
        self.folder, self.said = folder, []
        self.configure()

    def configure(self, **values):
        (self.folder / "config.yaml").write_text(yaml.safe_dump({"watchdog": QUICK} | values))
        self.settings = load_settings(self.folder / "config.yaml", self.folder)
        incidents = Incidents(self.settings, self.said.append)
        self.context = Context(self.folder, self.settings.watchdog, incidents, self.said.append, threading.Event())

    def run(self, work):
        thread = threading.Thread(target=work)
        thread.start()
        self.callback(thread.join)
        self.callback(self.context.stopping.set)

    def keep(self, script, check=lambda _: WELL, **more):
        child = Child(self.folder, "stream", ["sh", "-c", f"cd '{self.folder}'; {script}"]) if script else None
        if child:
            self.callback(child.stop)
        self.run(Keeper(Part("stream", "It", child, check, ready="Ready", **more), self.context).run)
        return child

    def heard(self, words):
        return [text for text in self.said if words in text]


@pytest.fixture
def bench(tmp_path):
    with Bench(tmp_path) as bench:
        yield bench


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_a_crash_loop_backs_off_alerts_once_and_recovers(bench):
    bench.configure(watchdog=QUICK | {"max_backoff_seconds": 0.05, "stall_seconds": 0.6})
    bench.keep("test -e mended && exec sleep 60; sleep 0.05; echo hush; echo 'Error: No Java.' >&2; exit 3")
    eventually(lambda: len(bench.heard("starts again")) >= 5)
    assert [text.split()[-2] for text in bench.heard("starts again")[:5]] == ["0.01", "0.02", "0.04", "0.05", "0.05"]
    [alert] = bench.heard("Alert")
    assert "failed 3 times in a row. It exited with 3. No Java. See" in alert
    assert not bench.heard("Recovered") + bench.heard("hush")
    (bench.folder / "mended").touch()
    eventually(lambda: bench.heard("Recovered: It works again"))


def test_an_exit_is_noticed_between_checks_and_leaves_no_descendant(bench):
    bench.configure(watchdog={"backoff_seconds": 0.01})
    script = "import stand_ins, time; print(stand_ins.leave_a_descendant().pid); time.sleep(60)"
    child = bench.keep(f"cd '{Path(__file__).parent}'; exec '{sys.executable}' -c '{script}'")
    descendant = int(eventually(lambda: child.output().endswith("\n") and child.output()))
    os.kill(first := child.pid(), signal.SIGKILL)
    eventually(lambda: child.pid() not in (None, first), 5)
    assert is_gone(descendant)


def test_a_part_without_progress_is_restarted_but_not_one_that_waits(bench):
    health = [WELL]
    child = bench.keep("exec sleep 60", lambda _: health[0])
    eventually(lambda: bench.heard("Ready"))
    first, health[0] = child.pid(), waiting("waits for Redis.")
    time.sleep(0.5)
    assert child.pid() == first
    os.kill(first, signal.SIGSTOP)
    health[0] = failing("finishes no batch.")
    eventually(lambda: bench.heard("It finishes no batch. It starts again") and is_gone(first), 5)


def test_an_exit_in_an_outage_is_not_counted_and_the_restart_waits(bench):
    bench.configure(watchdog=QUICK | {"alert_after": 1})
    down = bench.folder / "down"
    bench.keep("touch down; exit 1", outage=lambda: "Kafka" if down.exists() else None)
    for turn in (1, 2):
        eventually(lambda turn=turn: len(bench.heard("starts again")) >= turn)
        time.sleep(0.2)
        assert (len(bench.heard("starts again")), bench.heard("Alert")) == (turn, [])
        down.unlink()


def test_a_part_is_restarted_when_a_server_moves(bench):
    address = ["one"]
    child = bench.keep("exec sleep 60", wiring=lambda: address[0])
    first, address[0] = eventually(child.pid), None
    time.sleep(0.1)
    assert child.pid() == first
    address[0] = "two"
    eventually(lambda: child.pid() not in (None, first))


def test_a_server_of_others_is_only_reported_and_a_broken_check_ends_nothing(bench):
    answers = []
    bench.keep(None, lambda _: answers[0])
    eventually(lambda: bench.heard("Alert: It cannot be checked. IndexError"))
    answers.append(WELL)
    eventually(lambda: bench.heard("Recovered"))


def test_a_stranger_with_a_recorded_pid_is_left_alone(tmp_path):
    with subprocess.Popen(["sleep", "60"], start_new_session=True) as stranger:
        Note(tmp_path, "api.session").write(pid=stranger.pid, mark="from before the reboot")
        stopped, code = stop_leftovers(tmp_path), stranger.poll()
        stranger.kill()
    assert (stopped, code) == ([], None)


@contextmanager
def receiver(handler):
    with socketserver.TCPServer(("127.0.0.1", 0), handler) as server:
        server.got, server.address = [], f"127.0.0.1:{server.server_address[1]}"
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield server
        finally:
            server.shutdown()


class Webhook(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        body, status = json.loads(self.rfile.read(int(self.headers["Content-Length"]))), self.server.status
        if status == 200:
            self.server.got.append((self.path, self.headers["Authorization"], body["part"], body["state"]))
        self.send_response(status)
        self.send_header("Location", "/elsewhere")
        self.end_headers()


class Smtp(socketserver.StreamRequestHandler):
    def handle(self):
        self.wfile.write(b"220 here\r\n")
        self.converse()

    def converse(self):
        for line in self.rfile:
            self.server.got.append(line.decode().strip())
            if line.upper() == b"DATA\r\n":
                self.wfile.write(b"354 go on\r\n")
                self.server.got += [each.decode().strip() for each in iter(self.rfile.readline, b".\r\n")]
            replies = {b"EHLO": b"250-here\r\n250 AUTH PLAIN\r\n", b"AUTH": b"235 in\r\n", b"QUIT": b"221 bye\r\n"}
            self.wfile.write(replies.get(line[:4].upper(), b"250 ok\r\n"))


def test_alerts_reach_each_channel_once_through_failures_and_a_restart(bench, monkeypatch):
    monkeypatch.setenv("no_proxy", "*")
    with receiver(Webhook) as hook, receiver(Smtp) as smtp:
        alerts = {"webhook": f"http://u:hush@{hook.address}/hush", "smtp": f"smtp://{smtp.address}", "mail_to": ["a@b"]}
        for hook.status in (302, 200):
            bench.configure(alerts=alerts)
            bench.run(lambda: bench.context.incidents.deliver(bench.context.stopping))
            bench.context.incidents.open("api", "The API is gone.")
            eventually(lambda: bench.heard("answered 302") and "quit" in map(str.lower, smtp.got))
            if hook.status == 200:
                bench.context.incidents.close("api", "The API works again.")
                eventually(lambda: len(hook.got) == 2 and any("Recovered" in line for line in smtp.got))
            bench.close()
    assert hook.got == [("/hush", "Basic dTpodXNo", "api", state) for state in ("open", "closed")]
    assert sum(line.startswith("Subject") for line in smtp.got) == smtp.got.count("To: a@b") == 2
    assert not bench.heard("hush")


def test_a_mail_password_is_never_sent_in_the_clear_or_quoted(bench):
    with receiver(Smtp) as smtp:
        bench.configure(alerts={"smtp": f"smtp://me:hush@{smtp.address}", "mail_to": ["a@b"]})
        bench.run(lambda: bench.context.incidents.deliver(bench.context.stopping))
        bench.context.incidents.open("api", "The API is gone.")
        eventually(lambda: bench.heard("no STARTTLS"))
        bench.close()
    assert {line[:4].upper() for line in smtp.got} == {"EHLO", "QUIT"}
    with pytest.raises(FreshfeedError, match="smtp must look like") as error:
        bench.configure(alerts={"smtp": "smtp://me:hush/@host", "mail_to": ["a@b"]})
    assert "hush" not in str(error.value)


@pytest.mark.parametrize("scheme", ["smtp", "smtps"])
def test_mail_logs_in_over_tls(bench, monkeypatch, scheme):
    monkeypatch.setenv("SSL_CERT_FILE", str(certificate := certificate_in(bench.folder)))
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(certificate, bench.folder / "key.pem")

    class Secure(Smtp):
        def handle(self):
            if scheme == "smtp":
                for reply in (b"220 here\r\n", b"250-here\r\n250 STARTTLS\r\n"):
                    self.wfile.write(reply)
                    self.rfile.readline()
                self.wfile.write(b"220 go on\r\n")
            with tls.wrap_socket(self.request.dup(), server_side=True) as self.request:
                self.setup()
                self.converse() if scheme == "smtp" else super().handle()

    with receiver(Secure) as smtp:
        bench.configure(alerts={"smtp": f"{scheme}://me:p%40ss@{smtp.address}", "mail_to": ["a@b"]})
        bench.run(lambda: bench.context.incidents.deliver(bench.context.stopping))
        bench.context.incidents.open("api", "The API is gone.")
        eventually(lambda: "To: a@b" in smtp.got, 5)
    assert "AUTH PLAIN AG1lAHBAc3M=" in smtp.got


class Nights:
    def __init__(self, bench, published=None, events=(), **stamp):
        self.bench, settings = bench, bench.settings
        if published is not None:
            stamp |= {"day": str(TODAY + timedelta(published)), "version": "v", "at": time.time()}
            write_table(settings, "published", {"version": ["v"]}, stamp)
        self.store_events(*events)
        self.restart()

    def store_events(self, *days):
        if days:
            columns = {"key": list(days), "day": [TODAY + timedelta(each) for each in days]}
            write_table(self.bench.settings, "events", columns, partition_by=["day"])

    def restart(self):
        given = self.bench.settings, [*COMMAND, self.bench.folder], self.bench.context
        self.trainer = Trainer(*given)
        self.schedule = Schedule(*given, self.trainer.take_over)

    def store_samples(self, rows, days_ago=0):
        columns = {"key": range(rows), "day": [TODAY - timedelta(days_ago)] * rows}
        write_table(self.bench.settings, "samples", columns, partition_by=["day"])

    def run(self, job, hours, error):
        """The words of what it runs so many hours after the last midnight."""
        runs = self.bench.folder / "runs"
        runs.write_text("")
        (self.bench.folder / "error").write_text(error)
        job.look(MIDNIGHT + timedelta(hours=hours))
        if words := runs.read_text().split():
            assert int(words.pop()) >= 10  # its niceness
        return words

    def train(self, hours, error=""):
        return " ".join(self.run(self.trainer, hours, error))

    def look(self, hours, error=""):
        """What is run so many hours after the last midnight: a day counted from today, "first", or None."""
        if not (words := self.run(self.schedule, hours, error)):
            return None
        return (date.fromisoformat(words[2]) - TODAY).days if "--date" in words else "first"

    @property
    def outcome(self):
        return Note(self.bench.folder, "night").read()["outcome"]


def test_each_night_runs_once_at_its_time_and_a_missed_one_late(bench):
    nights = Nights(bench, published=-2, events=[-2, -1, 0, 1, 2, 3])
    assert [nights.look(hours) for hours in (1.9, 2.1, 2.2)] == [None, -1, None]
    nights.restart()
    assert [nights.look(hours) for hours in (3, 4 * 24 + 15)] == [None, 3]


def test_a_failed_night_is_retried_with_back_off_and_alerted_once(bench):
    nights = Nights(bench, published=-2, events=[-1])
    runs = [nights.look(3 + minutes / 60, "Error: Spark failed.") for minutes in (0, 4, 6, 15, 17)]
    assert (runs, nights.outcome) == ([-1, None, -1, None, -1], "failed")
    assert ["Spark failed." in text for text in bench.heard("Alert")] == [True]
    assert (nights.look(5), nights.outcome, len(bench.heard("Recovered"))) == (-1, "published", 1)


def test_a_night_that_hangs_is_ended(bench):
    bench.configure(schedule={"max_hours": 1e-5})
    Nights(bench, published=-2, events=[-1])
    Schedule(bench.settings, ["sh", "-c", "sleep 60"], bench.context, print).look(datetime.now(UTC) + timedelta(1))
    assert "schedule.max_hours" in bench.heard("Alert")[0]


def test_an_old_export_gets_one_night_and_then_none(bench):
    nights = Nights(bench)
    assert nights.look(3) is None
    nights.store_events(0)  # as from the API
    assert nights.look(3) is None
    nights.store_events(-900, -890)
    assert nights.look(3) == "first"
    nights = Nights(bench, published=-900)
    assert (nights.look(27), bench.heard("Alert")) == (None, [])
    nights.store_events(-900, 0)  # the archive has caught up
    assert nights.look(28) == 0


def test_a_day_that_was_published_early_is_finished_at_night(bench):
    assert Nights(bench, events=[0]).look(12) == "first"
    assert Nights(bench, published=0).look(27) == 0


def test_empty_inputs_a_hold_and_a_run_by_hand_are_no_faults(bench):
    bench.configure(inputs={"log": {"table": "log"}})
    nights = Nights(bench, published=-2, held=True)
    assert [nights.look(hours, "Error: No events came after that.") for hours in (3, 9)] == [-1, None]
    assert nights.outcome == "skipped"
    assert [nights.look(27, f"Error: {BUSY} is running."), nights.look(28), nights.look(29)] == [0, 0, None]
    assert (nights.outcome, bench.heard("Alert")) == ("held", [])


def test_the_schedule_knows_what_nightly_and_train_say():
    folders = [Path(freshfeed.__file__).parent / name for name in ("batch", "backtest", "training")]
    source = "".join(path.read_text() for folder in folders for path in folder.glob("*.py"))
    assert [words for words in (*NOTHING_NEW, *TOO_FEW, HELD) if words not in source] == []


def test_training_runs_hourly_on_enough_new_samples(bench):
    nights = Nights(bench)
    assert nights.train(1) == ""
    for rows, days_ago in ((599, 0), (700, 8)):
        nights.store_samples(rows, days_ago)
        assert nights.train(1) == ""
    nights.store_samples(600)
    assert nights.train(1) == HOURLY
    nights.store_samples(700)
    nights.restart()
    assert [nights.train(hours) for hours in (1.9, 2.1)] == ["", HOURLY]
    nights.store_samples(700)  # a commit without new rows
    assert nights.train(4) == ""
    nights.store_samples(800)
    by_hand = {"last_run": {"time": MIDNIGHT.timestamp() + 3.5 * 3600}}
    write_table(bench.settings, "champion", {"version": [1]}, by_hand)
    assert [nights.train(hours) for hours in (4.4, 4.6)] == ["", HOURLY]


def test_training_that_is_off_held_or_short_of_samples_is_no_fault(bench):
    nights = Nights(bench)
    nights.store_samples(600)
    for table in ("champion", "published"):
        write_table(bench.settings, table, {"version": [1]}, {"held": True})
        assert nights.train(1) == ""
        write_table(bench.settings, table, {"version": [1]})
    assert nights.train(1, "Error: Training is held by a rollback.") == HOURLY
    assert [nights.train(hours, "Error: The served pages have too few samples.") for hours in (3, 5)] == [HOURLY, ""]
    nights.store_samples(700)
    bench.configure(training={"every_minutes": None})
    nights.restart()
    assert (nights.train(9), bench.heard("Alert")) == ("", [])


def test_failed_training_is_retried_and_alerted_once(bench):
    nights = Nights(bench)
    nights.store_samples(600)
    runs = [nights.train(1 + minutes / 60, "Error: MLflow failed.") for minutes in (0, 4, 6, 15, 17)]
    assert runs == [HOURLY, "", HOURLY, "", HOURLY]
    assert ["MLflow failed. See" in text and "train.log" in text for text in bench.heard("Alert")] == [True]
    assert (nights.train(1.7), len(bench.heard("Recovered"))) == (HOURLY, 1)


@pytest.mark.parametrize(("champion", "again"), [([], "train"), ([{"version": 1, "at": 0}], HOURLY)])
def test_a_night_that_published_but_failed_to_train_only_trains_again(bench, champion, again):
    bench.configure(training={"every_minutes": None})
    write_table(bench.settings, "champion", {"version": [1]}, {"history": champion})
    nights = Nights(bench, published=-2, events=[-1])
    assert nights.look(3, "Day\npublish: done\nError: MLflow failed.") == -1
    assert (nights.train(3.01), nights.look(4), nights.outcome) == ("", None, "published")
    assert (list(bench.context.incidents.open_now()), bench.heard("Recovered")) == (["train"], [])
    nights.restart()
    assert [nights.train(4), nights.train(9), bench.context.incidents.open_now()] == [again, "", {}]


def test_training_waits_for_the_servers_and_the_night_and_has_a_time_limit(bench):
    bench.configure(schedule={"at": "00:00", "max_hours": 1e-4, "max_training_hours": 1e-5})
    Nights(bench, published=-2, events=[-1]).store_samples(600)
    given, down = (bench.settings, ["sh", "-c", "sleep 60"], bench.context), ["Kafka"]
    bench.run(lambda: run_jobs([Schedule(*given, print), Trainer(*given)], lambda: "".join(down), bench.context))
    time.sleep(0.1)
    assert bench.said == []
    down.clear()
    eventually(lambda: len(bench.heard("Alert")) == 2)
    steps = [re.search(r"Running `\w+|schedule\.\w+", text)[0] for text in bench.said if "Alert" not in text]
    assert steps == ["Running `nightly", "schedule.max_hours", "Running `train", "schedule.max_training_hours"]


def test_the_time_may_be_written_as_yaml_reads_it(tmp_path):
    (tmp_path / "config.yaml").write_text("schedule: {at: 14:30}")
    at = load_settings(tmp_path / "config.yaml").schedule.at
    assert [due_day(datetime(2024, 3, 9, 14, minute, tzinfo=UTC), at).day for minute in (29, 30)] == [7, 8]
