"""`demo` as a user runs it: real processes, and none of them left."""

import json
import os
import pty
import re
import select
import shlex
import shutil
import signal
import socket
import subprocess
import sys
import threading
import time
from collections import Counter
from contextlib import ExitStack, suppress
from pathlib import Path

import httpx
import psutil
import pytest
import yaml
from serving import FRESHFEED, eventually

from freshfeed.cli.demo_show import MIN_USERS, Watch
from freshfeed.config import load_settings
from freshfeed.demo.home import EXPERIMENT, MARKER
from freshfeed.errors import FreshfeedError
from freshfeed.serve.lake_reader import LakeReader
from freshfeed.serve.reported import stored_reports
from freshfeed.supervision.down import stop_all

ROOT, BIN = Path(__file__).parents[1], Path(sys.executable).parent
LOG = "sku,user_id,time\n" + "".join(
    f"{item},{user},2019-05-0{day}T10:00:00Z\n"
    for day, (user, items) in enumerate({"u": "AB", "w": "ABC", "x": "BCD"}.items(), 1)
    for item in items
)
OWN_LOG = ("--events", "my log.csv", "--map", "item_id=sku", "--type", "click")


class Demo:
    """It runs in a folder of its own, by which all its descendants are known."""

    def __init__(self, folder):
        self.folder, self.home, self.process, self.said = folder, folder / "my home" / "demo", None, ""
        (folder / "my log.csv").write_text(LOG)

    def start(self, *options, command=(FRESHFEED,), terminal=False, **environment):
        self.said, (self.output, end) = "", pty.openpty() if terminal else os.pipe()
        self.process = subprocess.Popen(
            [*command, "--home", self.home.parent, "demo", *options],
            cwd=self.folder,
            env=os.environ | {"FRESHFEED_SERVE__PORT": "0"} | environment,
            stdin=end if terminal else subprocess.DEVNULL,
            stdout=end,
            stderr=end,
            start_new_session=True,
            preexec_fn=lambda: signal.signal(signal.SIGHUP, signal.SIG_DFL),  # even under nohup
        )
        os.close(end)
        self.reader = threading.Thread(target=self._read, daemon=True)
        self.is_reading = True
        self.reader.start()

    def _read(self):
        with suppress(OSError):  # a terminal's end of file
            while self.is_reading:
                if select.select([self.output], [], [], 0.1)[0]:
                    if not (chunk := os.read(self.output, 65_536)):
                        break
                    self.said += chunk.decode(errors="replace")
        os.close(self.output)

    def stop_reading(self):
        self.is_reading = False
        self.reader.join()

    def says(self, pattern):
        def look():
            assert self.reader.is_alive() or re.search(pattern, self.said), self.said
            return re.search(pattern, self.said)

        return eventually(look, 900)

    def client(self):
        return httpx.Client(base_url=self.says(r"The console: (http://[\d.:]+)/")[1], timeout=60, trust_env=False)

    def processes(self):
        everyone = psutil.process_iter(["cwd", "cmdline"])
        return [each for each in everyone if Path(each.info["cwd"] or "/").is_relative_to(self.folder)]

    def ends(self, code):
        assert self.process.wait(1200) == code, self.said
        assert [each.info["cmdline"] for each in self.processes()] == []
        self.reader.join()
        assert "Traceback" not in self.said, self.said

    def ask(self, *arguments):
        try:
            return json.loads(subprocess.check_output([FRESHFEED, "--home", self.home, *arguments, "--json"]))
        finally:
            stop_all(load_settings(home=self.home))

    def rows(self, table):
        snapshot = LakeReader(load_settings(home=self.home)).open(table)
        return snapshot.table.to_pyarrow_table(engine="datafusion").to_pylist()


@pytest.fixture
def demo(tmp_path):
    yield (demo := Demo(tmp_path))
    print(demo.said)
    if demo.process and demo.process.poll() is None:
        demo.process.terminate()
        demo.process.wait(300)


def install_wheel(folder):
    subprocess.run([BIN / "uv", "build", "--quiet", "--wheel", "--out-dir", folder, ROOT], check=True)
    [wheel] = folder.glob("*.whl")
    install = [BIN / "uv", "pip", "install", "--quiet", "--python", sys.executable, "--no-deps"]
    subprocess.run([*install, "--target", folder / "site", wheel], check=True)
    return folder / "site"


def test_the_wheel_has_every_file_of_the_package(tmp_path):
    def files(package):
        return {path.relative_to(package) for path in package.rglob("*.*") if "__pycache__" not in path.parts}

    assert files(install_wheel(tmp_path) / "freshfeed") == files(ROOT / "src" / "freshfeed")


def test_it_shows_an_experiment_ends_by_itself_and_touches_nothing_of_the_users(demo):
    with ExitStack() as stack:
        theirs = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(2)]
        address, busy_port = f"127.0.0.1:{theirs[0].getsockname()[1]}", theirs[1].getsockname()[1]
        config = {"lake": {"url": str(demo.folder / "their lake")}, "kafka": {"servers": address}}
        (demo.folder / "theirs.yaml").write_text(yaml.safe_dump(config | {"mlflow": {"url": f"http://{address}"}}))
        demo.start(
            FRESHFEED_CONFIG="theirs.yaml",
            FRESHFEED_REDIS__URL=f"redis://{address}",
            FRESHFEED_ALERTS__WEBHOOK=f"http://{address}",
            FRESHFEED_SERVE__PORT=str(busy_port),
        )
        with demo.client() as client:
            assert "text/html" in client.get("/", headers={"Accept": "text/html"}).headers["content-type"]
            asking = {"user_id": "a visitor", "dry_run": True}
            before = client.post("/v1/feed", json=asking).json()
            clicked = before["items"][-1]["item_id"]
            click = {
                "user_id": "a visitor",
                "item_id": clicked,
                "type": "click",
                "time": time.time(),
            }
            assert client.post("/v1/events", json=click).json()["accepted"] == 1
            after = client.post("/v1/feed", json=asking).json()
            assert (before["fallback"], after["fallback"], after["arms"]) == (True, False, {})
            assert clicked in {item["because"] for item in after["items"]}
        assert len(demo.processes()) >= 6
        demo.ends(0)
        assert select.select(theirs, [], [], 0)[0] == []
    assert not (demo.folder / "their lake").exists()
    order = ["is simulated", "Recommended for sim-", "The console: ", "SIMULATED result", "Ask for more"]
    assert sorted(order, key=demo.said.index) == order
    assert not re.search("WARN|Error|starts again", demo.said)

    topics = {row["item_id"]: row["categories"][0] for row in demo.rows("items")}
    assert len(topics) > 1500  # uploads came through the API
    user = demo.says(r"Recommended for (\S+)")[1]
    liked = Counter(topics.get(row["item_id"]) for row in demo.rows("events") if row["user_id"] == user)
    recommended = [topics[item["item_id"]] for item in demo.ask("recommend", user)["items"]]
    _, *suggested, _ = shlex.split(demo.says("Ask for more with: (.*)")[1])
    assert demo.ask(*suggested, user)["items"] == demo.ask("recommend", user)["items"]
    assert sum(topic in dict(liked.most_common(2)) for topic in recommended) >= 7

    report = stored_reports(LakeReader(load_settings(home=demo.home)))[EXPERIMENT]
    popular, full = report.arms["popular"], report.arms["full"]
    assert min(popular.users, full.users) >= MIN_USERS
    assert full.metrics["ctr"].value > popular.metrics["ctr"].value > 0
    assert re.search(r"CTR +popular +\d+\.\d+%", demo.said)
    assert full.metrics["watch_seconds"].value > 0
    pages = demo.rows("served")
    if len({page["day"] for page in pages}) == 1:  # else it ran over midnight
        assert full.metrics["next_day_return"].value is None
    assert {dict(page["arms"])[EXPERIMENT] for page in pages} == {"popular", "full"}


def test_it_refuses_what_it_cannot_do_and_deletes_nothing_for_it(demo):
    demo.home.mkdir(parents=True)
    (demo.home / "mine.csv").write_text(LOG)
    with socket.create_server(("127.0.0.1", 0)) as busy:
        for options, cause in {
            (): "no demo made it",
            ("--items", "my log.csv"): "--items needs --events",
            ("--events", "missing.csv"): "no file named",
            ("--events", str(demo.home / "mine.csv")): "which each demo deletes",
            ("--port", str(busy.getsockname()[1])): "Give another --port",
        }.items():
            demo.start(*options)
            demo.ends(1)
            assert cause in demo.said
    assert [path.name for path in demo.home.iterdir()] == ["mine.csv"]


def test_a_wait_that_outlasts_the_limit_fails(tmp_path):
    with pytest.raises(FreshfeedError, match="still waits for the API"):
        list(Watch([], 0.05, tmp_path).ticks("the API", 0.01))


@pytest.mark.long
def test_a_file_that_cannot_be_read_fails_and_leaves_nothing(demo):
    (demo.folder / "bad.csv").write_text("colour,size\nred,1\n")
    demo.start("--events", "bad.csv")
    demo.ends(1)
    assert re.search("Error: .*user_id", demo.said)
    assert (demo.home / MARKER).exists()


@pytest.mark.long
@pytest.mark.parametrize(
    ("number", "moment"),
    [(signal.SIGINT, "is simulated"), (signal.SIGHUP, "reading items|starting Spark"), (signal.SIGTERM, "Spark took")],
)
def test_a_signal_during_the_start_leaves_nothing(demo, number, moment):
    demo.start()
    demo.says(moment)
    os.killpg(demo.process.pid, number)
    demo.ends(128 + number)


@pytest.mark.long
def test_even_a_demo_that_is_killed_leaves_nothing(demo):
    demo.start()
    eventually(lambda: sum("java" in each.info["cmdline"][0] for each in demo.processes()) >= 2, 300)
    demo.process.kill()
    eventually(lambda: not demo.processes(), 120)


@pytest.mark.long
def test_a_closed_pipe_leaves_nothing(demo):
    demo.start(*OWN_LOG)
    demo.says("Starting; the logs are in")
    demo.stop_reading()
    demo.ends(1)


@pytest.mark.long
def test_a_wheel_serves_an_old_log_without_a_catalogue_until_ctrl_c(demo, tmp_path_factory):
    site = install_wheel(tmp_path_factory.mktemp("wheel"))
    code = "import freshfeed.cli as cli; print(cli.__file__); cli.main()"
    demo.start(*OWN_LOG, command=[sys.executable, "-c", code], terminal=True, PYTHONPATH=str(site))
    with demo.client() as client:
        demo.says("The stream is live")
        assert client.post("/v1/feed", json={"user_id": "u", "dry_run": True}).json()["items"][0]["item_id"] == "C"
    with pytest.raises(subprocess.TimeoutExpired):
        demo.process.wait(5)
    os.killpg(demo.process.pid, signal.SIGINT)
    demo.says("Stopping")
    os.killpg(demo.process.pid, signal.SIGINT)
    demo.ends(0)
    assert demo.said.startswith(str(site))
    assert "simulated" not in demo.said.lower()
    assert Counter(row["user_id"] for row in demo.rows("events")) == {"u": 2, "w": 3, "x": 3}
    assert demo.ask("recommend", "u")["items"][0]["item_id"] == "C"


@pytest.mark.long
def test_it_serves_real_clicks_and_ends_by_itself(demo, data):
    shutil.copytree(data / "globo/clicks", demo.folder / "clicks", ignore=lambda _, names: sorted(names)[3:])
    demo.start("--events=clicks", "--type=click", "--map=item_id=click_article_id", "--map=time=click_timestamp")
    demo.ends(0)
    order = ["new events", "Recommended for", "The API's feed for", "The console: ", "Ask for more"]
    assert sorted(order, key=demo.said.index) == order
    assert "The stream is live" in demo.said
    assert len(demo.rows("events")) == int(demo.says(r"Stored ([\d,]+) new events")[1].replace(",", "")) > 1000
    assert len(demo.ask("recommend", demo.says(r"Recommended for (\S+)")[1])["items"]) == 10
