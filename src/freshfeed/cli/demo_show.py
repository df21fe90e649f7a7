"""What the demo does and prints while the system comes up and runs."""

import math
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from subprocess import Popen

import typer
from rich.console import Console

from freshfeed.cli.shell import print_table, printable, say, step
from freshfeed.config import Settings
from freshfeed.demo.audience import Audience
from freshfeed.demo.driver import Client, Driver, UnavailableError
from freshfeed.demo.home import EXPERIMENT, config_of
from freshfeed.demo.processes import Crew, kill
from freshfeed.errors import FreshfeedError
from freshfeed.experiments.report import Report
from freshfeed.experiments.text import report_lines
from freshfeed.serve.admin_key import console_address, url_of
from freshfeed.serve.lake_reader import LakeReader
from freshfeed.serve.reported import stored_reports
from freshfeed.services.kafka_server import PrivateKafka
from freshfeed.services.ports import listen_on
from freshfeed.supervision.notes import Note

MIN_USERS = 100  # per arm, in the report that is shown. To wait for significance instead would bias it
_NEWS_SECONDS = 30


class Watch:
    """Every wait of the demo goes through this, so that each ends on a signal and at the time limit."""

    def __init__(self, signals: list[int], limit: float, home: Path) -> None:
        self.signals, self._limit, self._logs = signals, limit, home / "logs"
        self._deadline = time.monotonic() + limit

    def lift_limit(self) -> None:
        self._deadline = math.inf

    def ticks(self, awaited: str, seconds: float = 0.1) -> Iterator[None]:
        while not self.signals:
            if (start := time.monotonic()) > self._deadline:
                raise FreshfeedError(f"After {self._limit:g} s the demo still waits for {awaited}. See {self._logs}.")
            yield
            time.sleep(max(start + seconds - time.monotonic(), 0))
        raise typer.Exit(128 + self.signals[0])


class Show:
    def __init__(self, settings: Settings, crew: Crew, watch: Watch) -> None:
        self._settings, self._crew, self._watch = settings, crew, watch
        self._place = f"--home={settings.home}", f"--config={config_of(settings.home)}"
        self._up: Popen[bytes]
        self._client: Client

    def build(self, warms: bool) -> None:
        """Until the first recommendations are printed."""
        say("First the log is imported, and the nightly jobs run. Then the API and the stream start.")
        building = self._crew.start("freshfeed.cli.demo_build", *self._place, "build")
        warming = self._crew.start("freshfeed.demo.warming", str(self._settings.home)) if warms else None
        try:
            for _ in self._watch.ticks("the import and the nightly jobs"):
                if building.poll() is not None:
                    break
        finally:
            kill(building)
            with suppress(OSError):
                Console(stderr=True).show_cursor()  # which its spinner may have hidden
        _require_success(building, "The import and the nightly jobs")
        if warming:
            with step("fetching and starting Kafka"):
                for _ in self._watch.ticks("Kafka"):
                    if warming.poll() is not None or PrivateKafka(self._settings).pid():
                        break
            kill(warming)  # the API compiles what is left

    def start(self, port: int) -> None:
        """Until the console answers."""
        with listen_on(port) as probe:
            port = probe.getsockname()[1]
        self._up = self._crew.start("freshfeed.cli", *self._place, "up", f"--port={port}")
        url = url_of(self._settings.serve.host, port)
        self._client = Client(url, self._settings.serve.api_key)
        for _ in self._watch.ticks("the API"):
            if self._up.poll() is not None:
                _require_success(self._up, "`up`")
                raise FreshfeedError("The system was stopped before it was ready.")
            if self._is_well("api"):
                with suppress(UnavailableError):
                    self._print_feed(Note(self._settings.home, "demo").read()["user"])
                    break
        say(f"The console: {console_address(self._settings, url)}")

    def run(self, audience: Audience | None, seconds: float | None) -> None:
        """For that long; or without `seconds`, until the experiment has a result, or on a user's log a live stream."""
        say("Open it to be a user: click an item, and watch the feed change.")
        say("Ctrl-C ends the demo." if seconds else "With no terminal the demo soon ends; --seconds N keeps it up.")
        end = time.monotonic() + (seconds or math.inf)
        if seconds:
            self._watch.lift_limit()
        simulation = _Simulation(Driver(audience, self._client), self._settings) if audience else None
        try:
            for _ in self._watch.ticks("the experiment's result" if simulation else "the stream", 1):
                if self._up.poll() is not None:  # as after `freshfeed down`
                    _require_success(self._up, "`up`")
                    if not seconds:
                        raise FreshfeedError("The system was stopped before the demo had ended.")
                    break
                if simulation:
                    simulation.step()
                is_done = self._is_well("stream") and (not simulation or simulation.shown)
                if time.monotonic() >= end or (is_done and not seconds):
                    break
        except typer.Exit:
            if not (seconds and self._watch.signals):  # a signal is the usual end of one that runs on
                raise
        if simulation:
            with suppress(OSError):  # after a hang-up
                simulation.conclude()

    def _is_well(self, part: str) -> bool:
        return Note(self._settings.home, part).read().get("state") == "well"

    def _print_feed(self, user: str) -> None:
        items = self._client.post("feed", {"user_id": user, "n": 5, "dry_run": True})["items"]
        rows = [
            (each["item_id"], each["title"] or "", each["source"], each["because_title"] or each["because"] or "")
            for each in items
        ]
        print(f"\nThe API's feed for {printable(user)}")
        print_table(("item", "title", "source", "because"), rows)
        print(flush=True)


class _Simulation:
    def __init__(self, driver: Driver, settings: Settings) -> None:
        self._driver, self._lake = driver, LakeReader(settings)
        self._news_at, self._problem, self._ranker = time.monotonic() + _NEWS_SECONDS, "", ""
        self.shown: Report | None = None
        say("The simulated audience arrives. Half of it gets only what is popular, and half the full feed.")

    def step(self) -> None:
        if not self._driver.has_left:
            self._visit()
        if not self.shown and (report := self._report()):
            self._print(report)

    def conclude(self) -> None:
        if not (report := self._report()):
            say(f"The experiment has no result yet, which takes {MIN_USERS} users in each arm.")
        elif not self.shown or report.arms != self.shown.arms:
            self._print(report)

    def _visit(self) -> None:
        driver = self._driver
        try:
            driver.step()
            self._problem = ""
        except UnavailableError as error:
            if self._problem != (problem := str(error)):
                say(f"The audience waits. {problem}")
            self._problem = problem
        if versions := driver.versions:
            ranker = f"Model {versions['model']} ranks the full feed" + ", with FTRL's updates" * ("online" in versions)
            if ranker != self._ranker:
                say(f"{ranker}.")
            self._ranker = ranker
        if time.monotonic() > self._news_at or driver.has_left:
            self._news_at = time.monotonic() + _NEWS_SECONDS * (10 if self.shown else 1)
            counts = f"{driver.pages:,} pages, {driver.events['click']:,} clicks, {driver.uploads:,} uploads"
            say(f"Simulated so far: {counts}.")
        if driver.has_left:
            say("The audience has left, so that the home stops growing. The API and the console stay.")

    def _report(self) -> Report | None:
        report = stored_reports(self._lake).get(EXPERIMENT)
        if report and len(report.arms) > 1 and all(arm.users >= MIN_USERS for arm in report.arms.values()):
            return report
        return None

    def _print(self, report: Report) -> None:
        self.shown = report
        label = "A SIMULATED result: it shows how an experiment reads, and says nothing of a real audience."
        print("", label, *map(printable, report_lines(report)), "", sep="\n", flush=True)


def _require_success(process: "Popen[bytes]", name: str) -> None:
    if process.returncode < 0:
        raise FreshfeedError(f"{name} ended by signal {-process.returncode}.")
    if process.returncode:  # it has told why
        raise typer.Exit(1)
